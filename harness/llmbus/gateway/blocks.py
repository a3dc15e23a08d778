"""Turns a worker's events into content blocks: reasoning, text, and one for each tool call.

The Responses API and the Messages API both stream blocks that open, grow and close, and differ only
in the JSON that they write. The same events always give the same blocks, so any gateway can replay
a stored response.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llmbus.client import Reply
from llmbus.client.links import Event
from llmbus.client.streams import chunks_of
from llmbus.protocol.replies import TokenLogprob
from llmbus.protocol.requests import ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass
class ContentBlock:
    """One run of reasoning or text, or one tool call, at `index` in the answer."""

    kind: Kind
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)  # For a call, these are its arguments.
    logprobs: list[TokenLogprob] = field(default_factory=list)
    is_open: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockChange(NamedTuple):
    """One change to a block. Use it before taking the next, since `block` goes on changing."""

    what: Literal["open", "grow", "close"]
    block: ContentBlock
    piece: str = ""
    logprobs: Sequence[TokenLogprob] = ()


class BlockBuilder:
    """Builds the blocks of one answer. With `one_call`, only the first tool call is kept."""

    def __init__(self, *, one_call: bool) -> None:
        self.all: list[ContentBlock] = []
        self.reply: Reply | None = None
        self._most_calls = 1 if one_call else None

    def read(self, event: Event) -> Iterator[BlockChange]:
        """Applies a chunk or the final reply, and yields the changes that it causes."""
        if not isinstance(event, Reply):
            kind: Kind = "reasoning" if event.reasoning else "text"
            if not event.index:  # These APIs return only the first output.
                yield from self._grow(kind, event.reasoning or event.delta, event.logprobs or ())
            return
        # An unstreamed reply is replayed as chunks.
        for chunk in () if self.all else chunks_of(event):
            yield from self.read(chunk)
        self.reply = event
        for call in (event.tool_calls or ())[: self._most_calls]:
            yield from self._open("call", call)
            yield from self._grow("call", str(call.function.arguments))
        if not (self.all or event.error):  # Clients expect at least one block.
            yield from self._open("text")
        yield from self._close()

    def _grow(
        self, kind: Kind, piece: str, logprobs: Sequence[TokenLogprob] = ()
    ) -> Iterator[BlockChange]:
        if not self.all or self.all[-1].kind != kind:
            yield from self._open(kind)
        block = self.all[-1]
        block.pieces.append(piece)
        block.logprobs += logprobs
        yield BlockChange("grow", block, piece, logprobs)

    def _open(self, kind: Kind, call: ToolCall | None = None) -> Iterator[BlockChange]:
        yield from self._close()
        self.all.append(ContentBlock(kind, len(self.all), call))
        yield BlockChange("open", self.all[-1])

    def _close(self) -> Iterator[BlockChange]:
        if self.all and self.all[-1].is_open:
            self.all[-1].is_open = False
            yield BlockChange("close", self.all[-1])
