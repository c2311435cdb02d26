import pytest

from mlxd.protocol.checkpoint import read_json
from mlxd.protocol.model_config import declared_context

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({}, None),
        ({"max_position_embeddings": 2048.0}, 2048),
        ({"max_position_embeddings": "2048"}, 2048),
        ({"model_max_length": 10**30}, None),
        ({"max_position_embeddings": None, "max_seq_len": 512}, 512),
        ({"max_position_embeddings": 64, "text_config": {"max_position_embeddings": 128}}, 128),
        ({"n_ctx": 256, "text_config": None, "rope_scaling": None}, 256),
        ({"max_position_embeddings": 1000, "rope_scaling": YARN}, 4000),
        ({"max_position_embeddings": 5000, "rope_parameters": YARN}, 5000),
        ({"max_position_embeddings": 1000, "rope_scaling": {"type": "yarn", "factor": None}}, 1000),
    ],
)
def test_the_context_is_read_under_any_of_its_names(config, context):
    assert declared_context(config) == context


def test_a_json_file_may_be_absent_or_have_a_bom_and_a_broken_one_is_named(tmp_path):
    path = tmp_path / "config.json"
    assert read_json(path) == {}
    path.write_text('{"a": 1}', encoding="utf-8-sig")
    assert read_json(path) == {"a": 1}
    path.write_text('{"a":')
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        read_json(path)
