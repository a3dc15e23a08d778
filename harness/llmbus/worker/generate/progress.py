"""The journal and the stream of one request, which let another worker take it over.

The journal holds a record of each engine step's tokens and of each round's tool results. A worker
takes a request over by replaying those records through the same code, and sends only the text that
has not been sent. That needs the same model and the same prompt. Otherwise the reply begins again,
or fails if the client has seen part of it.
"""

import hashlib
import logging
from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import msgspec

from llmbus.protocol import Chunk, RequestError
from llmbus.protocol.replies import MAX_GENERATED_LOGPROBS, TokenLogprob, Usage
from llmbus.protocol.requests import ToolOutcome
from llmbus.transport.delivery import Delivery

log = logging.getLogger(__name__)


class StepRecord(msgspec.Struct, array_like=True, omit_defaults=True, tag="s"):
    """The tokens that one step of the engine gave to the output numbered `output`."""

    output: int
    tokens: list[int]
    cached_tokens: int = 0
    finish: Literal["stop", "length"] | None = None
    scores: list[tuple[float, list[tuple[int, float]]]] = []
    # These three describe the whole journal, and only its first step has them.
    format: int = 1
    fingerprint: str | None = None
    prompt_digest: str | None = None

    def fits(self, vocabulary: int) -> bool:
        """Returns whether the record is consistent and names only tokens of this vocabulary."""
        named = [*self.tokens, *(token for _, others in self.scores for token, _ in others)]
        has_scores = len(self.scores) in (0, len(self.tokens))
        return has_scores and all(0 <= token < vocabulary for token in named)


class ToolRoundRecord(msgspec.Struct, array_like=True, tag="t"):
    """The outcomes of one round of plugin calls, so that a takeover does not run them again."""

    output: int
    outcomes: list[ToolOutcome]


class ChoiceRecord(msgspec.Struct, array_like=True, tag="d"):
    """Says which of the request's choices the `StepRecord` before it spells."""

    output: int
    choice: int
    logprobs: list[float]  # There is one for each choice, normalized over all of them.


class _FirstStep(msgspec.Struct, array_like=True):
    """Decodes only a journal's format number, which has the same position in every format."""

    tag: Any
    output: Any
    tokens: Any
    cached_tokens: Any = None
    finish: Any = None
    scores: Any = None
    format: int = 1


# From format 2 on, thinking and strict calls split a turn into several jobs. Format 3 adds choice
# records and the prompt's digest. `old_journals.py` holds the rules of formats 1 and 2.
JOURNAL_FORMAT = 3
JournalRecord = StepRecord | ToolRoundRecord | ChoiceRecord
_RECORDS = msgspec.json.Decoder(JournalRecord)
Kind = Literal["text", "reasoning"]
R = TypeVar("R", StepRecord, ToolRoundRecord, ChoiceRecord)


