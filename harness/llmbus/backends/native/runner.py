"""Computes a step on the fused decoder, over paged keys and values."""

from itertools import groupby
from typing import Any

import torch

from llmbus.backends.common.runner import StepResult
from llmbus.backends.native.decoder import FusedDecoder, PreparedLora
from llmbus.engine.batch import CacheSpec, Span, StepBatch
from llmbus.engine.jobs import Job
from llmbus.kernels.interface import PAGE_TOKENS, Batch, Layer, Piece, Update


class FusedRunner:
    def __init__(self, decoder: FusedDecoder, pages: int) -> None:
        self.cache = CacheSpec(pages, PAGE_TOKENS, shares_prefix=True, rolls_back=True, forks=True)
        self._decoder = decoder
        caches = (decoder.kernels.prepare_attention(each, pages) for each in decoder.attentions)
        self._layers: list[Layer[Any, Any]] = [
            (qkv, attention, out, gate_up, down)
            for attention, (qkv, out, gate_up, down) in zip(caches, decoder.linears, strict=True)
        ]

    def admit(self, job: Job) -> None:
        """Its adapter is ready as it is."""

    def release(self, sequence: int) -> None:
        """All of its state is in pages."""

    def forward(self, batch: StepBatch) -> StepResult:
        decoder, kernels = self._decoder, self._decoder.kernels
        for source, target in batch.copies:
            for _, attention, *_ in self._layers:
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
                updates += [(*place, *rows, *pair) for place, pair in adapter.updates.items()]

        pieces = Batch([Piece(span.start, span.end, span.pages) for span in ordered])
        rotation = decoder.rotation(torch.from_numpy(pieces.positions))
        hidden = kernels.weight_rows(decoder.embedding, tokens)
        hidden = kernels.decode(self._layers, updates, pieces, rotation, hidden)

        wanted = [row for s in batch.spans for row in range(ends[s] - s.logits, ends[s])]
        if not wanted:
            return StepResult(torch.empty(0, 0))
        if wanted != list(range(len(tokens))):
            hidden = hidden[torch.tensor(wanted).to(decoder.device, non_blocking=True)]
        return StepResult(kernels.linear(decoder.head, hidden))
