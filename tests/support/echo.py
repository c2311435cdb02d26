"""Echo models: real checkpoints whose output the prompt decides.

An echo model is an ordinary one-layer Qwen3. Its weights are constructed, not trained: the one
attention head looks exactly LAG tokens back and the model repeats the token that it finds there. Put a
script LAG tokens before the end of the prompt and the model plays it, through the server's real
tokenizer, template, KV cache, batching and sampler. A position or cache fault shows as wrong text.

Control characters in the script stand in for marker tokens, so the prompt itself holds plain text only.
A marker found LAG tokens back is played as a full stop, so a script with no end marker runs for ever.
"""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from .checkpoint import FAMILIES, write_metadata

LAG = 512
PAD = "_"
LITERAL_LT = "\x1b"  # plays "<": lets a script spell a marker out as ordinary text

_STAND_INS = [chr(c) for c in (*range(0x01, 0x09), *range(0x0E, 0x1B))]
_BITS, _HEAD, _HIDDEN, _THETA = 18, 64, 64, 10000.0
_CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": _HIDDEN,
    "intermediate_size": _HIDDEN,
    "head_dim": _HEAD,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-6,
    "rope_theta": _THETA,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
}


def _weights(plays: np.ndarray) -> dict[str, np.ndarray]:
    """Residual layout: token code in [0, 18), copied code in [32, 50), a constant at 63."""
    size, half, bits = len(plays), _HEAD // 2, np.arange(_BITS)
    code = ((np.arange(size)[:, None] >> bits) & 1) * 2.0 - 1.0
    embed, head = np.zeros((size, _HIDDEN)), np.zeros((size, _HIDDEN))
    embed[:, :_BITS], embed[:, -1] = code[plays], 1.0
    head[:, 32 : 32 + _BITS] = 8.0 * code

    # A constant query, turned back by LAG - 1 positions, meets a constant key under RoPE.
    turn = -(LAG - 1) * _THETA ** (-np.arange(half) / half)
    q, k, v = (np.zeros((_HEAD, _HIDDEN)) for _ in range(3))
    q[:half, -1], q[half:, -1], k[:half, -1] = np.cos(turn), np.sin(turn), 1.0
    o = np.zeros((_HIDDEN, _HEAD))
    v[bits, bits], o[32 + bits, bits] = 1.0, 1.0

    layer = {
        "self_attn.q_proj": q,
        "self_attn.k_proj": k,
        "self_attn.v_proj": v,
        "self_attn.o_proj": o,
        "self_attn.q_norm": np.full(_HEAD, 100.0),
        "self_attn.k_norm": np.ones(_HEAD),
        "input_layernorm": np.ones(_HIDDEN),
        "post_attention_layernorm": np.ones(_HIDDEN),
        **{f"mlp.{part}_proj": np.zeros((_HIDDEN, _HIDDEN)) for part in ("gate", "up", "down")},
    }
    tensors = {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    tensors |= {"model.embed_tokens": embed, "model.norm": np.ones(_HIDDEN), "lm_head": head}
    return {f"{name}.weight": weight.astype(np.float32) for name, weight in tensors.items()}


def build(family: str, folder: Path, size: int = 512, template: str | None = None) -> Path:
    """Write the echo model of a family to `folder`. `template` replaces the family's own."""
    tokenizer = write_metadata(folder, _CONFIG, family, size, template)

    def token(text: str) -> int:
        (only,) = tokenizer.encode(text).ids
        return only

    plays = np.arange(tokenizer.get_vocab_size())
    plays[token(LITERAL_LT)] = token("<")
    for marker, stand_in in zip(FAMILIES[family].markers, _STAND_INS, strict=False):
        plays[token(stand_in)], plays[token(marker)] = token(marker), token(".")
    save_file(_weights(plays), folder / "model.safetensors", metadata={"format": "mlx"})
    return folder


class Scripter:
    """Writes the prompts that make the echo model in `folder` play a script."""

    def __init__(self, family: str, folder: Path) -> None:
        from transformers import AutoTokenizer  # slow to import, and most tests never need it

        self.family = FAMILIES[family]
        self.folder = folder
        self.name = str(folder)  # what `mlxd serve FOLDER` calls it
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def count(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def prompt(self, script: str, tail: str = "") -> str:
        """Text that plays `script` when exactly `tail` follows it in the prompt."""
        for marker, stand_in in zip(self.family.markers, _STAND_INS, strict=False):
            script = script.replace(marker, stand_in)
        room = LAG - self.count(script + PAD + tail)
        if room < 0:
            raise ValueError(f"the script is {-room} tokens too long")
        return PAD + script + PAD * (room + 1)

    def message(self, script: str, **template_kwargs: object) -> str:
        """The content of a last user message that makes the assistant play `script`."""
        return self._play_after([{"role": "user", "content": "@@"}], script, template_kwargs)

    def tool_result(self, script: str, tool: str = "f", **template_kwargs: object) -> str:
        """The content of a last tool message that makes the assistant play `script`.

        Harmony quotes a result as JSON, which spoils the stand-ins, so it cannot be scripted this way.
        """
        call = {"id": "call", "type": "function", "function": {"name": tool, "arguments": {}}}
        messages = [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call", "content": "@@"},
        ]
        return self._play_after(messages, script, template_kwargs)

    def _play_after(self, messages: list[dict], script: str, template_kwargs: dict) -> str:
        rendered = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **template_kwargs
        )
        return self.prompt(script, tail=rendered.rpartition("@@")[2])
