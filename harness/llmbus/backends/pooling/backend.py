"""The step loop for pooling models: it schedules texts, runs the encoder, and pools its output."""

from collections import abc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from llmbus.backends.pooling.heads import Head, normalised
from llmbus.engine.jobs import Job, Output, Pooling
from llmbus.engine.scheduler import Scheduler
from llmbus.engine.sequences import Sequence
from llmbus.engine.step_batch import CacheSpec, StepBatch
from llmbus.engine.step_budget import StepBudget
from llmbus.execution.step_loop import after_out_of_memory
from llmbus.host_resources import is_out_of_memory
from llmbus.protocol import RequestError

HiddenStates = Tensor | RequestError  # one text's [tokens, hidden], or why it failed


class Encoder(Protocol):
    """Computes the hidden states to pool. The native and transformers back ends each have one."""

    cache: CacheSpec

    def read(self, batch: StepBatch, poolings: abc.Sequence[Pooling]) -> abc.Sequence[HiddenStates]:
        """Returns the hidden states of each text that ends in this step, in fp32 on the CPU.

        `poolings` has one entry for each span of the batch.
        """


@dataclass(frozen=True)
class LoadedEncoder:
    """An encoder with the facts about it that the loader of a pooling model needs."""

    encoder: Encoder
    positions: int  # the most tokens that it can read, or 0 if nothing says
    vocabulary: int
    facts: dict[str, Any]
    head: Head | None = None  # a classifier's head, in place of the recipe's


def no_kv_cache(max_batch: int) -> CacheSpec:
    """Describes an encoder that has no KV cache, so that a job of any length takes one page."""
    return CacheSpec(2 * max_batch, page_tokens=1 << 30, chunked_prefill=False)


class PoolingBackend:
    def __init__(self, encoder: Encoder, head: Head, budget: StepBudget, vocabulary: int) -> None:
        self.scheduler = Scheduler(encoder.cache, budget, release=lambda _: None)
        self.stats = self.scheduler.stats
        self._encoder = encoder
        self._head = head
        self._vocabulary = vocabulary
        self._sequences: dict[Job, Sequence] = {}

    def add(self, job: Job) -> None:
        if (highest := max(job.prompt)) >= self._vocabulary:
            raise RequestError("bad_request", f"the model lacks its tokenizer's token {highest}")
        self._sequences[job] = self.scheduler.add(job)

    def abort(self, job: Job) -> None:
        self.scheduler.remove(self._sequences.pop(job))

    @torch.inference_mode()
    def step(self) -> list[Output]:
        batch = self.scheduler.schedule()
        try:
            outputs = self._compute(batch) if batch.spans else []
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return after_out_of_memory(self.scheduler, batch, self.abort)
        self.scheduler.pacer.measure(batch.spans, batch.began)
        for span in batch.spans:
            self.scheduler.record(span, [])
            if not span.logits:  # a long text takes turns with the others
                self.scheduler.move_to_back(self.scheduler.sequences[span.sequence])
        for output in outputs:
            self.abort(output.job)
        return outputs

    def _compute(self, batch: StepBatch) -> list[Output]:
        jobs = [self.scheduler.sequences[span.sequence].job for span in batch.spans]
        texts = iter(self._encoder.read(batch, list(map(_pooling, jobs))))
        ended = (job for job, span in zip(jobs, batch.spans, strict=True) if span.logits)
        return [self._output(job, texts) for job in ended]

    def _output(self, job: Job, texts: Iterator[HiddenStates]) -> Output:
        pooling, vectors = _pooling(job), []
        for rows in [next(texts) for _ in pooling.lengths]:
            if isinstance(rows, RequestError):
                return Output(job, error=rows)
            vector = self._head(rows, pooling.skipped)[: pooling.dimensions]
            vectors.append((normalised(vector) if pooling.normalize else vector).numpy())
        if not np.isfinite(vectors).all():
            problem = "the model's result is not a number; try --torch-dtype fp32"
            return Output(job, error=RequestError("internal", problem))
        return Output(job, finish="stop", vectors=[vector.tobytes() for vector in vectors])


def _pooling(job: Job) -> Pooling:
    assert job.pooling is not None
    return job.pooling
