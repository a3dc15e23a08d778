"""Drafts tokens with the MTP layer, for the step loop."""

from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from llmbus.backends.native.decoder import FusedDecoder
from llmbus.backends.native.mrope import mrope_positions
from llmbus.backends.native.mtp.context import MtpContext
from llmbus.backends.native.mtp.head import ShortlistHead, WholeHead
from llmbus.backends.native.mtp.layer import MtpLayer
from llmbus.engine.mtp_pacing import MtpCost
from llmbus.engine.step_batch import CacheSpec, Span
from llmbus.kernels.interface import PAGE_TOKENS, ForwardBatch, SequenceChunk


class FusedMtpDrafter:
    """An `MtpDrafter` for the fused decoder. It can draft once `allocate` has been called."""

    def __init__(
        self,
        decoder: FusedDecoder,
        layer: MtpLayer,
        head: WholeHead | ShortlistHead,
        cost: MtpCost,
        size: int,
    ) -> None:
        self._decoder, self._layer, self._head = decoder, layer, head
        self.cost = cost
        self.size = size  # the bytes of its own weights

    def allocate(self, cache: CacheSpec) -> MtpContext:
        """Returns the layer's cache, which the runner must tell of every step."""
        self._layer.allocate(cache.pages)
        final_norm = self._decoder.final_norm.to(self._decoder.device)
        self._context = MtpContext(self._layer, final_norm, cache.states)
        if self._decoder.kernels.name == "triton" and cache.pages > 1:
            self._compile()
        return self._context

    def draft(self, spans: Sequence[Span]) -> dict[Span, list[int]]:
        """Drafts a token for all the spans in each pass, and waits for a GPU only at the end."""
        # With the longest first, the spans that still draft are always the first few.
        spans = sorted(spans, key=lambda span: -len(span.tokens))
        pick = self._head.for_texts([span.history for span in spans])
        hidden = self._context.hidden_before(spans)
        tokens: Tensor | list[int] = [span.tokens[0] for span in spans]
        rows_by_pass = [
            [_row(span, ahead) for span in spans if ahead < len(span.tokens) - 1]
            for ahead in range(len(spans[0].tokens) - 1)
        ]
        passes: list[Tensor] = []
        for rows, rotations in zip(rows_by_pass, self._rotations(rows_by_pass), strict=True):
            embeddings = self._decoder.embeddings(tokens[: len(rows)])
            hidden = self._layer.forward(_batch(rows), [embeddings, rotations], hidden[: len(rows)])
            passes.append(tokens := pick(hidden))
        drafted = iter(torch.cat(passes).tolist())
        drafts: dict[Span, list[int]] = {span: [] for span in spans}
        for each in passes:
            for span in spans[: len(each)]:
                drafts[span].append(next(drafted))
        return drafts

    @torch.inference_mode()
    def _compile(self) -> None:
        """Runs each kind of pass on the unused cache, so that no request waits for the compiler."""
        prompt = Span(-1, 0, (0,) * (PAGE_TOKENS + 1), 0, (0, 1), [0], 0, saves=((1, 0),))
        stream = replace(prompt, start=prompt.end, tokens=(0, 0), saves=((prompt.end + 1, 0),))
        for span in prompt, stream:
            embeddings, rotations = self._decoder.inputs(span.tokens, _batch([span]), [False])
            self._context.follow([span], embeddings, rotations, embeddings)
        self.draft([stream])

    def _rotations(self, rows_by_pass: list[list[Span]]) -> Sequence[Tensor]:
        """Computes those of all the passes at once, since that takes as long as those of one."""
        decoder, rows = self._decoder, [row for each in rows_by_pass for row in each]
        has_axes = decoder.has_mrope and any(row.images for row in rows)
        mrope = mrope_positions(rows) if has_axes else None
        [rotations] = decoder.rotations(_batch(rows), [row.long for row in rows], mrope)
        return rotations.split_with_sizes([len(each) for each in rows_by_pass])


def _row(span: Span, ahead: int) -> Span:
    return replace(span, start=span.start + ahead, tokens=span.tokens[:1])


def _batch(spans: Sequence[Span]) -> ForwardBatch:
    return ForwardBatch([SequenceChunk(span.start, span.end, span.pages) for span in spans])
