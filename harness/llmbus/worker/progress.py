"""What a request has produced so far, on this worker or on one that died.

The journal holds each step's tokens and each round's tool results. To take a request over is to
read them again through the same code, sending only the text that has not been sent.
"""

from collections import defaultdict, deque
from typing import Literal, TypeVar

import msgspec

from llmbus.protocol import Chunk
from llmbus.protocol.requests import ToolOutcome
from llmbus.transport.delivery import Delivery


class Step(msgspec.Struct, array_like=True, omit_defaults=True, tag="s"):
    output: int
    tokens: list[int]
    cached_tokens: int = 0
    finish: Literal["stop", "length"] | None = None
    scores: list[tuple[float, list[tuple[int, float]]]] = []
    format: int = 1  # of the journal; its first step says


class ToolRound(msgspec.Struct, array_like=True, tag="t"):
    output: int
    outcomes: list[ToolOutcome]


# In format 2, thinking and strict calls part a turn into several jobs.
_FORMAT = 2
_ENTRIES = msgspec.json.Decoder(Step | ToolRound)
Kind = Literal["text", "reasoning"]
E = TypeVar("E", Step, ToolRound)


class Progress:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._request = delivery.incoming.request
        self._earlier: dict[int, deque[Step | ToolRound]] = defaultdict(deque)
        entries = _ENTRIES.decode_lines(delivery.journal)
        for entry in entries:
            self._earlier[entry.output].append(entry)
        self._is_blank = not entries
        self.in_format_1 = any(isinstance(e, Step) and e.format == 1 for e in entries[:1])
        self._texts: dict[tuple[int, Kind], list[str]] = defaultdict(list)
        self._to_skip: dict[tuple[int, Kind], int] = defaultdict(int)
        for chunk in delivery.sent:
            kind: Kind = "reasoning" if chunk.reasoning else "text"
            text = chunk.reasoning or chunk.delta
            self._texts[chunk.index or 0, kind].append(text)
            self._to_skip[chunk.index or 0, kind] += len(text)
        self._seq = len(delivery.sent)
        self.first_token_at: float | None = None

    def replay(self, output: int, kind: type[E]) -> E | None:
        """The next entry that an earlier worker recorded, if it is of this kind."""
        earlier = self._earlier[output]
        if earlier and isinstance(entry := earlier[0], kind):
            earlier.popleft()
            return entry
        return None

    def record(self, entry: Step | ToolRound) -> None:
        if self._is_blank and isinstance(entry, Step):
            entry.format, self._is_blank = _FORMAT, False
        self._delivery.record(msgspec.json.encode(entry) + b"\n")

    def emit(self, output: int, text: str, kind: Kind = "text") -> None:
        skipped = min(len(text), self._to_skip[output, kind])
        self._to_skip[output, kind] -= skipped
        if text := text[skipped:]:
            self._texts[output, kind].append(text)
            if self._request.stream and output < self._request.n:  # spare beams are not streamed
                index = output if self._request.n > 1 else None
                chunk = Chunk(id=self._request.id, delta=text, seq=self._seq, index=index)
                if kind == "reasoning":
                    chunk.delta, chunk.reasoning = "", text
                self._delivery.send(chunk)
                self._seq += 1

    def text(self, output: int, kind: Kind = "text") -> str:
        return "".join(self._texts[output, kind])
