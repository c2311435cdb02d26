import functools
import gc
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from mlxd.worker.runtime.blas import load_fast_blas
from support import echo
from support.checkpoint import FAMILIES
from support.pacing import PACED
from support.server import Server
from support.styles import STYLES

load_fast_blas()  # before any test module imports MLX
# MLX wakes its CPU thread for each operation, which on busy cores would interrupt the caller every time.
with suppress(AttributeError, OSError):  # only Linux has this policy, and a sandbox may refuse it
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")
# Hypothesis also draws on the constants of whichever source files are imported, which differs between runs.
providers.is_local_module_file = lambda path: False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test modules import stays to the end, so no garbage collection need walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, files that share a server go to one process, so that the server starts once."""
    on_echo_server = {item.path for item in items if "echo_server" in item.fixturenames}
    for item in items:
        if item.path.parent.name == "web":
            group = "web"
        else:
            group = "echo" if item.path in on_echo_server else item.location[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def echo_folders(tmp_path_factory) -> dict[str, Path]:
    """The echo model of each family. Shared by all tests, so copy one before changing it."""
    root = tmp_path_factory.mktemp("echo")
    return {family: echo.build(family, root / family) for family in FAMILIES}


@pytest.fixture(scope="session")
def scripter(echo_folders):
    """`scripter("qwen3")` is the `Scripter` for that family's echo model."""
    return functools.cache(lambda family="qwen3": echo.Scripter(family, echo_folders[family]))


@pytest.fixture(scope="session")
def echo_server(tmp_path_factory, echo_folders):
    """One server that offers every echo model under the name of its folder.

    Its one setting is a seed, since a grammar can leave an echo model a choice among equally unlikely tokens.
    """
    root = tmp_path_factory.mktemp("server")
    with Server(root, *echo_folders.values(), config="defaults.seed = 0", env=PACED) as server:
        server.get("/v1/models")  # waits for the loads, during which a stream would open before its refusal
        yield server


@pytest.fixture(scope="session")
def real_templates() -> Path:
    """A folder of real models' `.jinja` chat templates, which are not ours to ship."""
    folder = os.environ.get("MLXD_TEST_TEMPLATES")
    if not folder:
        pytest.skip("MLXD_TEST_TEMPLATES names no folder of chat templates")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("recurrent", mtp=True)` is the folder of a random-weight checkpoint, built once."""
    from support import tiny  # it imports MLX, which must come after the BLAS

    return functools.cache(lambda kind, **options: tiny.build(kind, tmp_path_factory.mktemp(kind), **options))


@pytest.fixture(scope="session")
def player(tmp_path_factory):
    """`player("glm4.5")` plays replies through the frontend of that output format, with no model."""
    from support import formats  # it imports transformers, which is slow

    return functools.cache(lambda name: formats.Player(STYLES[name], tmp_path_factory.mktemp("format")))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """`vision_model("gemma3")` is the folder of a tiny checkpoint with a tower, built once."""
    from support import vision

    return functools.cache(lambda kind: vision.build(kind, tmp_path_factory.mktemp("vision") / kind))
