"""The step loop for generation: schedule, run the forward pass, sample, and record.

The native, transformers and llama.cpp back ends all use it, each with its own `Runner`.

A GPU must not wait for Python. So there, a step's tokens stay unread until the next forward pass
has been launched, which takes them straight from the device:

    schedule n+1 -> launch its forward pass -> read the tokens of n -> launch the sampling of n+1

A job that ends at step n has a row too many in step n+1, whose result is dropped.
"""

import logging
import math
import pkgutil
from collections import abc
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from typing import NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from llmbus.engine.jobs import Job, Output, TokenScore
from llmbus.engine.scheduler import Scheduler
from llmbus.engine.step_batch import UNDRAFTED, UNREAD, StepBatch
from llmbus.engine.step_budget import StepBudget
from llmbus.execution.image_encoder import ImageEncoder
from llmbus.execution.runner import AheadRunner, MtpDrafter, Runner, StepResult, UnreadTokens
from llmbus.execution.sampler import JobState, Round, Sampler, SpanProgress, no_token_error
from llmbus.execution.sampling import LogitsProcessor, Scores, on_device_of
from llmbus.host_resources import is_out_of_memory
from llmbus.protocol import LoadError, RequestError
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.002  # the longest that a new job waits while all others await grammar masks
_TOWERS_SHARE = 0.5  # of a step's time, on top of which the step may still prefill


class _Step(NamedTuple):
    """A step whose work has all been launched."""

    batch: StepBatch
    progress: list[SpanProgress]  # of the spans that have logits
    unread: Round | None


