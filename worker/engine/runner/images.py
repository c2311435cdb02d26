"""The runner's side of images: the tower's work, its features, and the chunks that use them."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ...model.kv.batch import Stack
from ...model.network import Network
from ...model.vision.encoder import Encoding, ImageEncoder
from ...model.vision.inputs import ImagePass
from ...plan.ops import TOWER_KEY, EntryKey, Segment
from ...plan.spans import PreparedImage


class ImageRunner:
    def __init__(self, encoder: ImageEncoder, share: Callable[[mx.array], mx.array]) -> None:
        """`share` gives a chunk's features to the other ranks of a split."""
        self.encoder, self._share = encoder, share
        self.encodings: dict[bytes, Encoding] = {}  # by digest, finished or not

    def encode(self, image: PreparedImage, seconds: float) -> bool:
        if image.digest not in self.encodings:
            self.encodings[image.digest] = self.encoder.start(image)
        return self.encodings[image.digest].advance(seconds)

    def evict(self, key: EntryKey) -> None:
        if key == TOWER_KEY:
            self.encoder.unload()
        else:
            self.encodings.pop(key.parent, None)  # one that failed may not have begun

    def prefill(self, network: Network, segment: Segment, stack: Stack) -> mx.array:
        """`Network.prefill`, for a chunk that holds image tokens."""
        span = segment.image
        assert span
        runs = list(span.overlaps(segment.start, segment.start + len(segment.tokens)))
        first, count = runs[0][2], sum(high - low for low, high, _ in runs)
        features = self.encodings[span.digest].finish()[:, first : first + count]
        return prefill_with_features(network, self.encoder.config, self._share(features), segment, stack)


def prefill_with_features(
    network: Network, config: dict[str, Any], features: mx.array, segment: Segment, stack: Stack
) -> mx.array:
    """`features` are those of the segment's own image tokens."""
    span = segment.image
    assert span
    inputs = ImagePass(config, span, features, segment.start, segment.tokens)
    heads = [layer for observer in network.observers for layer in observer.decoder_layers]
    with inputs.applied(network.parts, stack.shifts[0], heads):
        logits = network.prefill([inputs.tokens], stack, inputs.bidirectional)
    if stack.lengths[0] >= span.end:
        stack.shifts = [stack.shifts[0] + span.layout.position_shift]
    return logits
