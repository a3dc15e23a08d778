"""Turns a step's logits into each job's next tokens, for the step loop.

It applies penalties, logits processors and grammar masks, samples with `sampling.py`, and verifies
drafts. A draft token is accepted if it equals the token that was sampled, so speculation never
changes the output.
"""

import logging
from collections import abc
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from llmbus.engine.drafts import Drafter
from llmbus.engine.jobs import Job
from llmbus.engine.sequences import Sequence
from llmbus.engine.step_batch import Span
from llmbus.execution.gpu_sampling import NO_TOKEN
from llmbus.execution.penalties import Penalties
from llmbus.execution.sampling import (
    LogitsProcessor,
    Scores,
    on_device_of,
    sample_tokens,
)
from llmbus.grammars.masks import Grammar, GrammarCursor
from llmbus.host_resources import is_out_of_memory
from llmbus.protocol import RequestError

log = logging.getLogger(__name__)


@dataclass
class JobState:
    """The step loop's state for an unfinished job: its sequence, and its place in its grammar."""

    sequence: Sequence
    cursor: GrammarCursor | None = None
    penalties: Penalties | None = None
    cached: int | None = None  # prompt tokens that the prefix cache supplied; None until it runs

    def start(self) -> None:
        """Builds the cursor and the drafter from the sequence's tokens, as after a failed step."""
        sequence, job = self.sequence, self.sequence.job
        if isinstance(job.constraint, Grammar):
            self.cursor = job.constraint.follow(sequence.tokens[len(job.prompt) :], job.stop_ids)
        if job.score_from is None:
            sequence.drafter = Drafter(self.cursor.forced if self.cursor else None)
        if job.sampling.edits_logits:
            self.penalties = Penalties(job.sampling, len(job.prompt))


class SpanProgress(Struct):
    """The tokens and scores that one span's rows of logits have yielded so far in this step."""

    job: Job
    state: JobState
    span: Span
    row: int  # the row of the step's logits that yields the next token
    position: int  # that row's position in the sequence
    logprobs: Tensor | None  # [span.logits, vocabulary], before any penalty or mask
    tokens: list[int] = []
    scores: list[Scores] = []  # of `tokens`, and perhaps of later rows
    finish: Literal["stop", "length"] | None = None
    error: RequestError | None = None
    rows_in_round: int = 1  # how many of its rows the current round samples

    def accept(self, token: int) -> bool:
        """Adds a sampled token, and returns whether the span's next row is to be sampled too.

        That row was computed after a draft token, so it counts only if this token equals the
        draft's.
        """
        if token == NO_TOKEN:
            self.error = no_token_error()
            return False
        sequence, cursor = self.state.sequence, self.state.cursor
        self.tokens.append(token)
        self.row += 1
        self.position += 1
        stops = token in self.job.stop_ids
        if cursor and not stops:
            cursor.advance(token)
        if stops or (cursor and cursor.complete):
            self.finish = "stop"
        elif self.position + 1 >= sequence.limit:
            self.finish = "length"
        if self.finish or not sequence.draft or (cursor and cursor.is_slow):
            return False
        return tuple(self.tokens) == sequence.draft[: len(self.tokens)]


class Round(NamedTuple):
    """A round of sampling that has been launched, and may still be running."""

    spans: list[SpanProgress]
    tokens: Tensor  # on the device
    host_tokens: Tensor  # This is valid only once `done` has happened.
    done: "torch.cuda.Event | None"


