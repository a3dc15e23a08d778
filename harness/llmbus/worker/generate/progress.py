"""What a request has produced so far, on this worker or on one that died.

The journal holds each step's tokens and each round's tool results. To take a request over is to
read them again through the same code, sending only the text that has not been sent. That takes
the same model and the same prompt. Otherwise the reply begins again, or fails if its reader has
seen part of it.
"""

import hashlib
import logging
from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import msgspec

from llmbus.protocol import Chunk, RequestError
from llmbus.protocol.replies import MAX_GENERATED_LOGPROBS, TokenLogprob
from llmbus.protocol.requests import ToolOutcome
from llmbus.transport.delivery import Delivery

log = logging.getLogger(__name__)


class StepRecord(msgspec.Struct, array_like=True, omit_defaults=True, tag="s"):
    output: int
    tokens: list[int]
    cached_tokens: int = 0
    finish: Literal["stop", "length"] | None = None
    scores: list[tuple[float, list[tuple[int, float]]]] = []
    # These three are of the whole journal, and only its first step has them.
    format: int = 1
    fingerprint: str | None = None
    prompt_digest: str | None = None

    def fits(self, vocabulary: int) -> bool:
        named = [*self.tokens, *(token for _, others in self.scores for token, _ in others)]
        has_scores = len(self.scores) in (0, len(self.tokens))
        return has_scores and all(0 <= token < vocabulary for token in named)


class ToolRound(msgspec.Struct, array_like=True, tag="t"):
    output: int
    outcomes: list[ToolOutcome]


class Decision(msgspec.Struct, array_like=True, tag="d"):
    """Which of the request's choices the step before this entry spells."""

    output: int
    choice: int
    logprobs: list[float]  # of each choice's share


class _FirstStep(msgspec.Struct, array_like=True):
    """Reads the format of any journal, since it has the same place in all of them."""

    tag: Any
    output: Any
    tokens: Any
    cached_tokens: Any = None
    finish: Any = None
    scores: Any = None
    format: int = 1


# From format 2, thinking and strict calls part a turn into several jobs. Format 3 adds decisions
# and the prompt's digest.
JOURNAL_FORMAT = 3
Entry = StepRecord | ToolRound | Decision
_ENTRIES = msgspec.json.Decoder(Entry)
Kind = Literal["text", "reasoning"]
E = TypeVar("E", StepRecord, ToolRound, Decision)


class Progress:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._request = delivery.incoming.request
        self._earlier: dict[int, deque[Entry]] = defaultdict(deque)
        self._first_step: StepRecord | None = None
        self._fingerprint: str | None = None
        self._prompt_digest: str | None = None
        self._logprobs = 0
        self._texts: dict[tuple[int, Kind], list[str]] = defaultdict(list)
        for chunk in delivery.sent:
            kind: Kind = "reasoning" if chunk.reasoning else "text"
            self._texts[chunk.index or 0, kind].append(chunk.reasoning or chunk.delta)
        # What the reader has already, and this worker has yet to arrive at.
        self._seen = {key: "".join(texts) for key, texts in self._texts.items()}
        self._seq = len(delivery.sent)
        self.first_token_at: float | None = None

    @property
    def journal_format(self) -> int:
        return self._first_step.format if self._first_step else JOURNAL_FORMAT

    def resume(self, worker: str, adapter: str | None, vocabulary: int) -> None:
        """Takes up the journal, if there is one that a worker of this fingerprint can."""
        journal = self._delivery.journal
        self._fingerprint = f"{worker}/{adapter}" if adapter else worker
        try:
            if journal and (found := _format_of(journal)) > JOURNAL_FORMAT:
                return self._begin_again(f"a newer llmbus began this reply, in format {found}")
            entries = _ENTRIES.decode_lines(journal)
        except msgspec.DecodeError:
            return self._begin_again("the tokens stored for this reply are damaged")
        steps = [entry for entry in entries if isinstance(entry, StepRecord)]
        first = steps[0] if steps else None
        is_our_model = self._delivery.begun_by in (None, worker)
        if not is_our_model or (first and first.fingerprint not in (None, self._fingerprint)):
            return self._begin_again("another model or adapter began this reply")
        if not all(step.fits(vocabulary) for step in steps):
            return self._begin_again("the tokens stored for this reply are not this model's")
        for entry in entries:
            self._earlier[entry.output].append(entry)
        self._first_step, self._logprobs = first, sum(map(_logprobs_in, steps))
        return None

    def check_prompt(self, ids: Sequence[int]) -> None:
        """Drops the journal if it went on from other tokens, as after midnight in a template."""
        self._prompt_digest = hashlib.blake2b(array("I", ids), digest_size=8).hexdigest()
        if self._first_step and self._first_step.prompt_digest not in (None, self._prompt_digest):
            self._begin_again("this reply was begun from another prompt than this worker makes")

    def replay(self, output: int, kind: type[E]) -> E | None:
        """The next entry that an earlier worker recorded, if it is of this kind."""
        earlier = self._earlier[output]
        if earlier and isinstance(entry := earlier[0], kind):
            earlier.popleft()
            return entry
        return None

    def record(self, entry: Entry) -> None:
        if isinstance(entry, StepRecord):
            if self._first_step is None:
                entry.format, entry.fingerprint = JOURNAL_FORMAT, self._fingerprint
                entry.prompt_digest, self._first_step = self._prompt_digest, entry
            if entry.scores:
                self._logprobs += _logprobs_in(entry)
                check_logprobs(self._logprobs)
        self._delivery.record(msgspec.json.encode(entry) + b"\n")

    def emit(
        self, output: int, text: str, kind: Kind = "text", logprobs: Sequence[TokenLogprob] = ()
    ) -> None:
        if seen := self._seen.get((output, kind)):
            if not (seen.startswith(text) or text.startswith(seen)):
                raise _cannot_finish("this worker would not have written the chunks so far")
            self._seen[output, kind], text = seen[len(text) :], text[len(seen) :]
        if text:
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

    def _begin_again(self, problem: str) -> None:
        if self._delivery.is_seen:
            raise _cannot_finish(problem)
        log.info("beginning request %r again: %s", self._request.id, problem)
        self._delivery.forget_journal()
        self._earlier.clear()
        self._first_step, self._logprobs = None, 0


def _format_of(journal: bytes) -> int:
    return msgspec.json.decode(journal.partition(b"\n")[0], type=_FirstStep).format


def _cannot_finish(problem: str) -> RequestError:
    return RequestError(
        "overloaded", f"{problem}, so no worker can finish it; retry it under a new id"
    )


def check_logprobs(count: int) -> None:
    if count > MAX_GENERATED_LOGPROBS:
        problem = f"the reply would hold over {MAX_GENERATED_LOGPROBS:,} log-probabilities"
        raise RequestError("too_large", f"{problem}; lower n, logprobs or max_new_tokens")


def _logprobs_in(step: StepRecord) -> int:
    return sum(1 + len(others) for _, others in step.scores)
