"""Writes tests/support/references/ from transformers' own models and image processors.

It needs torch, which mlxd does not. In an environment with torch, transformers and Pillow:

    python tests/make_vision_references.py [KIND ...]
"""

import copy
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from support import vision


def weight_shapes(config: dict, folder: Path) -> dict[str, list[int]]:
    """Under the names that transformers saves, which are those of the released checkpoints."""
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    # Qwen's releases keep their experts stacked, as transformers does only in memory.
    model.save_pretrained(folder, save_original_format=not config["model_type"].endswith("_moe"))
    shapes = {name: list(weight.shape) for name, weight in load_file(folder / "model.safetensors").items()}
    if config["model_type"] == "qwen3_vl_moe":  # its releases store the experts transposed
        experts, hidden, inner = 4, config["text_config"]["hidden_size"], 96
        released = {"gate_up_proj": [experts, hidden, 2 * inner], "down_proj": [experts, inner, hidden]}
        shapes = {
            name: released.get(name.rpartition(".experts.")[2], shape) for name, shape in shapes.items()
        }
    return shapes


def process(model_type: str, folder: Path) -> tuple[dict, list[str]]:
    """The model's image inputs, and the text that its processor writes for each image.

    The whole processors of Qwen and Gemma 4 need torchvision, so only the two parts are used.
    """

    def run(name: str, processor: str, images: list, words: dict, **options) -> tuple[dict, list[str]]:
        image_processor = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(folder)
        inputs = dict(image_processor(images, return_tensors="pt", **options))
        holder = SimpleNamespace(image_processor=image_processor, **words)
        replace = getattr(transformers, f"{processor}Processor").replace_image_token
        return inputs, [replace(holder, inputs, index) for index in range(len(vision.IMAGES))]

    images = list(vision.IMAGES)
    if model_type.startswith("qwen"):
        inputs, texts = run("Qwen2VL", "Qwen3VL", images, {"image_token": "<|image_pad|>"})
        return inputs, [f"<|vision_start|>{text}<|vision_end|>" for text in texts]
    if model_type == "gemma3":
        whole = f"\n\n<start_of_image>{'<image_soft_token>' * 16}<end_of_image>\n\n"
        return run("Gemma3", "Gemma3", images, {"full_image_sequence": whole})
    if model_type.startswith("gemma4"):
        words = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
        # The unified models' patches are as large as a pooled square of the others'.
        options = {"patch_size": 8, "pooling_kernel_size": 1} if model_type == "gemma4_unified" else {}
        return run("Gemma4", "Gemma4", images, words, **options)
    if model_type == "mistral3":  # its processor cannot even be imported without torchvision
        image_processor = transformers.PixtralImageProcessorPil.from_pretrained(folder)
        inputs = dict(image_processor(images, return_tensors="pt", patch_size=8))
        grids = (inputs["image_sizes"] // 8).tolist()
        return inputs, [
            "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]" for rows, columns in grids
        ]
    words = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    words |= {"global_image_tag": "<global-img>", "image_seq_len": 4}
    return run("Idefics3", "Idefics3", [images], words, return_row_col_info=True)


def make(kind: str, scratch: Path) -> None:
    config = vision.KINDS[kind].config
    shapes = weight_shapes(config, scratch / "shapes")
    folder = vision.write(kind, scratch / "model", vision.seeded_weights(shapes))
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    inputs, texts = process(config["model_type"], folder)
    for name in ("num_crops", "num_soft_tokens_per_image", "rows", "cols"):
        inputs.pop(name, None)
    tokens = torch.tensor([vision.TOKENIZER.encode(vision.PROMPT.format(*texts)).ids])
    is_image = (tokens == model.config.image_token_id).long()
    if config["model_type"] == "gemma3":
        inputs["token_type_ids"] = is_image
    elif config["model_type"].startswith(("qwen", "gemma4")):
        inputs["mm_token_type_ids"] = is_image
    if config["model_type"] == "gemma4_unified":
        # Its bare forward looks ahead in every layer. These are the masks that `generate` gives it.
        embeddings = model.get_input_embeddings()(tokens)
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, embeddings, None, None, None, is_image
        )
    with torch.no_grad():
        logits = model(input_ids=tokens, **inputs).logits[0, :, vision.COLUMNS].numpy()
    np.savez_compressed(
        vision.REFERENCES / f"{kind}.npz", shapes=json.dumps(shapes), tokens=tokens[0].numpy(), logits=logits
    )
    print(f"{kind}: {tokens.numel()} tokens, logits up to {abs(logits).max():.1f}")


if __name__ == "__main__":
    for kind in sys.argv[1:] or vision.KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            make(kind, Path(scratch))