class SteppedBackend:
    """A `Backend` made of the scheduler, a model runner and the sampler, like vLLM's EngineCore."""

    def __init__(
        self,
        runner: Runner,
        budget: StepBudget,
        vocabulary: int,
        processors: abc.Sequence[LogitsProcessor] = (),
        images: ImageEncoder | None = None,
        mtp: MtpDrafter | None = None,
    ) -> None:
        cost = mtp.cost if mtp else None
        self.scheduler = Scheduler(runner.cache, budget, runner.release, mtp=cost)
        self.stats = self.scheduler.stats
        self.mtp = mtp
        self.images = images
        self.runner = runner
        self._vocabulary = vocabulary
        self._sampler = Sampler(vocabulary, processors)
        self._states: dict[Job, JobState] = {}
        self._ahead = runner if isinstance(runner, AheadRunner) else None
        self._in_flight: _Step | None = None

    def add(self, job: Job) -> None:
        tokens = len(job.prompt) + len(job.generated) + job.max_new_tokens
        if tokens - 1 > self.runner.cache.tokens:
            raise RequestError("context_overflow", f"{tokens} tokens do not fit --cache-memory")
        if (highest := max([*job.prompt, *job.generated])) >= self._vocabulary:
            raise RequestError("bad_request", f"the model lacks its tokenizer's token {highest}")
        try:
            self.runner.admit(job)
        except LoadError as error:
            raise RequestError("unsupported", str(error)) from None
        if self.images:
            self.images.admit(job)
        state = self._states[job] = JobState(self.scheduler.add(job))
        state.start()

    def abort(self, job: Job) -> None:
        state = self._states.pop(job)
        self.scheduler.remove(state.sequence)
        if state.cursor:
            state.cursor.close()
        if not self._states:  # No step would follow, so the unread one would keep its logits.
            self._in_flight = None

    @torch.inference_mode()
    def step(self) -> list[Output]:
        return [*self._encode_images(self.images), *self._step()] if self.images else self._step()

    def _encode_images(self, images: ImageEncoder) -> list[Output]:
        """Gives the tower its share of the step, and fails the jobs whose pictures are at fault."""
        seconds = _TOWERS_SHARE * self.scheduler.budget.step_seconds
        failed = images.advance(self.scheduler.running, seconds)
        for sequence, _ in failed:
            self.abort(sequence.job)
        return [Output(sequence.job, error=error) for sequence, error in failed]

    def _step(self) -> list[Output]:
        masks = {
            state.sequence.id: mask
            for state in self._states.values()
            if state.cursor and (mask := state.cursor.look_ahead())
        }
        batch = self.scheduler.schedule(masks, self.images.ready_until if self.images else None)
        if not batch.spans:
            if not self._in_flight:
                decoding = self.images.decoding if self.images else []
                wait([*masks.values(), *decoding], _IDLE_SECONDS, FIRST_COMPLETED)
            return self._read_in_flight()
        earlier: list[Output] = []
        try:
            if self.mtp:
                batch = self._with_mtp_drafts(batch, self.mtp)
            result = self._forward(batch)
            earlier = self._read_in_flight()
            step = self._sample(batch, result)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return [*earlier, *self._read_in_flight(), *self._back_off(batch)]
        return earlier + self._record(step)

    def _with_mtp_drafts(self, batch: StepBatch, mtp: MtpDrafter) -> StepBatch:
        """Fills the rows that the scheduler has reserved for drafts from the MTP layer."""
        if not (wanted := [span for span in batch.spans if span.tokens[-1] == UNDRAFTED]):
            return batch
        filled = {}
        for span, draft in mtp.draft(wanted).items():
            self.scheduler.sequences[span.sequence].draft = tuple(draft)
            filled[span] = structs.replace(span, tokens=(span.tokens[0], *draft))
        return replace(batch, spans=tuple(filled.get(span, span) for span in batch.spans))

    def _forward(self, batch: StepBatch) -> StepResult:
        if not (self._ahead and (step := self._in_flight) and step.unread):
            return self.runner.forward(batch)
        places = {each.span.sequence: place for place, each in enumerate(step.progress)}
        return self._ahead.forward_ahead(batch, UnreadTokens(step.unread.tokens, places))

    def _sample(self, batch: StepBatch, result: StepResult) -> _Step:
        """Samples, and waits for the tokens unless the next step can be scheduled without them.

        It leaves the scheduler untouched, so it may run out of memory at any point.
        """
        progress, logits = self._progress_of(batch, result), result.logits
        generating = [each for each in progress if each.job.score_from is None]
        round_ = self._sampler.launch(generating, logits)
        if self._ahead and _is_asynchronous(logits) and self._can_run_ahead(progress):
            return _Step(batch, progress, round_)
        while pending := self._sampler.read(round_):
            round_ = self._sampler.launch(pending, logits)
        return _Step(batch, progress, None)

    def _progress_of(self, batch: StepBatch, result: StepResult) -> list[SpanProgress]:
        """Gives each span its rows of the logits, and scores those of a given text."""
        logits, sequences = result.logits, self.scheduler.sequences
        progress, end = [], 0
        for span in batch.spans:
            row, end = end, end + span.logits
            if not (sequence := sequences.get(span.sequence)):  # It has ended in the step before.
                continue
            state = self._states[job := sequence.job]
            if state.cached is None:
                state.cached = min(result.cached.get(span.sequence, span.start), len(job.prompt))
            if span.logits:
                wanted = job.logprobs is not None or job.score_from is not None or job.branches
                logprobs = logits[row:end].log_softmax(1) if wanted else None
                each = SpanProgress(job, state, span, row, span.end - span.logits, logprobs)
                progress.append(each)
                if job.score_from is not None and logprobs is not None:
                    each.tokens = sequence.tokens[each.position + 1 : span.end + 1]
                    following = on_device_of(logits, each.tokens)
                    each.scores.append(Scores(logprobs, following, job.logprobs or 0))
        return progress

    def _can_run_ahead(self, progress: list[SpanProgress]) -> bool:
        """Returns whether each span yields just one token, on which no scheduling depends."""
        for each in progress:
            job, state = each.job, each.state
            is_plain = not (state.cursor or state.sequence.draft or job.branches or each.error)
            if not is_plain or job.score_from is not None:
                return False
        return not self.scheduler.expects_drafts([each.state.sequence for each in progress])

    def _record(self, step: _Step) -> list[Output]:
        """Reports a step to the scheduler, and returns its outputs unless they are unread."""
        scheduler = self.scheduler
        for span in step.batch.spans:
            if not span.logits and span.sequence in scheduler.sequences:
                scheduler.record(span, [])
        for each in step.progress:
            each.logprobs = None  # This frees the device's memory for the next step.
            if each.job.score_from is not None:
                each.finish = "stop" if each.span.end == each.state.sequence.input_length else None
                scheduler.record(each.span, [])
            elif not each.error:
                scheduler.record(each.span, [UNREAD] if step.unread else each.tokens)
        if step.unread:
            self._in_flight = step if self._states else None
            return []
        return self._outputs(step.batch, step.progress)

    def _read_in_flight(self) -> list[Output]:
        """Waits for the step that was left unread, if there is one, and returns its outputs."""
        step, self._in_flight = self._in_flight, None
        if not (step and step.unread):
            return []
        self._sampler.read(step.unread)
        running = [each for each in step.progress if self._states.get(each.job) is each.state]
        for each in running:
            if each.tokens:
                each.state.sequence.fill_in(each.tokens[0])
        return self._outputs(step.batch, running)

    def _outputs(self, batch: StepBatch, progress: list[SpanProgress]) -> list[Output]:
        """Returns the outputs of a step that has ended, and removes the jobs that it ended."""
        self.scheduler.pacer.measure(batch.spans, batch.began)
        outputs = list(map(_output, progress))
        for output in outputs:
            if output.error:
                self.abort(output.job)
            elif output.finish:
                self.scheduler.finish(self._states.pop(output.job).sequence)
        return outputs

    def _back_off(self, batch: StepBatch) -> list[Output]:
        for span in batch.spans:
            if sequence := self.scheduler.sequences.get(span.sequence):
                self._states[sequence.job].start()
        return after_out_of_memory(self.scheduler, batch, self.abort)


