"""What all towers share: patches go through blocks, and each square of them becomes a token.

The work is a generator of small slices, so it can be put down between any two. Slicing the queries
also keeps attention's memory linear in the number of patches.
"""

from collections.abc import Callable, Generator
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from .....protocol.vision import TOWER_WEIGHT
from ....plan.spans import Layout
from ...weights import Weights, renamed
from .parts import EncoderLayer, Function, TowerShape

_SLICE_PATCHES = 1024
_SLICE_SCORES = 1 << 22  # queries times keys, for each head
_SLICES_IN_FLIGHT = 2

Slices = Generator[mx.array, None, mx.array]  # the caller evaluates each array that is yielded

# Every family's names, at Hugging Face and in mlx-community's conversions.
_NAMES = {
    f"^(?!{TOWER_WEIGHT.pattern})": None,
    f"^{TOWER_WEIGHT.pattern}": "",
    r"^(vision_model\.)?(embeddings\.|encoder\.|transformer\.|patch_embedder\.)?": "",
    r"^(multimodal_embedder|patch_merger|modality_projection)\.": "",
    r"^(patch_embed\.proj|patch_conv|patch_dense|input_proj)": "patch_embedding",
    r"^layers\.": "blocks.",
    r"attn\.qkv": "q_proj+k_proj+v_proj",
    r"attn\.proj|out_proj": "o_proj",
    r"mlp\.(linear_)?fc1": "up_proj",
    r"mlp\.(linear_)?fc2": "down_proj",
    r"\.(self_attn|attention|mlp|feed_forward)\.": ".",
    r"layer_norm1|attention_norm|input_layernorm": "norm1",
    r"layer_norm2|ffn_norm|pre_feedforward_layernorm": "norm2",
}


def tower_weights(checkpoint: Weights, patch: int) -> Weights:
    """Under the names and in the shapes that a `Tower` holds."""
    weights = renamed(checkpoint, _NAMES)
    kernel = weights["patch_embedding.weight"]
    if kernel.ndim == 2 and kernel.shape[1] > 3 * patch**2:  # some fine-tuning tools flatten Qwen's frames
        kernel = kernel.reshape(len(kernel), 3, -1, patch, patch)
    if kernel.ndim > 2:
        # A convolution whose stride is its size is a linear layer over patches.
        kernel = kernel if kernel.shape[-1] == 3 else mx.moveaxis(kernel, 1, -1)
        if kernel.ndim == 5:  # made for video: a still image is the same in each frame
            kernel = kernel.astype(mx.float32).sum(axis=1).astype(kernel.dtype)
        weights["patch_embedding.weight"] = kernel.reshape(len(kernel), -1)
    return weights


class Tower(nn.Module):
    def __init__(self, shape: TowerShape, patch_bias: bool = True) -> None:
        super().__init__()
        self.shape = shape
        self.patch_embedding = nn.Linear(3 * shape.patch**2, shape.width, patch_bias)
        self.blocks: list[EncoderLayer] = []

    def embed(self, patches: mx.array, rows: mx.array, columns: mx.array, grid: tuple[int, int]) -> mx.array:
        """The first hidden states of patches, which lie at these places in a grid of this size."""
        raise NotImplementedError

    def angles(self, rows: mx.array, columns: mx.array) -> mx.array | None:
        """`[patches, groups, pairs]`, if the blocks use rotary positions."""
        return None

    def project(self, squares: mx.array) -> mx.array:
        """From the last hidden states, `[tokens, merge * merge, width]`, to the tokens' embeddings."""
        raise NotImplementedError

    def taps(self) -> dict[int, Function]:
        """Projections of earlier blocks' outputs, which are added to the language model's first layers."""
        return {}

    def encode(self, tile: mx.array, normalize: Function) -> Slices:
        """`[1 + taps, tokens, output width]` for a tile of bytes."""
        grid = height, width = tile.shape[0] // self.shape.patch, tile.shape[1] // self.shape.patch
        patches = _squares(tile, self.shape.patch)
        rows, columns = mx.divmod(mx.arange(height * width), width)
        angles = self.angles(rows, columns)
        rotation = () if angles is None else (mx.cos(angles), mx.sin(angles))

        def embed(patches: mx.array, rows: mx.array, columns: mx.array) -> mx.array:
            return self.embed(normalize(patches).flatten(1), rows, columns, grid)

        def to_tokens(function: Function, x: mx.array) -> Slices:
            squares = _squares(x.reshape(height, width, -1), self.shape.merge)
            return _sliced(function, _SLICE_PATCHES // self.shape.merge**2, squares)

        x = yield from _sliced(embed, _SLICE_PATCHES, patches, rows, columns)
        tapped = []
        for index, block in enumerate(self.blocks):
            x = yield from _run_block(block, x, rotation)
            if tap := self.taps().get(index):
                tapped.append((yield from to_tokens(tap, x)))
        return mx.stack([(yield from to_tokens(self.project, x)), *tapped])

    def feature_bytes(self, layout: Layout, itemsize: int) -> int:
        return (1 + len(self.taps())) * layout.tokens * self.shape.output_width * itemsize

    def working_bytes(self, layout: Layout, itemsize: int) -> int:
        """The most that encoding holds at once, beside the weights and the finished features."""
        shape = self.shape
        patches = (layout.height // shape.patch) * (layout.width // shape.patch)
        projections = 3 * shape.heads * shape.padded_head_width
        # Slices and their concatenation exist together, as do a block's input and output.
        whole = patches * ((4 * shape.width + 2 * projections) * itemsize + 8 * shape.head_width + 16)
        rows = min(patches, _SLICE_PATCHES)
        widest = max(shape.mlp_width, shape.width, projections, 3 * shape.patch**2)
        a_slice = 4 * rows * widest * 4 + 4 * -(-rows // shape.merge**2) * shape.output_width * 4
        scores = 2 * shape.heads * min(patches, _query_slice(patches)) * patches * itemsize
        pixels = 2 * 3 * layout.height * layout.width
        return pixels + whole + _SLICES_IN_FLIGHT * (a_slice + scores) + self.feature_bytes(layout, 8)


def _run_block(block: EncoderLayer, x: mx.array, rotation: tuple[mx.array, ...]) -> Slices:
    projected = yield from _sliced(block.project, _SLICE_PATCHES, x, *rotation)
    heads = block.shape.heads
    keys, values = mx.split(projected[:, heads:].swapaxes(0, 1)[None], 2, axis=1)
    attend = partial(block.attend, keys, values)
    return (yield from _sliced(attend, _query_slice(len(x)), x, projected[:, :heads]))


def _query_slice(patches: int) -> int:
    return min(_SLICE_PATCHES, max(64, _SLICE_SCORES // patches // 64 * 64))


def _sliced(function: Callable[..., mx.array], size: int, *arrays: mx.array) -> Slices:
    parts = []
    for start in range(0, len(arrays[0]), size):
        parts.append(function(*(array[start : start + size] for array in arrays)))
        yield parts[-1]
    return mx.concatenate(parts)


def _squares(grid: mx.array, side: int) -> mx.array:
    """`[height, width, channels]` to `[squares, side * side, channels]`, leaving out a ragged edge."""
    rows, columns = grid.shape[0] // side, grid.shape[1] // side
    grid = grid[: rows * side, : columns * side].reshape(rows, side, columns, side, -1)
    return grid.swapaxes(1, 2).reshape(rows * columns, side * side, -1)
