"""A back end for any model that can supply logits: schedule, run, sample, record."""

import logging
import pkgutil
from collections.abc import Sequence as Many
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from llmbus.backends.common.constraints import Cursor, Grammar
from llmbus.backends.common.runner import Runner
from llmbus.backends.common.sampling import LogitsProcessor, penalise, pick, score
from llmbus.engine.batch import Span
from llmbus.engine.drafts import Drafter
from llmbus.engine.jobs import Job, Output, TokenScore
from llmbus.engine.scheduler import Budget, Scheduler, Sequence
from llmbus.protocol import RequestError, StartupError
from llmbus.settings import Settings

log = logging.getLogger(__name__)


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
        self._sequences: dict[Job, Sequence] = {}
        self._cursors: dict[Job, Cursor] = {}
        self._cached: dict[Job, int] = {}

    def add(self, job: Job) -> None:
        table = self.scheduler.table
        tokens = len(job.prompt) + len(job.generated) + job.max_new_tokens
        if table.pages_for(tokens - 1) > table.capacity:
            raise RequestError("context_overflow", f"{tokens} tokens do not fit --cache-memory")
        if (highest := max(job.prompt)) >= self._vocabulary:
            raise RequestError("bad_request", f"the model lacks its tokenizer's token {highest}")
        try:
            self.runner.admit(job)
        except StartupError as error:
            raise RequestError("unsupported", str(error)) from None
        sequence = self._sequences[job] = self.scheduler.add(job)
        if isinstance(job.constraint, Grammar):
            self._cursors[job] = job.constraint.follow(job.generated, job.stop_ids)
        elif not self._looks_back(job) and job.score_from is None:
            sequence.drafter = Drafter()

    def abort(self, job: Job) -> None:
        self.scheduler.remove(self._forget(job))

    @torch.inference_mode()
    def step(self) -> list[Output]:
        batch = self.scheduler.schedule()
        result = self.runner.forward(batch)
        spans, logits = batch.spans, result.logits
        jobs = {span: self.scheduler.sequences[span.sequence].job for span in spans}
        for span, job in jobs.items():
            self._cached.setdefault(
                job, min(result.cached.get(span.sequence, span.start), len(job.prompt))
            )
        rows = dict(zip(spans, logits.split([span.logits for span in spans]), strict=True))
        raw = {
            span: rows[span].log_softmax(1) for span in spans if _needs_logprobs(span, jobs[span])
        }
        logits[:, self._vocabulary :] = -torch.inf  # ids that no text stands for
        errors = {span: self._edit(span, rows[span], raw) for span in spans if span.logits}
        picks = iter(
            pick(
                logits,
                [jobs[span].sampling for span in spans for _ in range(span.logits)],
                [end for span in spans for end in range(span.end - span.logits, span.end)],
            )
        )

        outputs = []
        for span in spans:
            job, picked = jobs[span], [next(picks) for _ in range(span.logits)]
            if not picked:
                self.scheduler.record(span, [])
                continue
            if error := errors[span] or _check(picked):
                output = Output(job, error=error)
            elif job.score_from is not None:
                output = self._record_scores(span, raw[span])
            else:
                output = self._record_tokens(span, picked, raw.get(span))
            if job.branches and not error:
                output = replace(output, scores=score(rows[span], output.tokens, job.branches))
            outputs.append(output)
            if output.error:
                self.abort(job)
            elif output.finish:
                self.scheduler.finish(self._forget(job))
        return outputs

    def _forget(self, job: Job) -> Sequence:
        self._cursors.pop(job, None)
        self._cached.pop(job, None)
        return self._sequences.pop(job)

    def _looks_back(self, job: Job) -> bool:
        """Whether editing a row needs every token before it, which rules out drafts."""
        sampling = job.sampling
        penalties = sampling.presence_penalty or sampling.frequency_penalty
        return bool(self._processors or penalties or sampling.repetition_penalty != 1)

    def _edit(self, span: Span, rows: Tensor, raw: dict[Span, Tensor]) -> RequestError | None:
        sequence = self.scheduler.sequences[span.sequence]
        job, tokens = sequence.job, sequence.tokens
        cursor = self._cursors.get(job)
        if job.branches:  # beams add up log-probabilities, so those are what is edited
            rows[:, : self._vocabulary] = raw[span][:, : self._vocabulary]
        if job.score_from is not None or not (
            cursor or job.sampling.logit_bias or self._looks_back(job)
        ):
            return None
        for row in rows:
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

    def _record_scores(self, span: Span, logprobs: Tensor) -> Output:
        sequence = self.scheduler.sequences[span.sequence]
        following = sequence.tokens[span.end - span.logits + 1 : span.end + 1]
        self.scheduler.record(span, [])
        return Output(
            sequence.job,
            following,
            score(logprobs, following, sequence.job.logprobs or 0),
            finish="stop" if span.end == sequence.inputs else None,
            cached_tokens=self._cached[sequence.job],
        )

    def _record_tokens(
        self, span: Span, picked: Many[int | None], logprobs: Tensor | None
    ) -> Output:
        sequence = self.scheduler.sequences[span.sequence]
        job = sequence.job
        tokens: list[int] = []
        # A row counts only if the guess that it was computed behind proved right.
        for token, guess in zip(picked, [*sequence.draft, None], strict=True):
            tokens.append(token or 0)
            if token != guess or token in job.stop_ids:
                break
        self.scheduler.record(span, tokens)

        finish: Literal["stop", "length"] | None = None
        cursor = self._cursors.get(job)
        if cursor and tokens[-1] not in job.stop_ids:
            cursor.advance(tokens[-1])
        if tokens[-1] in job.stop_ids or (cursor and cursor.complete):
            finish = "stop"
        elif len(sequence.tokens) >= sequence.limit:
            finish = "length"
        scores: Many[TokenScore] = ()
        if logprobs is not None and job.logprobs is not None:
            scores = score(logprobs[: len(tokens)], tokens, job.logprobs)
        return Output(job, tokens, scores, finish, self._cached[sequence.job])


def _needs_logprobs(span: Span, job: Job) -> bool:
    return bool(span.logits) and (
        job.logprobs is not None or job.score_from is not None or job.branches > 0
    )


def _check(picked: Many[int | None]) -> RequestError | None:
    if None not in picked:
        return None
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
