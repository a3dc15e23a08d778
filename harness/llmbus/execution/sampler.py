"""Turns a step's logits into each job's next tokens, for the step loop.

It applies penalties, logits processors and grammar masks, samples with `sampling.py`, and verifies
drafts. A draft token is accepted if it equals the token that was sampled, so speculation never
changes the output.
"""

import logging
from collections import abc
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from llmbus.engine.drafts import Drafter
from llmbus.engine.jobs import Job
from llmbus.engine.sequences import Sequence
from llmbus.engine.step_batch import Span
from llmbus.execution.gpu_sampling import NO_TOKEN
from llmbus.execution.sampling import (
    LogitsProcessor,
    Scores,
    apply_penalties,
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
    cached: int | None = None  # prompt tokens that the prefix cache supplied; None until it runs

    def start(self) -> None:
        """Builds the cursor and the drafter from the sequence's tokens, as after a failed step."""
        sequence, job = self.sequence, self.sequence.job
        if isinstance(job.constraint, Grammar):
            self.cursor = job.constraint.follow(sequence.tokens[len(job.prompt) :], job.stop_ids)
        if job.score_from is None:
            sequence.drafter = Drafter(self.cursor.forced) if self.cursor else Drafter()


@dataclass
class SpanProgress:
    """The tokens and scores that one span's rows of logits have yielded so far in this step."""

    state: JobState
    span: Span
    first_row: int  # in the step's logits
    logprobs: Tensor | None  # [span.logits, vocabulary], before any penalty or mask
    tokens: list[int] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)  # of `tokens`, and perhaps of later rows
    finish: Literal["stop", "length"] | None = None
    error: RequestError | None = None

    @property
    def job(self) -> Job:
        return self.state.sequence.job

    @property
    def row(self) -> int:
        """The row of the step's logits that yields the next token."""
        return self.first_row + len(self.tokens)

    @property
    def position(self) -> int:
        """The position in the sequence whose logits yield the next token."""
        return self.span.end - self.span.logits + len(self.tokens)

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
        stops = token in self.job.stop_ids
        if cursor and not stops:
            cursor.advance(token)
        if stops or (cursor and cursor.complete):
            self.finish = "stop"
        elif len(sequence.tokens) + len(self.tokens) >= sequence.limit:
            self.finish = "length"
        if self.finish or (cursor and cursor.is_slow):
            return False
        return tuple(self.tokens) == sequence.draft[: len(self.tokens)]


class Sampler:
    def __init__(self, vocabulary: int, processors: abc.Sequence[LogitsProcessor]) -> None:
        self._vocabulary = vocabulary
        self._processors = processors

    def sample(self, pending: list[SpanProgress], logits: Tensor) -> None:
        """Fills in each of `pending` from the step's logits [rows, vocabulary], which it edits.

        It returns only once the device has finished all its work, even if `pending` is empty.
        """
        if logits.shape[1] > self._vocabulary:
            logits[:, self._vocabulary :] = -torch.inf  # ids that no text stands for
        while pending := self._sample_round(pending, logits):
            pass

    def _sample_round(self, pending: list[SpanProgress], logits: Tensor) -> list[SpanProgress]:
        """Samples with one wait for the device, and returns the spans that have rows to go."""
        counts = [(each, self._edit_next_rows(each, logits)) for each in pending]
        rows = [(each, ahead) for each, count in counts for ahead in range(count)]
        picked = sample_tokens(
            _select_rows(logits, [each.row + ahead for each, ahead in rows]),
            [each.job.sampling for each, _ in rows],
            [each.position + ahead for each, ahead in rows],
        )
        first = 0
        for each, count in counts:
            if count and (job := each.job).branches:
                each.scores.append(
                    Scores(logits[each.row][None], picked[first][None], job.branches)
                )
            elif count and each.logprobs is not None:
                own = each.logprobs[len(each.tokens) :][:count]
                each.scores.append(Scores(own, picked[first : first + count], job.logprobs or 0))
            first += count
        picked = picked.to("cpu", non_blocking=True)
        if not logits.is_cpu:
            torch.cuda.current_stream(logits.device).synchronize()

        tokens, unfinished = iter(picked.tolist()), []
        for each, count in counts:
            if count and all(map(each.accept, [next(tokens) for _ in range(count)])):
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
        if drafted:
            tokens = [*tokens, *drafted]
        apply_penalties(row, job.sampling, tokens, len(job.prompt))
        try:
            for processor in self._processors:
                if (edited := processor(tuple(tokens), row)) is not None:
                    row.copy_(edited)
            if cursor:
                row.masked_fill_(on_device_of(row, cursor.forbidden(len(row))), -torch.inf)
        except RequestError as error:
            return error
        except Exception as error:
            if is_out_of_memory(error):
                raise
            log.exception("a logits processor failed")
            return RequestError("internal", f"a logits processor failed: {error!r}")
        return None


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
