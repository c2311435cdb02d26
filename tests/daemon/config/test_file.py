import math
from pathlib import Path

import pytest

from mlxd.daemon.config.file import ConfigError, read_config
from mlxd.daemon.config.schema import Config, ModelTable
from mlxd.daemon.home import Home

ROOT = Path(__file__).parents[3]


def read(folder, text, encoding="utf-8"):
    (folder / "config.toml").write_bytes(text.encode(encoding))
    return read_config(Home(folder))


def test_no_file_means_safe_defaults(tmp_path):
    config = read_config(Home(tmp_path))
    assert (config.host, config.disk_cache_size, config.defaults.disk_cache) == ("127.0.0.1", 20e9, True)
    assert not config.defaults.trust_remote_code


def test_sizes_and_times_have_units(tmp_path):
    text = 'memory_budget = "1.5 GiB"\nmax_body = "2mb"\nhang_timeout = "2m"\ndefaults.idle_timeout = "never"'
    config = read(tmp_path, text)
    assert (config.memory_budget, config.max_body, config.hang_timeout) == (1.5 * 2**30, 2e6, 120)
    assert config.defaults.idle_timeout == math.inf


def test_a_file_from_windows_reads_like_a_clean_one(tmp_path):
    text = 'port = 9\n[defaults]\nthinking_wrap_up = """So:\né"""\n'
    assert read(tmp_path, text.replace("\n", "\r\n"), "utf-8-sig") == read(tmp_path, text)
    with pytest.raises(ConfigError, match="not UTF-8"):
        read(tmp_path, text, "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port = ", "not valid TOML"),
        ("prot = 1", "prot: unknown key (did you mean 'port'?)"),
        ('port = "80"', "port: expected a number, with no quotes"),
        ('discover = "no"', "discover: expected true or false, with no quotes"),
        ("port = 1\nhost = “::1”", "(at line 2, column 8). The character there is a left double quotation"),
        ("port =\u00a01", "no-break space"),
        pytest.param("port = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("port = " + "9" * 5000, "not valid TOML", id="long"),
        ('model_folders = ["a\\u0000b"]', "model_folders: 'a\\x00b' holds a control character"),
        ("memory_budget = 24", "memory_budget: expected a size"),
        ('memory_budget = "1,5GB"', "memory_budget: expected a size"),
        ('hang_timeout = "soon"', "hang_timeout: expected a time"),
        ("hang_timeout = 0", "hang_timeout: expected greater than or equal to 1"),
        ("temperature = 1", "temperature: this key belongs under [defaults]"),
        ('[defaults]\napi_keys = ["k"]', "defaults.api_keys: this key belongs at the top"),
        ("[defaults]\ntemperature = nan", "defaults.temperature: expected a finite number"),
        ('[models."a/b"]\nkv_bits = 3', 'models."a/b".kv_bits: expected 4 or 8'),
        ("[models.qwen3.5]\ntop_k = 3", 'needs quotes: [models."qwen3.5"]'),
        ('models = ["a"]', "models: expected a table"),
        ('allowed_origins = ["example.com"]', "allowed_origins: expected an origin"),
        ('allowed_hosts = ["http://a:1"]', "allowed_hosts: expected a name"),
    ],
)
def test_a_mistake_names_the_key_and_the_cause(tmp_path, text, message):
    with pytest.raises(ConfigError) as caught:
        read(tmp_path, text)
    assert message in str(caught.value)


@pytest.mark.parametrize("text", ['api_keys = "secret"', 'api_keys = ["my secret"]', 'api_key = "secret"'])
def test_a_mistake_never_quotes_a_key(tmp_path, text):
    with pytest.raises(ConfigError, match="api_key") as caught:
        read(tmp_path, text)
    assert "secret" not in str(caught.value)


def test_the_example_is_valid_and_the_manual_has_every_key(tmp_path):
    example = (ROOT / "deploy/config.toml").read_text()
    assert read(tmp_path, example) == Config()
    # Settings are commented out with "#", and prose with "# ".
    uncommented = "\n".join(
        line if line[1:2] in ("", " ") else line.lstrip("#") for line in example.split("\n")
    )
    assert read(tmp_path, uncommented).models
    manual = (ROOT / "docs/configuration.md").read_text()
    keys = {*Config.model_fields, *ModelTable.model_fields} - {"defaults", "models"}
    assert {key for key in keys if f"`{key}`" not in manual} == set()
