"""A reply as a row of blocks (thought, text, call), for the dialects that need each one's end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from ...protocol.events import Channel, Piece


@dataclass
class Block:
    channel: Channel  # REASONING, CONTENT, or CALL_ARGUMENTS for a call
    index: int
    name: str = ""  # of the tool
    parts: list[str] = field(default_factory=list)
    whole: bool = True  # False for a call that never ended, and for what the token limit cut off

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockWriter(ABC):
    def __init__(self) -> None:
        self.open_block: Block | None = None
        self._block_count = 0

    @abstractmethod
    def block_started(self, block: Block) -> bytes: ...

    @abstractmethod
    def block_grew(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def block_ended(self, block: Block) -> bytes: ...

    def write_pieces(self, pieces: list[Piece]) -> bytes:
        events = []
        for piece in pieces:
            block = self.open_block
            if piece.channel is Channel.CALL_NAME:
                events.append(
                    self._start(Block(Channel.CALL_ARGUMENTS, self._block_count, piece.text, whole=False))
                )
            elif piece.channel is Channel.CALL_END:
                assert block is not None
                block.whole = True
                events.append(self.end_block())
            elif piece.text:
                if block is None or block.channel is not piece.channel:
                    block = Block(piece.channel, self._block_count)
                    events.append(self._start(block))
                block.parts.append(piece.text)
                events.append(self.block_grew(block, piece.text))
        return b"".join(events)

    def end_block(self, cut_off: bool = False) -> bytes:
        block, self.open_block = self.open_block, None
        if block is None:
            return b""
        block.whole &= not cut_off
        return self.block_ended(block)

    def _start(self, block: Block) -> bytes:
        ended = self.end_block()
        self.open_block = block
        self._block_count += 1
        return ended + self.block_started(block)
