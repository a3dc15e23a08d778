"""A worker's events as blocks that open, grow and close: reasoning, text, and each call.

The Responses and the Messages APIs are two spellings of this. The same events give the same
blocks, so that any gateway can tell a response again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from llmbus.client import Reply
from llmbus.client.links import Event
from llmbus.client.streams import pieces_of
from llmbus.protocol.replies import TokenLogprob
from llmbus.protocol.requests import ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)  # of a call, its arguments
    logprobs: list[TokenLogprob] = field(default_factory=list)
    is_open: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(NamedTuple):
    """Its block is as the change leaves it, until the next one is taken."""

    what: Literal["open", "grow", "close"]
    block: Block
    piece: str = ""
    logprobs: Sequence[TokenLogprob] = ()


class Blocks:
    def __init__(self, *, one_call: bool) -> None:
        self.all: list[Block] = []
        self.reply: Reply | None = None
        self._most_calls = 1 if one_call else None

    def read(self, event: Event) -> Iterator[Change]:
        if not isinstance(event, Reply):
            kind: Kind = "reasoning" if event.reasoning else "text"
            if not event.index:  # these APIs have one output
                yield from self._grow(kind, event.reasoning or event.delta, event.logprobs or ())
            return
        for chunk in () if self.all else pieces_of(event):  # it was not streamed
            yield from self.read(chunk)
        self.reply = event
        for call in (event.tool_calls or ())[: self._most_calls]:
            yield from self._open("call", call)
            yield from self._grow("call", str(call.function.arguments))
        if not (self.all or event.error):  # clients look for a block
            yield from self._open("text")
        yield from self._close()

    def _grow(
        self, kind: Kind, piece: str, logprobs: Sequence[TokenLogprob] = ()
    ) -> Iterator[Change]:
        if not self.all or self.all[-1].kind != kind:
            yield from self._open(kind)
        block = self.all[-1]
        block.pieces.append(piece)
        block.logprobs += logprobs
        yield Change("grow", block, piece, logprobs)

    def _open(self, kind: Kind, call: ToolCall | None = None) -> Iterator[Change]:
        yield from self._close()
        self.all.append(Block(kind, len(self.all), call))
        yield Change("open", self.all[-1])

    def _close(self) -> Iterator[Change]:
        if self.all and self.all[-1].is_open:
            self.all[-1].is_open = False
            yield Change("close", self.all[-1])
