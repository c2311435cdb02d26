"""Tiny vision checkpoints in Hugging Face's layout, images to show them, and transformers' logits.

The weights come from a seed. `references/` holds only their names and shapes, the prompt's ids and a few
columns of the logits; make_vision_references.py writes it. This module imports neither MLX nor torch.
"""

import base64
import io
import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from .checkpoint import FAMILIES, make_tokenizer, write_metadata

REFERENCES = Path(__file__).parent / "references"
VOCABULARY = 336
COLUMNS = slice(3, None, 28)  # of the logits, as stored
# Each {} is an image. The tests decode the last words token by token.
PROMPT = "Look at{} and then at {}\nWhat is the same in the two, and what is not?"

_IMAGE_MARKERS = (
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<start_of_image>", "<image_soft_token>"),
    *("<end_of_image>", "<|image>", "<|image|>", "<image|>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"),
    *("<image>", "<fake_token_around_image>"),
)
_TOKENS = replace(FAMILIES["qwen3.6"], special=_IMAGE_MARKERS + FAMILIES["qwen3.6"].special)
FIRST_MARKER = VOCABULARY - len(_TOKENS.markers)
TOKENIZER = make_tokenizer(_TOKENS, VOCABULARY)
_id = TOKENIZER.token_to_id


@dataclass(frozen=True)
class Kind:
    config: dict
    processor: dict
    image: str  # what its chat template writes for one


_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


def _qwen(model_type: str, text: dict, deepstack: list[int]) -> Kind:
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 36, "deepstack_visual_indexes": deepstack}
    config = {"model_type": model_type, "text_config": _TEXT | text, "vision_config": vision}
    config["text_config"]["model_type"] = f"{model_type}_text"
    config |= {"image_token_id": _id("<|image_pad|>"), "tie_word_embeddings": False}
    size = {"shortest_edge": 256, "longest_edge": 2048}
    processor = _HALVES | {"size": size, "patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
    return Kind(config, processor, "<|vision_start|><|image_pad|><|vision_end|>")


def _gemma4(model_type: str, text: dict, vision: dict) -> Kind:
    layers = ["sliding_attention", "full_attention"]
    common = {"sliding_window": 24, "layer_types": layers, "global_head_dim": 32, "num_kv_shared_layers": 0}
    common |= {
        "hidden_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
        "final_logit_softcapping": 30.0,
    }
    config = {"model_type": model_type, "text_config": _TEXT | common | text, "vision_config": vision}
    config |= {"image_token_id": _id("<|image|>"), "audio_config": None, "vocab_size": VOCABULARY}
    return Kind(config, {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}, "<|image|>")


def _mistral(text: dict) -> Kind:
    vision = _TOWER | {"model_type": "pixtral", "head_dim": 16, "hidden_act": "silu", "rope_theta": 100.0}
    config = {"model_type": "mistral3", "text_config": _TEXT | text, "vision_config": vision}
    config |= {"image_token_index": _id("[IMG]"), "spatial_merge_size": 2, "tie_word_embeddings": False}
    return Kind(config, {"patch_size": 4, "size": {"longest_edge": 48}}, "[IMG]")


_QWEN3_5 = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
_QWEN3_VL = {
    "num_hidden_layers": 3,
    "rope_theta": 100.0,
    "rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5]},
}
_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
_GEMMA4_TOWER |= {"position_embedding_size": 160}
_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 512.0, "original_max_position_embeddings": 64}
_YARN |= {
    "llama_4_scaling_beta": 0.1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}

KINDS = {
    "qwen3.5": _qwen("qwen3_5", _QWEN3_5, []),
    "qwen3.5-experts": _qwen(
        "qwen3_5_moe", _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 64}, []
    ),
    "qwen3-vl": _qwen("qwen3_vl", _QWEN3_VL, [0, 1]),
    "qwen3-vl-experts": _qwen("qwen3_vl_moe", _QWEN3_VL | _EXPERTS | _SPARSE, [0, 1]),
    "gemma3": Kind(
        {
            "model_type": "gemma3",
            "text_config": _TEXT
            | {"model_type": "gemma3_text", "sliding_window": 12, "sliding_window_pattern": 2}
            | {"query_pre_attn_scalar": 32},
            "vision_config": _TOWER | {"image_size": 32, "vision_use_head": False},
            "mm_tokens_per_image": 16,
            "image_token_index": _id("<image_soft_token>"),
            "vocab_size": VOCABULARY,
        },
        _HALVES | {"size": {"height": 32, "width": 32}},
        "<start_of_image>",
    ),
    "gemma4": _gemma4(
        "gemma4", {"use_bidirectional_attention": "vision"}, _GEMMA4_TOWER | {"standardize": True}
    ),
    "gemma4-small": _gemma4(
        "gemma4",
        {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32}
        | {"vocab_size_per_layer_input": VOCABULARY},
        _GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4-unified": _gemma4(
        "gemma4_unified",
        {},
        {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}
        | {"mm_posemb_size": 80},
    ),
    "mistral3": _mistral({"model_type": "mistral", "rope_theta": 1000.0, "sliding_window": None}),
    "ministral3": _mistral({"model_type": "ministral3", "rope_parameters": _YARN}),
    "smolvlm": Kind(
        {
            "model_type": "idefics3",
            "text_config": _TEXT | {"model_type": "llama", "rope_theta": 1000.0},
            "vision_config": _TOWER | {"image_size": 16},
            "scale_factor": 2,
            "image_token_id": _id("<image>"),
            "pad_token_id": 0,
            "tie_word_embeddings": False,
        },
        _HALVES | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        "<image>",
    ),
}


def sample_image(seed: int, width: int = 60, height: int = 44) -> Image.Image:
    """Random blotches of colour."""
    blotches = np.random.RandomState(seed).randint(0, 256, (height // 4 + 1, width // 4 + 1, 3), np.uint8)
    return Image.fromarray(blotches.repeat(4, 0).repeat(4, 1)[:height, :width])


IMAGES = (sample_image(1, 61, 30), sample_image(2, 25, 70))


def encoded(image: Image.Image, format: str = "PNG", **options) -> str:
    """The image's file, in base64."""
    image.save(file := io.BytesIO(), format, **options)
    return base64.b64encode(file.getvalue()).decode()


def seeded_weights(shapes: dict[str, list[int]]) -> dict[str, np.ndarray]:
    return {name: np.asarray(_seeded(name, shape), np.float32) for name, shape in shapes.items()}


def _seeded(name: str, shape: list[int]) -> np.ndarray:
    noise = np.asarray(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))
    if name.endswith(("_min", "_max")):
        return noise * 0.1 + (1.5 if name.endswith("_max") else -1.5)
    is_gain = len(shape) == 1 and not name.endswith(("bias", "A_log"))
    return noise * 0.1 + 0.7 if is_gain else noise * 0.15


def reference(kind: str) -> dict:
    return dict(np.load(REFERENCES / f"{kind}.npz"))


def write(kind: str, folder: Path, weights: dict[str, np.ndarray]) -> Path:
    template = (Path(__file__).parent / "templates" / "vision.jinja").read_text()
    config = KINDS[kind].config | {"architectures": ["TinyForConditionalGeneration"]}
    write_metadata(folder, config, _TOKENS, VOCABULARY, template.replace("IMAGE", KINDS[kind].image))
    (folder / "preprocessor_config.json").write_text(json.dumps(KINDS[kind].processor))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def build(kind: str, folder: Path) -> Path:
    return write(kind, folder, seeded_weights(json.loads(str(reference(kind)["shapes"]))))
