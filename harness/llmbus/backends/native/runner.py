"""Runs the engine's steps on the fused decoder. The step loop in `execution/` calls it."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from llmbus.backends.native.decoder import FusedDecoder, PreparedLora
from llmbus.backends.native.deepstack import Deepstack
from llmbus.backends.native.mrope import mrope_positions
from llmbus.backends.native.mtp.context import MtpContext
from llmbus.engine.jobs import Job
from llmbus.engine.step_batch import CacheSpec, Span, StepBatch
from llmbus.execution.image_encoder import ImageEncoder
from llmbus.execution.runner import StepResult, UnreadTokens
from llmbus.kernels.interface import ForwardBatch, LoraUpdate, SequenceChunk
from llmbus.kernels.operations import Attention

_NO_ROWS = torch.empty(0, dtype=torch.long)


class FusedRunner:
    """Owns the KV cache and the linked program, and turns a `StepBatch` into a forward pass."""

    def __init__(
        self, decoder: FusedDecoder, cache: CacheSpec, images: ImageEncoder | None = None
    ) -> None:
        self.cache = cache
        self._decoder = decoder
        self._images = images
        instructions = decoder.with_caches(cache)
        writers = [
            i.op for i in instructions if isinstance(i.op.op, Attention) and i.op.op.kv_inputs
        ]
        self._paged = [each for each in writers if not each.op.window]
        self._windowed = [each for each in writers if each.op.window]
        self._program = decoder.kernels.link(instructions, decoder.widths)
        self._deepstack = Deepstack(decoder, instructions)
        self.mtp: MtpContext | None = None  # It follows every step, if the loader sets it.

    def admit(self, job: Job) -> None:
        """Does nothing, because a job's adapter was prepared when it was loaded."""

    def release(self, sequence: int) -> None:
        """Does nothing, because a sequence has only pages and slots, which the scheduler frees."""

    def forward(self, batch: StepBatch) -> StepResult:
        return StepResult(self._decoder.logits(*self._run(batch)))

    def forward_ahead(self, batch: StepBatch, unread: UnreadTokens) -> StepResult:
        return StepResult(self._decoder.logits(*self._run(batch, unread)))

    def last_hidden(self, batch: StepBatch) -> Tensor:
        """Returns normalised hidden states, [rows, hidden], in place of the batch's logits."""
        return self._decoder.normalised(*self._run(batch))

    def _run(
        self, batch: StepBatch, unread: UnreadTokens | None = None
    ) -> tuple[Tensor, list[int]]:
        """Returns the hidden states of all rows, and the indices of the rows that need logits."""
        decoder, kernels = self._decoder, self._decoder.kernels
        for copies, attentions in (
            (batch.copies, self._paged),
            (batch.window_copies, self._windowed),
        ):
            for source, target in copies:
                for attention in attentions:
                    kernels.copy_page(attention, source, target)
        if self.mtp and batch.copies:
            self.mtp.copy_pages(batch.copies)

        # The rows of each adapter must be adjacent, since an update covers one range of rows.
        ordered = sorted(batch.spans, key=lambda span: span.cache_key or "")
        tokens: list[int] = []
        ends: dict[Span, int] = {}
        updates: list[LoraUpdate[Any]] = []
        for adapter, group in groupby(ordered, key=lambda span: span.adapter):
            first = len(tokens)
            for span in group:
                tokens += span.tokens
                ends[span] = len(tokens)
            if isinstance(adapter, PreparedLora):
                rows = first, len(tokens) - first
                updates += [
                    LoraUpdate(index, *rows, *pair) for index, pair in adapter.updates.items()
                ]
        for image_rows, _ in self._image_rows(ordered, ends):
            for row in image_rows:
                tokens[row] = 0  # Gemma 4 gives an image the per-layer embedding of its padding.

        forward_batch = ForwardBatch(
            [
                SequenceChunk(
                    s.start, s.end, s.pages, s.window_pages, s.state, s.saves, s.bidirectional
                )
                for s in ordered
            ]
        )
        has_axes = decoder.has_mrope and any(span.images for span in ordered)
        mrope = mrope_positions(ordered) if has_axes else None
        ids = unread.fill_in(tokens, ordered) if unread else tokens
        given = decoder.inputs(ids, forward_batch, [span.long for span in ordered], mrope)
        rows_there, features = self._place_images(given[0], self._image_rows(ordered, ends))
        embeddings = given[0].clone() if self.mtp else given[0]  # The layers may overwrite them.
        if features:
            hidden = self._deepstack.run(forward_batch, given, updates, rows_there, features)
        else:
            hidden = kernels.run(self._program, forward_batch, given, updates)
        if self.mtp:
            self.mtp.follow(ordered, embeddings, given[1], hidden)
        wanted = [row for s in batch.spans for row in range(ends[s] - s.logits, ends[s])]
        return hidden, wanted

    def _place_images(
        self, embeddings: Tensor, image_rows: Iterable[tuple[list[int], Tensor]]
    ) -> tuple[Tensor, list[Tensor]]:
        """Puts the embeddings of images in their rows. Returns those, and any deeper features."""
        if not (found := list(image_rows)):
            return _NO_ROWS, []
        rows = torch.tensor([row for some, _ in found for row in some])
        rows = rows.to(self._decoder.device, non_blocking=True)
        values = torch.cat([each for _, each in found])
        embeddings[rows], *features = values.split(embeddings.shape[1], 1)
        return rows, features

    def _image_rows(
        self, spans: Sequence[Span], ends: Mapping[Span, int]
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yields the rows of the step that each image has, and their embeddings."""
        for span in spans if self._images else ():
            for image in span.images:
                first, last = (bisect_left(image.positions, at) for at in (span.start, span.end))
                if self._images and first < last:
                    rows = [ends[span] - span.end + at for at in image.positions[first:last]]
                    yield rows, self._images.embeddings(image)[first:last]
