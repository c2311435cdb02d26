"""What a checkpoint's files tell of its size."""

import json

import mlx.core as mx
import pytest

from mlxd.daemon.catalog.checkpoint import read_checkpoint


def write(folder, weights, **config):
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": 128} | config))


@pytest.mark.parametrize("own", [{"bits": 8, "group_size": 128}, {"mode": "mxfp4", "group_size": 32}])
def test_quantized_parameters_are_counted_as_they_were(tmp_path, own):
    usual, weights = {"bits": 3, "group_size": 64}, {"norm.weight": mx.ones(128)}
    for module, settings in (("a", usual), ("b", own)):
        names = (f"{module}.{part}" for part in ("weight", "scales", "biases"))
        weights |= dict(zip(names, mx.quantize(mx.ones((10, 128)), **settings), strict=False))
    write(tmp_path, weights, quantization=usual | {"b": own})
    assert read_checkpoint(tmp_path).parameters == 21 * 128


def test_an_embedders_last_projection_gives_its_length(tmp_path):
    write(tmp_path, {"norm.weight": mx.ones(128)})
    assert read_checkpoint(tmp_path).embedding_length == 128
    (tmp_path / "2_Dense").mkdir()
    write(tmp_path / "2_Dense", {"linear.weight": mx.ones((48, 128))}, out_features=48)
    modules = [{"path": "", "type": "models.Transformer"}, {"path": "2_Dense", "type": "models.Dense"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    assert read_checkpoint(tmp_path).embedding_length == 48
