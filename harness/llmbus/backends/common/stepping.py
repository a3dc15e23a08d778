"""A back end for any model that can supply logits: schedule, run, sample, record."""

import logging
import pkgutil
from collections.abc import Sequence as Many
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from llmbus.backends.common.constraints import Cursor, Grammar
from llmbus.backends.common.runner import Runner
from llmbus.backends.common.sampling import LogitsProcessor, penalise, pick, score
from llmbus.engine.batch import Span
from llmbus.engine.drafts import Drafter
from llmbus.engine.jobs import Job, Output, TokenScore
from llmbus.engine.scheduler import Budget, Scheduler
from llmbus.engine.sequences import Sequence
from llmbus.protocol import RequestError, StartupError
from llmbus.settings import Settings

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.002  # that a new job may wait, while all others wait for their masks


@dataclass
class _Task:
    """A job that has not ended."""

    sequence: Sequence
    cursor: Cursor | None
    cached: int | None = None  # tokens of the prompt that were never computed, once it has begun


@dataclass
class _Progress:
    """What one span's rows of logits have yielded so far."""

    task: _Task
    span: Span
    first_row: int
    logprobs: Tensor | None  # the model's own, of those rows
    tokens: list[int] = field(default_factory=list)
    finish: Literal["stop", "length"] | None = None
    error: RequestError | None = None

    @property
    def job(self) -> Job:
        return self.task.sequence.job

    @property
    def row(self) -> int:
        """The one that yields the next token."""
        return self.first_row + len(self.tokens)

    @property
    def position(self) -> int:
        """Of that row."""
        return self.span.end - self.span.logits + len(self.tokens)

    def accept(self, token: int) -> bool:
        """Whether the next row counts too, since the guess that it was computed behind is right."""
        sequence, cursor = self.task.sequence, self.task.cursor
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


