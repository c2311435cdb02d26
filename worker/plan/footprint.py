"""What rows, cache entries and passes take in memory, so that it can be counted before it is allocated."""

from dataclasses import dataclass

MAX_PASS_WIDTH = 24  # of a decoding pass: a row's last token and its drafts. Longer runs are seldom right
MIN_CHUNK = 32  # tokens, one tile of a matrix kernel. Room for a chunk this wide is always kept
NARROW_WIDTH = 8  # the width at which a decoding pass's attention is measured
WINDOW_SLACK = 128  # tokens that a sliding window gathers before it is compacted, so that copies are rare
ENTRY_OVERHEAD = 4096  # a cache entry's tokens, its file's header and its place in the index
OPAQUE_STEP = 256  # tokens by which the buffers of a model's own caches grow
_GROWTH = 128  # capacities are multiples of this, so that rows of like length have buffers of one shape
_LOGITS_COPIES = 8  # the logits chain's intermediate arrays, in float32


def capacity_for(length: int) -> int:
    """The least buffer size for a row of this length, which leaves room for one more pass."""
    return ((length + MAX_PASS_WIDTH) // _GROWTH + 1) * _GROWTH


def is_narrow(width: int, quantized: bool) -> bool:
    """Whether a pass may take the forms of attention for few queries, which build all their scores.

    A wider one copies quantized keys. The least chunk does not, as room for that would shorten the context.
    """
    return width <= (MIN_CHUNK if quantized else MAX_PASS_WIDTH)


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    token_bytes: int  # of all full-attention layers
    largest_layer_token_bytes: int
    windows: tuple[tuple[int, int], ...]  # each sliding layer's window and bytes per token
    state_bytes: int  # of all recurrent layers
    arrays: int  # in one row's caches
    vocabulary_size: int
    # A pass's workspace:
    activation_bytes: int  # per token
    score_bytes: int  # per token and token of context; nothing where attention is fused
    narrow_score_bytes: int  # the same, in a pass that `is_narrow`
    expansion_bytes: int = 0  # per token of context, where latent attention expands its cache
    dequantized_bytes: int = 0  # per token of context, where a chunk copies quantized keys and values
    absorbed_width: int = 1  # the widest pass in which it does not
    optional_state_bytes: int = 0  # the part of `state_bytes` that a row can resume without
    opaque: bool = False  # the caches are the model's own. Spans are empty, and a snapshot holds everything

    def __add__(self, other: "Footprint") -> "Footprint":
        """Two networks that hold the same rows and run one after the other."""
        summed = ("weight_bytes", "token_bytes", "windows", "state_bytes", "optional_state_bytes", "arrays")
        pairs = {name: (value, getattr(other, name)) for name, value in vars(self).items()}
        return Footprint(**{name: a + b if name in summed else max(a, b) for name, (a, b) in pairs.items()})

    @property
    def needs_snapshots(self) -> bool:
        return bool(self.windows) or self.state_bytes > self.optional_state_bytes

    @property
    def window_token_bytes(self) -> int:
        return sum(size for _, size in self.windows)

    def span_bytes(self, tokens: int) -> int:
        return ENTRY_OVERHEAD + (0 if self.opaque else tokens * self.token_bytes)

    def snapshot_bytes(self, length: int) -> int:
        windows = sum(min(length, window - 1) * size for window, size in self.windows)
        return ENTRY_OVERHEAD + self.state_bytes + windows + (length * self.token_bytes if self.opaque else 0)

    def row_bytes(self, capacity: int) -> int:
        unused = OPAQUE_STEP * (self.token_bytes + self.window_token_bytes) if self.opaque else 0
        return capacity * self.token_bytes + self.bounded_bytes(capacity) + unused

    def bounded_bytes(self, capacity: int) -> int:
        """A row's windows and recurrent state, which stop growing."""
        return sum(self._window_bytes(capacity)) + self.state_bytes

    def layer_bytes(self, capacity: int) -> int:
        """At most what one layer of a row takes."""
        return max(capacity * self.largest_layer_token_bytes, self.state_bytes, *self._window_bytes(capacity))

    def _window_bytes(self, capacity: int) -> list[int]:
        return [(min(capacity, window) + WINDOW_SLACK) * size for window, size in self.windows]

    def pass_bytes(self, rows: int, width: int, context: int, drafts: bool = False) -> int:
        """The workspace of a pass, and of sampling after it."""
        narrow = is_narrow(width, quantized=self.dequantized_bytes > 0)
        scores = self.narrow_score_bytes if narrow else self.score_bytes
        mask = 2 if rows > 1 else 0  # rows of unlike length need one, and its comparison
        per_token = self.activation_bytes + (scores + mask) * context
        if width > WINDOW_SLACK:  # the windows widen to hold the chunk
            per_token += self.window_token_bytes
        expansion = self.expansion_bytes * context if width > self.absorbed_width else 0
        expansion += 0 if narrow else self.dequantized_bytes * context
        # The state before a pass lives beside the state after it, and beside its replay if drafts are undone.
        copies = self.state_bytes * (2 if drafts else 1) + 2 * max(self._window_bytes(context), default=0)
        if self.opaque:  # it may grow by copying, and a pass with drafts keeps all that it has copied
            copies += self.row_bytes(context) if drafts else 2 * self.layer_bytes(context + OPAQUE_STEP)
        logits = (width if drafts else 1) * _LOGITS_COPIES * 4 * self.vocabulary_size
        return rows * (width * per_token + expansion + copies + logits)
