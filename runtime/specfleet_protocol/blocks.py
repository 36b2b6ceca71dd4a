"""Cuts a completion into blocks of reasoning, text and tool calls, which is how Responses and Messages give it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from specfleet_protocol.outputs import CompletionDelta

BlockKind = Literal["reasoning", "text", "tool_call"]


@dataclass
class Block:
    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""  # of the function that is called
    pieces: list[str] = field(default_factory=list)
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        """The text so far. That of a tool call is its arguments, as JSON."""
        return "".join(self.pieces)


class BlockEvent(NamedTuple):
    phase: Literal["start", "delta", "stop"]
    block: Block
    piece: str = ""


class BlockSplitter:
    """One block is open at a time, and it stops when the next starts."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._held_space = ""

    def push(self, delta: CompletionDelta) -> Iterator[BlockEvent]:
        """Each event is yielded while its block is as that event describes it."""
        if delta.reasoning:
            yield from self._append("reasoning", delta.reasoning)
        yield from self._push_text(delta)
        for call in delta.tool_calls:
            if call.name:
                yield from self._start(Block(len(self.blocks), "tool_call", call.id, call.name))
            if call.arguments:
                yield from self._append("tool_call", call.arguments)

        if delta.finish_reason and self.blocks:
            self.blocks[-1].is_cut_off = delta.finish_reason == "length"
            yield BlockEvent("stop", self.blocks[-1])

    def _push_text(self, delta: CompletionDelta) -> Iterator[BlockEvent]:
        """The white space that a model writes before a call makes no block of its own."""
        text = self._held_space + delta.text
        self._held_space = ""
        if text.strip() or (text and self._is_open("text")):
            yield from self._append("text", text)
        elif delta.tool_calls:
            return
        elif text and delta.finish_reason:
            yield from self._append("text", text)
        else:
            self._held_space = text

    def _is_open(self, kind: BlockKind) -> bool:
        return bool(self.blocks) and self.blocks[-1].kind == kind

    def _append(self, kind: BlockKind, piece: str) -> Iterator[BlockEvent]:
        if not self._is_open(kind):
            yield from self._start(Block(len(self.blocks), kind))
        self.blocks[-1].pieces.append(piece)
        yield BlockEvent("delta", self.blocks[-1], piece)

    def _start(self, block: Block) -> Iterator[BlockEvent]:
        if self.blocks:
            yield BlockEvent("stop", self.blocks[-1])
        self.blocks.append(block)
        yield BlockEvent("start", block)