class SteppedBackend:
    def __init__(
        self,
        runner: Runner,
        budget: Budget,
        vocabulary: int,
        processors: Many[LogitsProcessor] = (),
    ) -> None:
        self.scheduler = Scheduler(runner.cache, budget, runner.release)
        self.runner = runner
        self._vocabulary = vocabulary
        self._processors = processors
        self._tasks: dict[Job, _Task] = {}

    def add(self, job: Job) -> None:
        tokens = len(job.prompt) + len(job.generated) + job.max_new_tokens
        if tokens - 1 > self.runner.cache.tokens:
            raise RequestError("context_overflow", f"{tokens} tokens do not fit --cache-memory")
        if (highest := max([*job.prompt, *job.generated])) >= self._vocabulary:
            raise RequestError("bad_request", f"the model lacks its tokenizer's token {highest}")
        try:
            self.runner.admit(job)
        except StartupError as error:
            raise RequestError("unsupported", str(error)) from None
        sequence, cursor = self.scheduler.add(job), None
        if isinstance(job.constraint, Grammar):
            cursor = job.constraint.follow(job.generated, job.stop_ids)
        if job.score_from is None:
            sequence.drafter = Drafter(cursor.forced) if cursor else Drafter()
        self._tasks[job] = _Task(sequence, cursor)

    def abort(self, job: Job) -> None:
        task = self._tasks.pop(job)
        self.scheduler.remove(task.sequence)
        if task.cursor:
            task.cursor.close()

    @torch.inference_mode()
    def step(self) -> list[Output]:
        masks = {
            task.sequence.id: mask
            for task in self._tasks.values()
            if task.cursor and (mask := task.cursor.look_ahead())
        }
        batch = self.scheduler.schedule(resting=masks)
        if not batch.spans:
            wait(masks.values(), _IDLE_SECONDS, FIRST_COMPLETED)
            return []
        result = self.runner.forward(batch)
        logits = result.logits
        yielding, row = [], 0
        for span in batch.spans:
            job = self.scheduler.sequences[span.sequence].job
            task = self._tasks[job]
            if task.cached is None:
                task.cached = min(result.cached.get(span.sequence, span.start), len(job.prompt))
            if span.logits:
                wanted = job.logprobs is not None or job.score_from is not None or job.branches
                logprobs = logits[row : row + span.logits].log_softmax(1) if wanted else None
                yielding.append(_Progress(task, span, row, logprobs))
                row += span.logits
            else:
                self.scheduler.record(span, [])
        if logits.shape[1] > self._vocabulary:
            logits[:, self._vocabulary :] = -torch.inf  # ids that no text stands for

        self._sample([each for each in yielding if each.job.score_from is None], logits)
        outputs = [self._record(each, logits) for each in yielding]
        for output in outputs:
            if output.error:
                self.abort(output.job)
            elif output.finish:
                self.scheduler.finish(self._tasks.pop(output.job).sequence)
        return outputs

    def _sample(self, going: list[_Progress], logits: Tensor) -> None:
        """A token a sequence in each round, so a row behind a draft is treated as any other is."""
        while going:
            for each in going:
                each.error = self._edit(each, logits[each.row])
            going = [each for each in going if not each.error]
            if not going:
                return
            picked = pick(
                _rows(logits, [each.row for each in going]),
                [each.job.sampling for each in going],
                [each.position for each in going],
            )
            further = []
            for each, token in zip(going, picked, strict=True):
                if token is None:
                    each.error = _no_token()
                elif each.accept(token):
                    further.append(each)
            going = further

    def _edit(self, progress: _Progress, row: Tensor) -> RequestError | None:
        job, cursor = progress.job, progress.task.cursor
        if job.branches and progress.logprobs is not None:
            # Beams add up log-probabilities, so those are what is edited.
            row[: self._vocabulary] = progress.logprobs[0, : self._vocabulary]
        tokens = progress.task.sequence.tokens
        if progress.tokens:
            tokens = tokens + progress.tokens
        penalise(row, job.sampling, tokens, len(job.prompt))
        try:
            for processor in self._processors:
                if (edited := processor(tuple(tokens), row)) is not None:
                    row.copy_(edited)
            if cursor:
                forbidden = torch.from_numpy(cursor.forbidden(len(row)))
                row.masked_fill_(forbidden.to(row.device, non_blocking=True), -torch.inf)
        except RequestError as error:
            return error
        except Exception as error:
            log.exception("a logits processor failed")
            return RequestError("internal", f"a logits processor failed: {error!r}")
        return None

    def _record(self, progress: _Progress, logits: Tensor) -> Output:
        job, tokens, logprobs = progress.job, progress.tokens, progress.logprobs
        if progress.error:
            return Output(job, error=progress.error)
        if job.score_from is not None and logprobs is not None:
            return self._record_scores(progress, logprobs)
        self.scheduler.record(progress.span, tokens)
        scores: Many[TokenScore] = ()
        if job.branches:
            scores = score(logits[progress.first_row : progress.row], tokens, job.branches)
        elif logprobs is not None:
            scores = score(logprobs[: len(tokens)], tokens, job.logprobs or 0)
        return Output(job, tokens, scores, progress.finish, progress.task.cached or 0)

    def _record_scores(self, progress: _Progress, logprobs: Tensor) -> Output:
        span, sequence = progress.span, progress.task.sequence
        if logprobs[:, 0].isnan().any():  # a softmax spreads one NaN over its whole row
            return Output(sequence.job, error=_no_token())
        following = sequence.tokens[progress.position + 1 : span.end + 1]
        self.scheduler.record(span, [])
        return Output(
            sequence.job,
            following,
            score(logprobs, following, sequence.job.logprobs or 0),
            finish="stop" if span.end == sequence.inputs else None,
            cached_tokens=progress.task.cached or 0,
        )


def _rows(logits: Tensor, rows: list[int]) -> Tensor:
    """A view where the rows are adjacent, as they mostly are."""
    if rows[-1] - rows[0] == len(rows) - 1:
        return logits[rows[0] : rows[-1] + 1]
    return logits[torch.tensor(rows).to(logits.device, non_blocking=True)]


def _no_token() -> RequestError:
    cause = "the logits hold a NaN (try --torch-dtype bf16), or every token is ruled out"
    return RequestError("internal", f"no token can be chosen: {cause}")


def import_processors(settings: Settings) -> list[LogitsProcessor]:
    processors = []
    for name in settings.logits_processors:
        try:
            processors.append(pkgutil.resolve_name(name))
        except (ImportError, AttributeError, ValueError) as error:
            cure = "give module:function, with the module on PYTHONPATH"
            raise StartupError(f"--logits-processors {name}: {error}; {cure}") from None
    return processors