def _is_asynchronous(logits: Tensor) -> bool:
    return not logits.is_cpu


def _output(progress: SpanProgress) -> Output:
    job, tokens, error = progress.job, progress.tokens, progress.error
    scores: abc.Sequence[TokenScore] = ()
    if progress.scores:
        scores = [each for part in progress.scores for each in part.read()][: len(tokens)]
        if job.score_from is not None and any(math.isnan(each.logprob) for each in scores):
            error = no_token_error()  # A softmax spreads one NaN over the row.
    if error:
        return Output(job, error=error)
    return Output(job, tokens, scores, progress.finish, progress.state.cached or 0)


def after_out_of_memory(
    scheduler: Scheduler, batch: StepBatch, abort: Callable[[Job], None]
) -> list[Output]:
    """Makes the next steps smaller, or fails the job if it ran out of memory on its own."""
    if failed := scheduler.back_off(batch):
        abort(failed.job)
        cure = "shorten it, or give the worker more room with a lower --cache-memory"
        error = RequestError("internal", f"memory ran out with this request alone; {cure}")
        return [Output(failed.job, error=error)]
    smaller = f"at most {scheduler.budget.sequences} requests and {scheduler.budget.tokens} tokens"
    log.warning("a step ran out of memory, so the next take %s; lower --cache-memory", smaller)
    return []


def import_processors(settings: ModelSettings) -> list[LogitsProcessor]:
    """Imports the functions that --logits-processors names."""
    processors = []
    for name in settings.logits_processors:
        try:
            processors.append(pkgutil.resolve_name(name))
        except (ImportError, AttributeError, ValueError) as error:
            cure = "give module:function, with the module on PYTHONPATH"
            raise LoadError(f"--logits-processors {name}: {error}; {cure}") from None
    return processors
