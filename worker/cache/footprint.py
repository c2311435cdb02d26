"""What rows and passes cost in memory, so that it can be counted before it is allocated."""

from dataclasses import dataclass

MAX_PASS_WIDTH = 24  # a row's last token and its drafts
WINDOW_SLACK = 128  # tokens between two compactions of a sliding window
_GROWTH = 128  # tokens by which a row's buffers grow
_STATE_COPIES = 3  # before a tentative pass, after it, and replayed


def capacity_for(length: int) -> int:
    """The buffer size for a row of this length, which leaves room for one more pass."""
    return ((length + MAX_PASS_WIDTH) // _GROWTH + 1) * _GROWTH


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    token_bytes: int  # of all full-attention layers
    largest_layer_token_bytes: int
    windows: tuple[tuple[int, int], ...]  # each sliding layer's window and bytes per token
    state_bytes: int
    activation_bytes: int  # per token in a pass
    score_bytes: int  # per token in a pass and token of context
    logits_bytes: int  # per sampled position

    def __add__(self, other: "Footprint") -> "Footprint":
        """Two networks that hold the same rows and take turns to run."""
        return Footprint(
            self.weight_bytes + other.weight_bytes,
            self.token_bytes + other.token_bytes,
            max(self.largest_layer_token_bytes, other.largest_layer_token_bytes),
            self.windows + other.windows,
            self.state_bytes + other.state_bytes,
            max(self.activation_bytes, other.activation_bytes),
            max(self.score_bytes, other.score_bytes),
            max(self.logits_bytes, other.logits_bytes),
        )

    @property
    def needs_snapshots(self) -> bool:
        return bool(self.windows or self.state_bytes)

    def snapshot_bytes(self, length: int) -> int:
        return self.state_bytes + sum(min(length, window) * size for window, size in self.windows)

    def prefill_token_bytes(self, context: int) -> int:
        return self.activation_bytes + self.score_bytes * context + sum(size for _, size in self.windows)

    def decode_token_bytes(self, context: int) -> int:
        return self.prefill_token_bytes(context) + self.logits_bytes

    def row_bytes(self, capacity: int) -> int:
        """A row's caches, one layer's copy while they are resized, and a plain decoding step."""
        windows = sum((min(capacity, window) + WINDOW_SLACK) * size for window, size in self.windows)
        attention = capacity * (self.token_bytes + self.largest_layer_token_bytes)
        return attention + windows + _STATE_COPIES * self.state_bytes + self.decode_token_bytes(capacity)
