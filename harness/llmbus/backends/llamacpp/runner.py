"""Computes the scheduler's spans on llama.cpp."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmbus.backends.llamacpp.native import Context, Entry, Lora
from llmbus.backends.llamacpp.slots import Slots
from llmbus.engine.jobs import Job
from llmbus.engine.pages import PageTable
from llmbus.engine.scheduler import Span


class LlamaRunner:
    """The page table only decides what is admitted and waits for what; `Slots` knows the truth."""

    def __init__(self, context: Context, table: PageTable) -> None:
        self.table = table
        self._context = context
        self._slots = Slots(context)

    def admit(self, job: Job) -> None:
        """Its adapters were all loaded at the start."""

    def forward(self, spans: Sequence[Span]) -> Tensor:
        groups: dict[Lora | None, list[Span]] = defaultdict(list)
        for span in spans:
            adapter = span.sequence.job.adapter
            groups[adapter if isinstance(adapter, Lora) else None].append(span)
        rows: dict[Span, Tensor] = {}
        for lora, group in groups.items():
            self._context.use(lora)
            logits = torch.from_numpy(self._compute(group))
            if len(groups) == 1:
                return logits
            rows.update(zip(group, logits.split([span.logits for span in group]), strict=True))
        return torch.cat([rows[span] for span in spans])

    def _compute(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        slots, entries = {}, []
        for span in spans:
            slot, sequence = self._slots.claim(span), span.sequence
            slots[slot.number], held = slot, len(slot.tokens)
            if span.start == sequence.cached:  # its first span: report what was really there
                sequence.cached = min(held, len(sequence.job.prompt))
            first_logits = span.end - span.logits
            entries += [
                Entry(slot.number, position, token, position >= first_logits)
                for position, token in enumerate(
                    [*sequence.tokens[held : span.end], *span.draft], held
                )
            ]

        parts = []
        for start in range(0, len(entries), self._context.batch_tokens):
            batch = entries[start : start + self._context.batch_tokens]
            while (logits := self._context.decode(batch)) is None:
                if self._slots.evict(spare=slots.values()):
                    continue
                if len(spans) == 1:
                    raise RuntimeError("llama.cpp has no room for one sequence")
                # The table counts equal pages once, even those that were computed twice.
                return np.concatenate([self._compute([span]) for span in spans])
            parts.append(logits)
            for entry in batch:
                slots[entry.sequence].tokens.append(entry.token)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
