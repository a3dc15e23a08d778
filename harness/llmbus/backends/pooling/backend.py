"""A back end that answers with vectors: schedule, run, pool."""

from collections.abc import Sequence as Many
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from llmbus.backends.common.resources import is_out_of_memory
from llmbus.backends.common.stepping import after_out_of_memory
from llmbus.backends.pooling.heads import Head, normalised
from llmbus.engine.batch import CacheSpec, Span, StepBatch
from llmbus.engine.jobs import Job, Output, Pooling
from llmbus.engine.scheduler import Budget, Scheduler
from llmbus.engine.sequences import Sequence
from llmbus.protocol import RequestError


class Reader(Protocol):
    """What a model must offer to be pooled."""

    cache: CacheSpec

    def read(self, batch: StepBatch, poolings: Many[Pooling]) -> Many[Tensor]:
        """The rows of each text that ends in this step, in fp32 on the CPU. A pooling a span."""


@dataclass(frozen=True)
class Loaded:
    reader: Reader
    positions: int  # the most tokens that it can read, or 0 if nothing says
    vocabulary: int
    facts: dict[str, Any]
    head: Head | None = None  # a classifier's own


def whole_texts(max_batch: int) -> CacheSpec:
    """For a reader that keeps nothing: a job is one page, however long it is."""
    return CacheSpec(2 * max_batch, page_tokens=1 << 30, takes_chunks=False)


class PoolingBackend:
    def __init__(self, reader: Reader, head: Head, budget: Budget, vocabulary: int) -> None:
        self.scheduler = Scheduler(reader.cache, budget, release=lambda _: None)
        self._reader = reader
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
        for span in batch.spans:
            self.scheduler.record(span, [])
        for output in outputs:
            self.abort(output.job)
        return outputs

    def _compute(self, batch: StepBatch) -> list[Output]:
        texts = iter(self._reader.read(batch, [self._pooling(span) for span in batch.spans]))
        outputs = []
        for span in (span for span in batch.spans if span.logits):
            job, pooling = self.scheduler.sequences[span.sequence].job, self._pooling(span)
            vectors = torch.stack([self._vector(next(texts), pooling) for _ in pooling.lengths])
            if vectors.isfinite().all():
                found = [vector.tobytes() for vector in vectors.numpy()]
                outputs.append(Output(job, finish="stop", vectors=found))
            else:
                problem = "the model's result is not a number; try --torch-dtype fp32"
                outputs.append(Output(job, error=RequestError("internal", problem)))
        return outputs

    def _pooling(self, span: Span) -> Pooling:
        pooling = self.scheduler.sequences[span.sequence].job.pooling
        assert pooling is not None
        return pooling

    def _vector(self, rows: Tensor, pooling: Pooling) -> Tensor:
        vector = self._head(rows, pooling.skipped)[: pooling.dimensions]
        return normalised(vector) if pooling.normalize else vector
