"""Where mlx-lm's internals have changed, a speed-up is lost or a feature refused, and no more."""

import pytest

from mlxd.protocol.commands import Load
from mlxd.protocol.generation import Chat, Generation, Image, Message
from mlxd.protocol.split import Part, Peer
from mlxd.worker.model import loading
from support import tiny, vision
from support.adapters import listed, train
from support.worker import Worker, raw

PROMPT = list(range(3, 43))  # wide enough for experts to sort it


@pytest.mark.parametrize(
    ("kind", "options", "old", "new", "lost"),
    [
        ("sinks", {}, "_gather_sort", "_sort_rows", "joined experts"),  # only a wide pass calls it
        ("sinks", {}, "SwitchGLU", "ExpertsGLU", "joined experts"),
        (
            "sinks",
            {},
            "_scatter_unsort(x, inv_order, indices.shape)",
            "2 * _scatter_unsort(x, inv_order, indices.shape)",
            "joined experts",
        ),
        ("latent", {}, "self.qk_nope_head_dim", "self.plain_width", "absorbed attention"),
        ("recurrent", {}, "GatedDeltaNet", "DeltaRule", "drafts"),
        ("full", tiny.NEMOTRON, "_ssm(", "_scan(", "replays"),
    ],
)
def test_a_speed_up_that_no_longer_fits_costs_a_log_line(
    tiny_model, edit_mlx_lm, caplog, kind, options, old, new, lost
):
    folder = tiny_model(kind, **options)
    edit_mlx_lm(old, new)
    with Worker(folder) as worker:
        assert worker.service.model.spec.can_batch
        assert [worker.run(raw(PROMPT, 4)).tokens] == tiny.plain_greedy(folder, [PROMPT], 4)
    assert f"this model runs without {lost}" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("self.rope", "self.rotary", "it lacks 'rope'"),
        ("self.rope(keys, offset=cache.offset)", "keys", "a pass does not call its rope"),
    ],
)
def test_images_are_refused_with_the_cause_and_text_is_served(vision_model, edit_mlx_lm, old, new, cause):
    folder = vision_model("qwen3-vl")
    edit_mlx_lm(old, new, "qwen3")
    question = Message("user", "Why?", images=(Image(vision.encoded(vision.sample_image(0))),))
    with Worker(folder) as worker:
        failed = worker.run(Generation(Chat((question,)), max_tokens=2)).failed
        assert failed and "reading images does not fit" in failed.message and cause in failed.message
        assert len(worker.run(raw([5, 6], 2)).tokens) == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("SwitchGLU", "ExpertsGLU", "cannot take an adapter"),
        ("order = mx.argsort(indices)", "order = mx.argsort(indices)[::-1]", "in another order"),
    ],
)
def test_only_an_adapter_that_needs_the_hook_is_refused(tiny_model, tmp_path, edit_mlx_lm, old, new, cause):
    folder = tiny_model("sinks")
    on_experts = train(folder, tmp_path / "a", keys=["mlp.experts.up_proj"])
    on_attention = train(folder, tmp_path / "b", keys=["self_attn.q_proj"])
    edit_mlx_lm(old, new)
    refused = loading.load(Load(str(folder), adapters=listed(on_experts, on_attention))).adapters.refused
    assert list(refused) == [str(on_experts)] and cause in refused[str(on_experts)]


def test_a_split_is_refused_with_the_cause(tiny_model, edit_mlx_lm):
    folder, part = tiny_model("latent"), Part("pipeline", 0, (Peer("", "127.0.0.1"),) * 2, (1, 1), b"")
    edit_mlx_lm("pipeline_rank", "stage")
    with pytest.raises(ValueError, match=r"a split does not fit .* 'pipeline_rank'"):
        loading.load(Load(str(folder), part=part))


def test_a_model_whose_fix_no_longer_fits_is_refused(tiny_model, edit_mlx_lm):
    folder = tiny_model("full", **tiny.PLAMO3)
    edit_mlx_lm("window_size", "window", "plamo3")
    with pytest.raises(ValueError, match=r"PLaMo 3's window does not fit .* 'window_size'"):
        loading.load(Load(str(folder)))
