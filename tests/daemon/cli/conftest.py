import os
from unittest.mock import patch

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from mlxd.daemon.catalog.discovery import hugging_face_cache
from mlxd.daemon.cli import main
from support.hub import Hub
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


@pytest.fixture
def hub(environment, echo_folders):
    with Hub(echo_folders["qwen3"]) as hub:
        environment.update(hub.environment)
        yield hub


@pytest.fixture
def hub_in_process(hub, monkeypatch):
    """The Hub's library read the environment when it was imported. This saves a process for each call."""
    monkeypatch.setattr(constants, "ENDPOINT", hub.environment["HF_ENDPOINT"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hugging_face_cache()))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    url = constants.HUGGINGFACE_CO_URL_TEMPLATE.partition("/{repo_id}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", constants.ENDPOINT + "".join(url[1:]))
    return hub
