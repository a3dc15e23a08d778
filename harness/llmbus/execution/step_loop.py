"""The step loop for generation: schedule, run the forward pass, sample, and record.

The native, transformers and llama.cpp back ends all use it, each with its own `Runner`.
"""

import logging
import math
import pkgutil
from collections import abc
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait

import torch

from llmbus.engine.jobs import Job, Output
from llmbus.engine.scheduler import Scheduler, StepBudget
from llmbus.engine.step_batch import StepBatch
from llmbus.execution.image_encoder import ImageEncoder
from llmbus.execution.runner import Runner
from llmbus.execution.sampler import JobState, Sampler, SpanProgress, no_token_error
from llmbus.execution.sampling import LogitsProcessor, Scores, on_device_of
from llmbus.host_resources import is_out_of_memory
from llmbus.protocol import LoadError, RequestError
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.002  # the longest that a new job waits while all others await grammar masks
_TOWERS_SHARE = 0.5  # of a step's time, on top of which the step may still prefill


class SteppedBackend:
    """A `Backend` made of the scheduler, a model runner and the sampler, like vLLM's EngineCore."""

    def __init__(
        self,
        runner: Runner,
        budget: StepBudget,
        vocabulary: int,
        processors: abc.Sequence[LogitsProcessor] = (),
        images: ImageEncoder | None = None,
    ) -> None:
        self.scheduler = Scheduler(runner.cache, budget, runner.release)
        self.images = images
        self.runner = runner
        self._vocabulary = vocabulary
        self._sampler = Sampler(vocabulary, processors)
        self._states: dict[Job, JobState] = {}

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
            decoding = self.images.decoding if self.images else []
            wait([*masks.values(), *decoding], _IDLE_SECONDS, FIRST_COMPLETED)
            return []
        try:
            progress = self._compute(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return self._back_off(batch)
        for span in batch.spans:
            if not span.logits:
                self.scheduler.record(span, [])
        outputs = [self._record(each) for each in progress]
        for output in outputs:
            if output.error:
                self.abort(output.job)
            elif output.finish:
                self.scheduler.finish(self._states.pop(output.job).sequence)
        return outputs

    def _compute(self, batch: StepBatch) -> list[SpanProgress]:
        """Runs the forward pass and samples, which is all the work that needs the device.

        It leaves the scheduler untouched, so it may run out of memory at any point.
        """
        result = self.runner.forward(batch)
        logits = result.logits
        with_logits, row = [], 0
        for span in batch.spans:
            job = self.scheduler.sequences[span.sequence].job
            state = self._states[job]
            if state.cached is None:
                state.cached = min(result.cached.get(span.sequence, span.start), len(job.prompt))
            if span.logits:
                wanted = job.logprobs is not None or job.score_from is not None or job.branches
                logprobs = logits[row : row + span.logits].log_softmax(1) if wanted else None
                with_logits.append(each := SpanProgress(state, span, row, logprobs))
                row += span.logits
                if job.score_from is not None and logprobs is not None:
                    each.tokens = state.sequence.tokens[each.position + 1 : span.end + 1]
                    following = on_device_of(logits, each.tokens)
                    each.scores.append(Scores(logprobs, following, job.logprobs or 0))
        self._sampler.sample([each for each in with_logits if each.job.score_from is None], logits)
        return with_logits

    def _record(self, progress: SpanProgress) -> Output:
        """Reports one span's result to the scheduler, and returns it as the job's output."""
        job, span, tokens = progress.job, progress.span, progress.tokens
        scores = [each for part in progress.scores for each in part.read()][: len(tokens)]
        if job.score_from is not None:
            progress.finish = "stop" if span.end == progress.state.sequence.input_length else None
            if any(math.isnan(each.logprob) for each in scores):  # a softmax spreads one NaN
                progress.error = no_token_error()
        if progress.error:
            return Output(job, error=progress.error)
        self.scheduler.record(span, tokens if job.score_from is None else [])
        return Output(job, tokens, scores or (), progress.finish, progress.state.cached or 0)

    def _back_off(self, batch: StepBatch) -> list[Output]:
        for span in batch.spans:
            self._states[self.scheduler.sequences[span.sequence].job].start()
        return after_out_of_memory(self.scheduler, batch, self.abort)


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
