"""The families that come from mlx-vlm, an optional extra. `test_zoo.py` judges their results."""

import codecs
import json
import shutil

import mlx.core as mx
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from mlxd.daemon.catalog.architectures import why_unsupported
from mlxd.daemon.split.division import SplitError, survey, usable_modes
from mlxd.protocol import extras
from mlxd.protocol.commands import Load
from mlxd.protocol.events import Channel
from mlxd.protocol.generation import Chat, Constraint, Generation, Message, Sampling, Thinking
from mlxd.protocol.split import Split
from mlxd.worker.model import loading
from mlxd.worker.services.describe import describe
from mlxd.worker.text.prompt.supplied import deepseek_v4_template
from support import adapters, zoo
from support.checkpoint import Family
from support.worker import Worker


def test_without_the_extra_the_reason_names_the_command(monkeypatch):
    monkeypatch.setattr(extras, "requires", lambda name: ['mlx-vlm==0.0.1; extra == "vlm"'])
    assert " mlx-vlm==0.0.1`" in why_unsupported({"model_type": "glm5_next"})


def test_an_untidy_folder_is_served_with_a_budget_and_a_schema_and_its_code_never_runs(tmp_path):
    folder = zoo.build("glm5_next", tmp_path)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')", encoding="utf-8")
    config = json.loads((folder / "config.json").read_bytes())
    config["auto_map"] = dict.fromkeys(("AutoConfig", "AutoModel", "AutoProcessor"), "own.Code")
    (folder / "config.json").write_bytes(codecs.BOM_UTF8 + json.dumps(config).encode())
    shutil.copy(folder / "model.safetensors", folder / "backup.safetensors")
    request = Generation(
        Chat((Message("user", "Hi"),)),
        Sampling(seed=1),
        thinking=Thinking(enabled=True, budget=4),
        constraint=Constraint("json_schema", json.dumps({"enum": [{"ready": True}]})),
        max_tokens=80,
    )
    with Worker(folder) as worker:
        outcome = worker.run(request)
    content = "".join(text for channel, text in outcome.pieces if channel == Channel.CONTENT)
    assert json.loads(content) == {"ready": True}

    (folder / "config.json").write_text(json.dumps(config | {"model_file": "own.py"}), encoding="utf-8")
    with pytest.raises(ValueError, match="trust_remote_code"):
        loading.load(Load(str(folder)))
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def deepseek_with_no_template(tmp_path_factory):
    markers = ("<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜")
    bos, eos = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
    folder = zoo.build(
        "deepseek_v4", tmp_path_factory.mktemp("v4"), Family((bos, eos), markers, (eos,), bos), "x"
    )
    settings = json.loads((file := folder / "tokenizer_config.json").read_bytes())
    file.write_text(json.dumps(settings | {"chat_template": None}), encoding="utf-8")
    return folder


def test_deepseek_v4_with_no_template_thinks_and_calls_tools(deepseek_with_no_template):
    info = describe(Load(str(deepseek_with_no_template)))
    assert info.thinking and "DSML" in info.format["call"] and "max" in info.format["efforts"]


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("with_tools", [False, True])
def test_deepseek_v4s_template_writes_what_its_own_code_does(thinking, with_tools):
    encode_messages = pytest.importorskip("mlx_vlm.models.deepseek_v4.encoding_dsv4").encode_messages

    tools = [
        {"type": "function", "function": {"name": name, "description": "é<"}} for name in "fg"
    ] * with_tools

    def conversation(spell):
        calls = [{"function": {"name": "f", "arguments": spell(each)}} for each in ({"a": "x", "b": [1]}, {})]
        return [
            {"role": "system", "content": "Be brief.", "tools": tools},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "So.", "reasoning_content": "Hm", "tool_calls": calls},
            *({"role": role, "content": "Yes"} for role in ("tool", "tool", "user")),
        ]

    expected = encode_messages(
        conversation(json.dumps), "thinking" if thinking else "chat", reasoning_effort="max"
    )
    variables = {"tools": tools, "enable_thinking": thinking, "reasoning_effort": "max"}
    template = deepseek_v4_template("")
    (text,), _ = render_jinja_template(
        [conversation(dict)], chat_template=template, add_generation_prompt=True, **variables
    )
    assert text == expected


def test_an_adapter_and_a_split_are_refused_with_the_cause(deepseek_with_no_template, tmp_path):
    folder, layer = str(deepseek_with_no_template), "model.layers.0.attn.wq_a"
    wide, narrow = mx.load(f"{folder}/model.safetensors")[f"language_model.{layer}.weight"].shape[::-1]
    weights = {f"{layer}.lora_a": mx.ones((wide, 2)), f"{layer}.lora_b": mx.ones((2, narrow))}
    config = {"fine_tune_type": "lora", "lora_parameters": {"rank": 2, "scale": 2.0}}
    adapter = adapters.save(tmp_path / "adapter", config, weights, "adapters.safetensors")
    model = loading.load(Load(folder, adapters=adapters.listed(adapter)))
    assert "mlx-vlm" in model.adapters.refused[str(adapter)]
    with pytest.raises(SplitError, match="cannot be split: its architecture comes from mlx-vlm"):
        usable_modes(survey(Load(folder, split=Split(("127.0.0.1:1",)))), None)
