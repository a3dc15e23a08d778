"""Computes a step on the fused decoder, over pages of keys and values and slots of state."""

from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from llmbus.backends.common.runner import StepResult
from llmbus.backends.native.decoder import FusedDecoder, PreparedLora
from llmbus.backends.native.program import Cached
from llmbus.engine.batch import CacheSpec, Span, StepBatch
from llmbus.engine.jobs import Job
from llmbus.kernels.interface import Batch, Piece, Update
from llmbus.kernels.operations import Attention


class FusedRunner:
    def __init__(self, decoder: FusedDecoder, cache: CacheSpec) -> None:
        self.cache = cache
        self._decoder = decoder
        self._paged: dict[int, Any] = {}  # by layer, the attentions that write to pages
        self._windowed: dict[int, Any] = {}  # and those that write to window pages
        steps = [
            replace(step, op=self._with_cache(step.op)) if isinstance(step.op, Cached) else step
            for step in decoder.steps
        ]
        self._program = decoder.kernels.link(steps, decoder.widths)

    def admit(self, job: Job) -> None:
        """Its adapter is ready as it is."""

    def release(self, sequence: int) -> None:
        """All of its state is in pages and slots."""

    def forward(self, batch: StepBatch) -> StepResult:
        decoder, kernels = self._decoder, self._decoder.kernels
        for copies, attentions in (
            (batch.copies, self._paged),
            (batch.window_copies, self._windowed),
        ):
            for source, target in copies:
                for attention in attentions.values():
                    kernels.copy_page(attention, source, target)

        ordered = sorted(batch.spans, key=lambda span: span.cache_key or "")
        tokens: list[int] = []
        ends: dict[Span, int] = {}
        updates: list[Update[Any]] = []
        for adapter, group in groupby(ordered, key=lambda span: span.adapter):
            first = len(tokens)
            for span in group:
                tokens += span.tokens
                ends[span] = len(tokens)
            if isinstance(adapter, PreparedLora):
                rows = first, len(tokens) - first
                updates += [Update(step, *rows, *pair) for step, pair in adapter.updates.items()]

        pieces = Batch(
            [Piece(s.start, s.end, s.pages, s.window_pages, s.state, s.saves) for s in ordered]
        )
        given = decoder.inputs(tokens, pieces, [span.long for span in ordered])
        hidden = kernels.run(self._program, pieces, given, updates)
        wanted = [row for s in batch.spans for row in range(ends[s] - s.logits, ends[s])]
        return StepResult(decoder.logits(hidden, wanted) if wanted else torch.empty(0, 0))

    def _with_cache(self, cached: Cached) -> Any:
        op, kernels = cached.op, self._decoder.kernels
        if not isinstance(op, Attention):
            return kernels.prepare(op, self.cache.states)
        writers = self._windowed if op.window else self._paged
        pages = self.cache.window_pages if op.window else self.cache.pages
        prepared = kernels.prepare(op, pages, shared=writers.get(cached.layer))
        writers.setdefault(cached.layer, prepared)
        return prepared
