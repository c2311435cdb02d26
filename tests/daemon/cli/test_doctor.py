import pytest

from mlxd.daemon.cli import doctor
from mlxd.daemon.config.schema import Config, ModelSettings


@pytest.mark.parametrize(
    ("chip", "dtype", "suggested"),
    [
        ("Apple M1", "auto", True),
        ("Apple M2 Max", "auto", True),
        ("Apple M2 Max", "float16", False),
        ("Apple M3 Pro", "auto", False),
        ("Apple M10", "auto", False),
    ],
)
def test_float16_is_suggested_only_where_bfloat16_is_emulated(chip, dtype, suggested):
    findings = doctor._dtype(f"{chip}, 8 cores", Config(defaults=ModelSettings(dtype=dtype)))
    assert ['dtype = "float16"' in each.message for each in findings] == [True] * suggested
