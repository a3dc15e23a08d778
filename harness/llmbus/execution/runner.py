"""What a model must offer to be driven by our scheduler and sampler."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from llmbus.engine.jobs import Job
from llmbus.engine.step_batch import CacheSpec, StepBatch


@dataclass(frozen=True)
class StepResult:
    logits: Tensor  # in fp32, those that the spans ask for, span after span: [rows, vocabulary]
    # From a runner that finds prefixes by itself: how many tokens of each sequence it had.
    cached: Mapping[int, int] = field(default_factory=dict)


class Runner(Protocol):
    cache: CacheSpec

    def admit(self, job: Job) -> None:
        """Gets ready for a job; raises LoadError if its adapter cannot be loaded."""

    def forward(self, batch: StepBatch) -> StepResult: ...

    def release(self, sequence: int) -> None:
        """Drops what it keeps for a sequence, if anything. One that was suspended comes back."""
