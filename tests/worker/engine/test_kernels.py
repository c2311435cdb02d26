"""The types and head sizes of real checkpoints. On a Mac they reach the fused and quantized kernels."""

import random

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.utils import load_model

from support import tiny
from support.worker import GREEDY, Worker, random_tokens, raw


@pytest.mark.parametrize(
    ("kind", "head_dim", "bits", "kv_bits"),
    [
        ("full", 128, None, None),
        ("full", 128, 4, 8),
        ("full", 64, None, None),
        ("sinks", 64, 4, None),
        ("window", 256, 4, None),
        ("recurrent", 256, None, None),
        ("recurrent-experts", 256, 4, None),
    ],
)
def test_sixteen_bit_and_quantized_models_agree_with_one_plain_pass(tmp_path, kind, head_dim, bits, kv_bits):
    """Near-ties may fall either way in 16 bits, so it compares log probabilities and not tokens."""
    recurrent = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if "recurrent" in kind else {}
    folder = tiny.build(kind, tmp_path, bits=bits, head_dim=head_dim, num_attention_heads=4, **recurrent)
    weights = mx.load(file := str(folder / "model.safetensors"))
    weights = {name: w.astype(mx.bfloat16) if w.dtype == mx.float32 else w for name, w in weights.items()}
    mx.eval(weights)
    mx.save_safetensors(file, weights)

    rng = random.Random(0)
    prompts = [random_tokens(rng, length) for length in (70, 33, 5)]
    with Worker(folder, kv_bits=kv_bits) as worker:
        spec = worker.service.model.spec
        assert spec.can_batch and spec.can_undo and spec.can_select and spec.can_save
        outcomes = [worker.submit(raw(p, 8, GREEDY, top_logprobs=0, prediction="abcdefgh")) for p in prompts]
        worker.drain()
        outcomes.append(worker.run(raw(prompts[0], 8, GREEDY, top_logprobs=0)))
    assert outcomes[-1].usage.cached_tokens == 69
    module, errors = load_model(folder)[0], []
    for prompt, outcome in zip([*prompts, prompts[0]], outcomes, strict=True):
        logits = module(mx.array([prompt + outcome.tokens[:-1]]))[0, len(prompt) - 1 :].astype(mx.float32)
        expected = mx.take_along_axis(nn.log_softmax(logits), mx.array(outcome.tokens)[:, None], axis=1)
        errors += [
            abs(ours.logprob - theirs)
            for ours, (theirs,) in zip(outcome.logprobs, expected.tolist(), strict=True)
        ]
    # Rounding can route a token to another expert, so a few may be far off. A wrong cache moves most.
    assert sorted(errors)[len(errors) * 3 // 4] < 0.15
