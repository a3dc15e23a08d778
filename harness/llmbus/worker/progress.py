"""What a request has produced so far, on this worker or on one that died.

The journal holds each step's tokens and each round's tool results. To take a request over is to
read them again through the same code, sending only the text that has not been sent. Only the
model that wrote them may: another begins again, unless the reader has seen part of the reply.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Literal, TypeVar

import msgspec

from llmbus.protocol import Chunk, RequestError
from llmbus.protocol.replies import MAX_GENERATED_LOGPROBS, TokenLogprob
from llmbus.protocol.requests import ToolOutcome
from llmbus.transport.delivery import Delivery

log = logging.getLogger(__name__)


class Step(msgspec.Struct, array_like=True, omit_defaults=True, tag="s"):
    output: int
    tokens: list[int]
    cached_tokens: int = 0
    finish: Literal["stop", "length"] | None = None
    scores: list[tuple[float, list[tuple[int, float]]]] = []
    # These two are of the whole journal, and only its first step has them.
    format: int = 1
    fingerprint: str | None = None

    def fits(self, vocabulary: int) -> bool:
        named = [*self.tokens, *(token for _, others in self.scores for token, _ in others)]
        has_scores = len(self.scores) in (0, len(self.tokens))
        return has_scores and all(0 <= token < vocabulary for token in named)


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
        self._fingerprint: str | None = None  # until the journal has it
        self._logprobs = 0
        self.in_format_1 = False
        self._texts: dict[tuple[int, Kind], list[str]] = defaultdict(list)
        self._to_skip: dict[tuple[int, Kind], int] = defaultdict(int)
        for chunk in delivery.sent:
            kind: Kind = "reasoning" if chunk.reasoning else "text"
            text = chunk.reasoning or chunk.delta
            self._texts[chunk.index or 0, kind].append(text)
            self._to_skip[chunk.index or 0, kind] += len(text)
        self._seq = len(delivery.sent)
        self.first_token_at: float | None = None

    def resume(self, worker: str, adapter: str | None, vocabulary: int) -> None:
        """Takes up the journal, if there is one that a worker of this fingerprint can."""
        delivery, fingerprint = self._delivery, f"{worker}/{adapter}" if adapter else worker
        try:
            entries = _ENTRIES.decode_lines(delivery.journal)
            steps = [entry for entry in entries if isinstance(entry, Step)]
            is_ours = delivery.begun_by in (None, worker) and all(
                step.fingerprint in (None, fingerprint) for step in steps[:1]
            )
            if not is_ours:
                raise ValueError("another model or adapter began this reply")
            if not all(step.fits(vocabulary) for step in steps):
                raise ValueError("the tokens stored for this reply are not this model's")
        except (ValueError, msgspec.DecodeError) as error:
            is_damaged = isinstance(error, msgspec.DecodeError)
            problem = "the tokens stored for this reply are damaged" if is_damaged else str(error)
            if delivery.is_seen:
                cure = "so no worker can finish it; retry it under a new id"
                raise RequestError("overloaded", f"{problem}, {cure}") from None
            log.info("beginning request %r again: %s", self._request.id, problem)
            delivery.forget_journal()
            entries, steps = [], []
        for entry in entries:
            self._earlier[entry.output].append(entry)
        self._logprobs = sum(map(_logprobs_in, steps))
        self._fingerprint = None if steps else fingerprint
        self.in_format_1 = any(step.format == 1 for step in steps[:1])

    def replay(self, output: int, kind: type[E]) -> E | None:
        """The next entry that an earlier worker recorded, if it is of this kind."""
        earlier = self._earlier[output]
        if earlier and isinstance(entry := earlier[0], kind):
            earlier.popleft()
            return entry
        return None

    def record(self, entry: Step | ToolRound) -> None:
        if isinstance(entry, Step):
            if self._fingerprint:
                entry.format, entry.fingerprint = _FORMAT, self._fingerprint
                self._fingerprint = None
            if entry.scores:
                self._logprobs += _logprobs_in(entry)
                check_logprobs(self._logprobs)
        self._delivery.record(msgspec.json.encode(entry) + b"\n")

    def emit(
        self, output: int, text: str, kind: Kind = "text", logprobs: Sequence[TokenLogprob] = ()
    ) -> None:
        skipped = min(len(text), self._to_skip[output, kind])
        self._to_skip[output, kind] -= skipped
        if text := text[skipped:]:
            self._texts[output, kind].append(text)
            if self._request.stream and output < self._request.n:  # spare beams are not streamed
                index = output if self._request.n > 1 else None
                chunk = Chunk(id=self._request.id, delta=text, seq=self._seq, index=index)
                chunk.logprobs = list(logprobs) or None
                if kind == "reasoning":
                    chunk.delta, chunk.reasoning = "", text
                self._delivery.send(chunk)
                self._seq += 1

    def text(self, output: int, kind: Kind = "text") -> str:
        return "".join(self._texts[output, kind])


def check_logprobs(count: int) -> None:
    if count > MAX_GENERATED_LOGPROBS:
        problem = f"the reply would hold over {MAX_GENERATED_LOGPROBS:,} log-probabilities"
        raise RequestError("too_large", f"{problem}; lower n, logprobs or max_new_tokens")


def _logprobs_in(step: Step) -> int:
    return sum(1 + len(others) for _, others in step.scores)
