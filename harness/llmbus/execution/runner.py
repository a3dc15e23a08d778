"""The interface of a model runner, which the step loop drives. A back end implements it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from llmbus.engine.jobs import Job
from llmbus.engine.step_batch import CacheSpec, StepBatch


@dataclass(frozen=True)
class StepResult:
    logits: Tensor  # [rows, vocabulary] in fp32: the rows that the spans ask for, in their order
    # A runner with a prefix cache of its own reports here how many tokens it had of each sequence.
    cached: Mapping[int, int] = field(default_factory=dict)


class Runner(Protocol):
    """Runs a model's forward pass on the scheduler's batches, like vLLM's model runner."""

    cache: CacheSpec

    def admit(self, job: Job) -> None:
        """Prepares for a job, or raises LoadError if the job's adapter cannot be loaded."""

    def forward(self, batch: StepBatch) -> StepResult: ...

    def release(self, sequence: int) -> None:
        """Drops any state that it keeps for a sequence. A preempted sequence comes back later."""