class Sampler:
    """Samples in rounds, each with one wait for the device. Only a draft needs more than one."""

    def __init__(self, vocabulary: int, processors: abc.Sequence[LogitsProcessor]) -> None:
        self._vocabulary = vocabulary
        self._processors = processors

    def launch(self, pending: list[SpanProgress], logits: Tensor) -> Round:
        """Begins a round on the step's logits [rows, vocabulary], which it edits."""
        if logits.shape[1] > self._vocabulary:
            logits[:, self._vocabulary :] = -torch.inf  # ids that no text stands for
        samplings, rows, positions, scored = [], list[int](), [], []
        for each in pending:
            job, state = each.job, each.state
            has_edits = state.penalties or state.cursor or job.branches or self._processors
            if has_edits or state.sequence.draft:
                each.rows_in_round = self._edit_next_rows(each, logits)
            if each.logprobs is not None and each.rows_in_round:
                scored.append((each, len(rows)))
            for ahead in range(each.rows_in_round):
                samplings.append(job.sampling)
                rows.append(each.row + ahead)
                positions.append(each.position + ahead)
        picked = sample_tokens(_select_rows(logits, rows), samplings, positions)
        for each, first in scored:
            each.scores.append(_scores(each, logits, picked[first : first + each.rows_in_round]))
        on_host = picked.to("cpu", non_blocking=True)
        done = None if logits.is_cpu else torch.cuda.current_stream(logits.device).record_event()
        return Round(pending, picked, on_host, done)

    def read(self, round_: Round) -> list[SpanProgress]:
        """Waits for a round and accepts its tokens. Returns the spans that have rows to go."""
        if round_.done:
            round_.done.synchronize()
        tokens, first, unfinished = round_.host_tokens.tolist(), 0, []
        for each in round_.spans:
            own = tokens[first : (first := first + each.rows_in_round)]
            if own and all(map(each.accept, own)):
                unfinished.append(each)
        return unfinished

    def _edit_next_rows(self, progress: SpanProgress, logits: Tensor) -> int:
        """Edits the logits of the span's rows for this round, and returns how many rows that is.

        A row after a draft token normally waits for the round after that token is accepted. But on
        a GPU a round costs more than a wasted row, so all the rows go at once if their edits depend
        only on the tokens.
        """
        draft = progress.state.sequence.draft
        at_once = not (logits.is_cpu or progress.state.cursor or self._processors)
        count = progress.span.logits if at_once else 1
        for ahead in range(count):
            before = draft[: len(progress.tokens) + ahead]
            if error := self._edit_row(progress, logits[progress.row + ahead], before):
                progress.error = error
                return 0
        return count

    def _edit_row(
        self, progress: SpanProgress, row: Tensor, drafted: abc.Sequence[int]
    ) -> RequestError | None:
        """Applies penalties, processors and the grammar's mask to one row of logits, in place."""
        job, cursor = progress.job, progress.state.cursor
        if job.branches and progress.logprobs is not None:
            # Beam search adds up log-probabilities, so those are edited in place of the logits.
            row[: self._vocabulary] = progress.logprobs[0, : self._vocabulary]
        tokens = progress.state.sequence.tokens
        if penalties := progress.state.penalties:
            penalties.apply(row, tokens, drafted)
        try:
            for processor in self._processors:
                if (edited := processor((*tokens, *drafted), row)) is not None:
                    row.copy_(edited)
            if cursor:
                row.masked_fill_(on_device_of(row, cursor.forbidden(len(row))), -torch.inf)
        except RequestError as error:
            return error.copy()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            log.exception("a logits processor failed")
            return RequestError("internal", f"a logits processor failed: {error!r}")
        return None


def _scores(progress: SpanProgress, logits: Tensor, picked: Tensor) -> Scores:
    """Returns the scores of the tokens that a round has picked for a span."""
    job = progress.job
    if job.branches:
        return Scores(logits[progress.row][None], picked[:1], job.branches)
    assert progress.logprobs is not None
    own = progress.logprobs[len(progress.tokens) :][: len(picked)]
    return Scores(own, picked, job.logprobs or 0)


def _select_rows(logits: Tensor, rows: list[int]) -> Tensor:
    """Selects rows of the logits, without a copy if they are adjacent, as they mostly are."""
    if not rows:
        return logits[:0]
    if rows[-1] - rows[0] == len(rows) - 1:
        return logits[rows[0] : rows[-1] + 1]
    return logits[on_device_of(logits, rows)]


def no_token_error() -> RequestError:
    cause = "the logits hold a NaN (try --torch-dtype bf16), or every token is ruled out"
    return RequestError("internal", f"no token can be chosen: {cause}")
