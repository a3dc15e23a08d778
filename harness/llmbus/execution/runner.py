"""The interface of a model runner, which the step loop drives. A back end implements it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from llmbus.engine.jobs import Job
from llmbus.engine.mtp_pacing import MtpCost
from llmbus.engine.step_batch import UNREAD, CacheSpec, Span, StepBatch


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


class MtpDrafter(Protocol):
    """Drafts tokens with a model's multi-token prediction (MTP) layer."""

    cost: MtpCost

    def draft(self, spans: Sequence[Span]) -> Mapping[Span, Sequence[int]]:
        """Returns the draft of each span, which has one known token and then UNDRAFTED ones."""


class UnreadTokens(NamedTuple):
    """The tokens that the step before is sampling on the device."""

    tokens: Tensor
    places: Mapping[int, int]  # the index of each sequence's token

    def fill_in(self, ids: list[int], spans: Sequence[Span]) -> Tensor | list[int]:
        """Takes the tokens of these spans, and replaces each UNREAD without waiting for it."""
        places = [self.places[span.sequence] for span in spans if span.tokens[-1] == UNREAD]
        if not places:
            return ids
        rows = [row for row, token in enumerate(ids) if token == UNREAD]
        numbers = torch.tensor(ids + rows + places).to(self.tokens.device, non_blocking=True)
        filled, rows_there, places_there = numbers.split([len(ids), len(rows), len(rows)])
        # A row that got no token fails its job later, but must be a valid id until then.
        sampled = self.tokens[places_there].clamp(min=0)
        return torch.index_copy(filled, 0, rows_there, sampled)


@runtime_checkable
class AheadRunner(Protocol):
    """A runner that can launch a step before the tokens of the last one are on the host."""

    def forward_ahead(self, batch: StepBatch, unread: UnreadTokens) -> StepResult: ...
