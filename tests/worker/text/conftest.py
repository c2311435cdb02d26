from types import SimpleNamespace

import pytest

from mlxd.worker.text.images import reader
from mlxd.worker.text.output import grammar_cache
from mlxd.worker.text.prompt import template
from mlxd.worker.text.steering import grammar


@pytest.fixture(scope="module", autouse=True)
def no_limits_of_time():
    """No input is refused for this machine's speed. A test of a limit of time sets a clock or a limit itself.

    `benchmarks/limits.py` checks that large ordinary requests keep within the real limits.
    """
    stopped, child = SimpleNamespace(thread_time=lambda: 0, sleep=lambda _: None), grammar_cache._CHILD
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grammar, "time", stopped)
        patch.setattr(template, "time", stopped)
        patch.setattr(child, "_limits", child._limits._replace(cpu_seconds=30))
        patch.setattr(reader, "_HEADER", reader._HEADER._replace(cpu_seconds=30))
        yield
