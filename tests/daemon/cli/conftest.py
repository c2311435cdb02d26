import os
from unittest.mock import patch

import pytest
from click.testing import CliRunner

from mlxd.daemon.cli import main
from support.server import scratch_environment


@pytest.fixture
def environment(tmp_path):
    """This process, and any that it starts, sees only a scratch home. Tests may add to `os.environ`."""
    with patch.dict(os.environ, scratch_environment(tmp_path), clear=True):
        os.environ.pop("SUDO_USER", None)
        yield os.environ


@pytest.fixture
def mlxd(environment):
    """Runs a command in this process, and checks its exit status."""

    def run(*arguments, status=0, **options):
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result

    return run
