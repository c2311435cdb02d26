import pytest

from mlxd.protocol.commands import Load
from mlxd.worker.services.early_frontend import EarlyFrontend
from support.tiny import VOCABULARY


@pytest.mark.parametrize("width", [VOCABULARY, VOCABULARY + 64])
def test_the_frontend_covers_the_logits_whatever_the_config_declared(tiny_model, width):
    frontend = EarlyFrontend(Load(str(tiny_model("full")))).result(width)
    assert frontend.token_bytes(width - 1) is not None
    with pytest.raises(IndexError):
        frontend.token_bytes(width)
