"""The model runner that computes the scheduler's spans on llama.cpp."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmbus.backends.llamacpp.bindings import BatchRow, Context, GgufLora
from llmbus.backends.llamacpp.slots import Slots
from llmbus.engine.jobs import Job
from llmbus.engine.step_batch import CacheSpec, Span, StepBatch
from llmbus.execution.runner import StepResult


class LlamaRunner:
    """Runs steps on llama.cpp, which manages its own KV cache.

    The scheduler's pages only decide which sequences are admitted, and which wait for another's
    prefill. `Slots` tracks what is really cached, and whatever is missing is computed again.
    """

    def __init__(self, context: Context, cache: CacheSpec) -> None:
        self.cache = cache
        self._context = context
        self._slots = Slots(context)

    def admit(self, job: Job) -> None:
        """Does nothing, since all the adapters were loaded at start-up."""

    def release(self, sequence: int) -> None:
        self._slots.release(sequence)

    def forward(self, batch: StepBatch) -> StepResult:
        groups: dict[GgufLora | None, list[Span]] = defaultdict(list)
        for span in batch.spans:
            groups[span.adapter if isinstance(span.adapter, GgufLora) else None].append(span)
        rows: dict[Span, Tensor] = {}
        cached: dict[int, int] = {}
        for lora, group in groups.items():
            self._context.set_lora(lora)
            logits = torch.from_numpy(self._compute(group, cached))
            if len(groups) == 1:
                return StepResult(logits, cached)
            rows.update(zip(group, logits.split([span.logits for span in group]), strict=True))
        return StepResult(torch.cat([rows[span] for span in batch.spans]), cached)

    def _compute(self, spans: Sequence[Span], cached: dict[int, int]) -> NDArray[np.float32]:
        """Returns the logits of spans of one adapter, and notes their prefix hits in `cached`."""
        slots, entries = {}, []
        for span in spans:
            slot = self._slots.claim(span)
            slots[slot.number], held = slot, len(slot.tokens)
            cached.setdefault(span.sequence, held)
            first_logits = span.end - span.logits
            entries += [
                BatchRow(slot.number, position, token, position >= first_logits)
                for position, token in enumerate(span.tokens_from(held), held)
            ]

        parts = []
        for start in range(0, len(entries), self._context.batch_tokens):
            batch = entries[start : start + self._context.batch_tokens]
            while (logits := self._context.decode(batch)) is None:
                if self._slots.evict(spare=slots.values()):
                    continue
                if len(spans) == 1:
                    raise RuntimeError("llama.cpp has no room for one sequence")
                # The page table counts equal pages once, though llama.cpp may hold them twice. So
                # spans that it admitted together may have to run one at a time.
                return np.concatenate([self._compute([span], cached) for span in spans])
            parts.append(logits)
            for entry in batch:
                slots[entry.sequence].tokens.append(entry.token)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
