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


class ToolRound(msgspec.Struct, array_like=True, tag="t"):
    output: int
    outcomes: list[ToolOutcome]


_ENTRIES = msgspec.json.Decoder(Step | ToolRound)
E = TypeVar("E", Step, ToolRound)


class Progress:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._request = delivery.incoming.request
        self._earlier: dict[int, deque[Step | ToolRound]] = defaultdict(deque)
        for entry in _ENTRIES.decode_lines(delivery.journal):
            self._earlier[entry.output].append(entry)
        self._texts: dict[int, list[str]] = defaultdict(list)
        self._to_skip: dict[int, int] = defaultdict(int)
        for chunk in delivery.sent:
            self._texts[chunk.index or 0].append(chunk.delta)
            self._to_skip[chunk.index or 0] += len(chunk.delta)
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
        self._delivery.record(msgspec.json.encode(entry) + b"\n")

    def emit(self, output: int, text: str) -> None:
        skipped = min(len(text), self._to_skip[output])
        self._to_skip[output] -= skipped
        if text := text[skipped:]:
            self._texts[output].append(text)
            if self._request.stream and output < self._request.n:  # spare beams are not streamed
                index = output if self._request.n > 1 else None
                chunk = Chunk(id=self._request.id, delta=text, seq=self._seq, index=index)
                self._delivery.send(chunk)
                self._seq += 1

    def text(self, output: int) -> str:
        return "".join(self._texts[output])