class Progress:
    """Writes and replays one request's journal, and streams its text without repeating any."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._request = delivery.incoming.request
        self._to_replay: dict[int, deque[JournalRecord]] = defaultdict(deque)
        self._first_step: StepRecord | None = None
        self._fingerprint: str | None = None
        self._prompt_digest: str | None = None
        self._logprobs = 0
        self._texts: dict[tuple[int, Kind], list[str]] = defaultdict(list)
        for chunk in delivery.sent:
            kind: Kind = "reasoning" if chunk.reasoning else "text"
            self._texts[chunk.index or 0, kind].append(chunk.reasoning or chunk.delta)
        # The client already has this text, which the replay has yet to reach.
        self._seen = {key: "".join(texts) for key, texts in self._texts.items()}
        self._seq = len(delivery.sent)
        self.first_token_at: float | None = None
        self.prompt_usage: Usage | None = None

    @property
    def journal_format(self) -> int:
        return self._first_step.format if self._first_step else JOURNAL_FORMAT

    def resume(self, worker: str, adapter: str | None, vocabulary: int) -> None:
        """Loads the journal for replay, if there is one and this model can continue it.

        `worker` is the worker's fingerprint, and `adapter` is the digest of the request's adapter.
        """
        journal = self._delivery.journal
        self._fingerprint = f"{worker}/{adapter}" if adapter else worker
        try:
            if journal and (found := _format_of(journal)) > JOURNAL_FORMAT:
                return self._begin_again(f"a newer llmbus began this reply, in format {found}")
            records = _RECORDS.decode_lines(journal)
        except msgspec.DecodeError:
            return self._begin_again("the tokens stored for this reply are damaged")
        steps = [record for record in records if isinstance(record, StepRecord)]
        first = steps[0] if steps else None
        is_our_model = self._delivery.earlier_fingerprint in (None, worker)
        if not is_our_model or (first and first.fingerprint not in (None, self._fingerprint)):
            return self._begin_again("another model or adapter began this reply")
        if not all(step.fits(vocabulary) for step in steps):
            return self._begin_again("the tokens stored for this reply are not this model's")
        for record in records:
            self._to_replay[record.output].append(record)
        self._first_step, self._logprobs = first, sum(map(_logprobs_in, steps))
        return None

    def check_prompt(self, ids: Sequence[int], images: str = "") -> None:
        """Drops the journal if it was begun from a prompt other than `ids`.

        That happens after midnight, for example, if the chat template writes the date. `images`
        names the prompt's pictures and how they are encoded, which the ids do not show.
        """
        digest = hashlib.blake2b(array("I", ids), digest_size=8)
        digest.update(images.encode())
        self._prompt_digest = digest.hexdigest()
        if self._first_step and self._first_step.prompt_digest not in (None, self._prompt_digest):
            self._begin_again("this reply was begun from another prompt than this worker makes")

    def replay(self, output: int, kind: type[R]) -> R | None:
        """Takes the output's next record from an earlier worker, if that record is of this kind."""
        pending = self._to_replay[output]
        if pending and isinstance(record := pending[0], kind):
            pending.popleft()
            return record
        return None

    def record(self, record: JournalRecord) -> None:
        """Appends a record to the journal."""
        if isinstance(record, StepRecord):
            if self._first_step is None:
                record.format, record.fingerprint = JOURNAL_FORMAT, self._fingerprint
                record.prompt_digest, self._first_step = self._prompt_digest, record
            if record.scores:
                self._logprobs += _logprobs_in(record)
                check_logprobs(self._logprobs)
        self._delivery.record(msgspec.json.encode(record) + b"\n")

    def emit(
        self, output: int, text: str, kind: Kind = "text", logprobs: Sequence[TokenLogprob] = ()
    ) -> None:
        """Adds text to an output, and streams the part of it that the client has not yet seen."""
        if self.journal_format < 3:  # The release that began this reply left that character out.
            text = text.replace("\ufffd", "")
        if seen := self._seen.get((output, kind)):
            if not (seen.startswith(text) or text.startswith(seen)):
                raise _cannot_finish("this worker would not have written the chunks so far")
            self._seen[output, kind], text = seen[len(text) :], text[len(seen) :]
        if text:
            self._texts[output, kind].append(text)
            # Beams beyond `n` are not streamed.
            if self._request.stream and output < self._request.n:
                index = output if self._request.n > 1 else None
                chunk = Chunk(id=self._request.id, delta=text, seq=self._seq, index=index)
                chunk.logprobs = list(logprobs) or None
                chunk.usage = None if self._seq else self.prompt_usage
                if kind == "reasoning":
                    chunk.delta, chunk.reasoning = "", text
                self._delivery.send(chunk)
                self._seq += 1

    def text(self, output: int, kind: Kind = "text") -> str:
        return "".join(self._texts[output, kind])

    def _begin_again(self, problem: str) -> None:
        if self._delivery.has_earlier_chunks:
            raise _cannot_finish(problem)
        log.info("beginning request %r again: %s", self._request.id, problem)
        self._delivery.forget_journal()
        self._to_replay.clear()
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
