"""Keeps what the MTP layer knows of each text in step with the decoder's KV cache.

The layer's keys and values lie in pages with the numbers of the decoder's. The last hidden state
lies in a slot with the number of the recurrent state's. So the prefix cache, forks, preemption and
rejected drafts all work for the layer, and the scheduler need not know of it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llmbus.backends.native.mtp.layer import MtpLayer
from llmbus.engine.step_batch import Copy, Span
from llmbus.execution.sampling import on_device_of
from llmbus.kernels.interface import ForwardBatch, SequenceChunk

# Steps of plain decoding wait until there are this many, and then share one pass over the weights.
_MOST_WAITING = 32


class _Step(NamedTuple):
    spans: Sequence[Span]
    rows: tuple[Tensor, ...]  # the decoder's embeddings, rotations and results


class MtpContext:
    def __init__(self, layer: MtpLayer, final_norm: Tensor, slots: int) -> None:
        self._layer, self._final_norm = layer, final_norm
        # The extra slot stays zero, and stands for the hidden state before a text begins.
        self._hidden = final_norm.new_zeros(slots + 1, len(final_norm))
        self._no_slot = slots
        self._waiting: list[_Step] = []

    def follow(
        self, spans: Sequence[Span], embeddings: Tensor, rotations: Tensor, hidden: Tensor
    ) -> None:
        """Takes note of a forward pass of the decoder. Each tensor has the spans' rows in order."""
        is_plain = len(hidden) == len(spans)
        if not (is_plain and self._continues(spans)):
            self._catch_up()
        if is_plain and not hidden.is_cpu:
            hidden = hidden.clone()  # A CUDA graph overwrites its result in the next step.
        self._waiting.append(_Step(spans, (embeddings, rotations, hidden)))
        if not is_plain or len(self._waiting) == _MOST_WAITING:
            self._catch_up()

    def copy_pages(self, copies: Sequence[Copy]) -> None:
        self._catch_up()
        for source, target in copies:
            self._layer.copy_page(source, target)

    def hidden_before(self, spans: Sequence[Span]) -> Tensor:
        """Returns the hidden state before each span, [spans, hidden], as the layer takes it.

        The layer's KV cache is then complete up to each span's start.
        """
        self._catch_up()
        return self._read(spans)

    def _continues(self, spans: Sequence[Span]) -> bool:
        """Returns whether these are the next rows of just the streams whose steps are waiting."""
        last = self._waiting[-1].spans if self._waiting else spans
        return [(s.sequence, s.start) for s in spans] == [(s.sequence, s.end) for s in last]

    def _catch_up(self) -> None:
        """Computes the waiting steps as one, in which each stream's rows are adjacent."""
        steps, self._waiting = self._waiting, []
        if not steps:
            return
        firsts, lasts = steps[0].spans, steps[-1].spans
        *given, hidden = steps[0].rows
        if len(steps) > 1:
            parts = zip(*(step.rows for step in steps), strict=True)
            *given, hidden = (torch.stack(each, 1).flatten(0, 1) for each in parts)
        chunks = [
            SequenceChunk(first.start, last.end, last.pages, last.pages)
            for first, last in zip(firsts, lasts, strict=True)
        ]
        batch = ForwardBatch(chunks)
        starts = batch.starts[:-1].tolist()
        saved = {  # A slot may have been written several times, and then the last counts.
            slot: start + position - 1 - chunk.start
            for step in steps
            for span, chunk, start in zip(step.spans, chunks, starts, strict=True)
            for position, slot in span.saves
        }
        # Each row takes the one above it, except that a chunk's first takes that of its slot.
        above = list(range(-1, len(hidden) - 1))
        for number, start in enumerate(starts):
            above[start] = len(hidden) + number
        indexes = on_device_of(hidden, [*above, *saved.values(), *saved])
        sources, slots = indexes.split([len(above) + len(saved), len(saved)])
        rows = torch.cat([hidden * self._final_norm, self._read(firsts)]).index_select(0, sources)
        self._hidden.index_copy_(0, slots, rows[len(above) :])
        self._layer.fill_cache(batch, given, rows[: len(above)])

    def _read(self, spans: Sequence[Span]) -> Tensor:
        slots = [self._no_slot if span.state is None else span.state for span in spans]
        return self._hidden.index_select(0, on_device_of(self._hidden, slots))
