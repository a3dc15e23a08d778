"""Quantizes float weights for `--bits`, with a search for the scales that lose least.

A span is the weights that share a scale: a group of 32, or half of one.
"""

import torch
from torch import Tensor
from torch.nn import functional

from llmbus.kernels.formats import GROUP, Quantized, QuantizedFormat

_TINY = 1e-20


def quantize(
    weight: Tensor, format: QuantizedFormat, importance: Tensor | None = None
) -> Quantized:
    """Quantizes `weight`, of the shape [outputs, inputs], to one of the formats Q4_0 to Q8_0.

    `importance`, [inputs], is how much an error counts at each input: the input's expected square.
    """
    rows, inputs = weight.shape
    spans = -1, format.span
    values = functional.pad(weight.float(), (0, -inputs % GROUP)).unflatten(1, spans)
    importance = torch.ones(inputs) if importance is None else importance.clamp(min=_TINY)
    weights = functional.pad(importance, (0, -inputs % GROUP), value=_TINY).unflatten(0, spans)

    search = _search_with_offset if format.offset else _search_centred
    factors = search(values, weights, format).view(rows, -1, format.factor_count)
    stored, multipliers, factors = _nest(factors, format) if format.nest else _to_fp16(factors)

    # The codes are chosen last, for the factors as they are stored.
    if format.offset:
        codes = _nearest(values - factors[..., 1:], factors[..., :1], format)
    else:
        codes = _nearest(values, factors.view(rows, -1, 1), format) + format.centre
    return Quantized(format, codes.to(torch.uint8).view(rows, -1, GROUP), stored, multipliers)


def _nearest(values: Tensor, scales: Tensor, format: QuantizedFormat) -> Tensor:
    """Returns the nearest code for each value, less the format's centre."""
    inverse = torch.where(scales.abs() > _TINY, 1 / scales, 0)
    return (
        (values * inverse).round_().clamp_(-format.centre, (1 << format.bits) - 1 - format.centre)
    )


def _total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def _search_centred(values: Tensor, weights: Tensor, format: QuantizedFormat) -> Tensor:
    """Returns the best scale for each span, for a format without offsets.

    Each try puts the span's largest weight near the lowest code, which lies furthest from the
    centre.
    """
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    peak, weighted = torch.where(high > -low, high, low), values * weights
    best, most = torch.zeros_like(peak), torch.zeros_like(peak)
    for slack in (-0.4, 0.0, 0.4, 0.8, 1.3, 2.0, 2.7, 3.4):
        codes = _nearest(values, peak / (slack - format.centre), format)
        overlap = _total(weighted * codes)
        scale = overlap / _total(codes.square_().mul_(weights)).clamp_(min=_TINY)  # least squares
        explained = scale * overlap
        best, most = torch.where(explained > most, scale, best), torch.maximum(explained, most)
    return best


def _search_with_offset(values: Tensor, weights: Tensor, format: QuantizedFormat) -> Tensor:
    """Returns the best scale and offset for each span, as [rows, spans, 2].

    It tries grids that reach a little short of or past each end, and fits a line to each.
    """
    mass = _total(weights)
    mean = _total(values * weights) / mass
    values = values - mean
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    weighted, intervals = values * weights, (1 << format.bits) - 1
    scale, offset, most = (torch.zeros_like(low) for _ in range(3))

    def attempt(spacing: Tensor, start: Tensor) -> None:
        nonlocal scale, offset, most
        codes = _nearest(values - start, spacing, format)
        overlap, heavy = _total(weighted * codes), codes * weights
        middle = _total(heavy) / mass
        spread = _total(heavy.mul_(codes)) - middle.square() * mass
        slope = torch.where(spread > _TINY, overlap / spread, 0)
        better = slope * overlap > most
        scale = torch.where(better, slope, scale)
        offset = torch.where(better, -slope * middle, offset)
        most = torch.maximum(slope * overlap, most)

    for below in (-0.25, 0.1, 0.45):
        for above in (-0.25, 0.1, 0.45):
            spacing = (high - low) / (intervals + below + above)
            attempt(spacing, low + below * spacing)
    attempt(scale, offset)
    return torch.cat([scale, offset + mean], dim=-1)


def _to_fp16(factors: Tensor) -> tuple[Tensor, None, Tensor]:
    """Returns what `_nest` does, for a format whose factors are plain fp16."""
    # This rounds away from zero where fp16 is coarse, or the largest weights would be out of reach.
    stored = (factors + 2**-25 * factors.sign()).half()
    return stored, None, stored.float()


def _nest(factors: Tensor, format: QuantizedFormat) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the factors as int8, their fp16 multipliers, and the products of the two."""
    groups = factors.shape[1]
    nests = functional.pad(factors, (0, 0, 0, -groups % format.nest)).unflatten(
        1, (-1, format.nest)
    )
    peaks = nests.abs().amax((2, 3) if format.halved else 2, keepdim=True)
    # They are a little too large, so that rounding to fp16 never leaves a factor out of reach.
    multipliers = (peaks / 126.9 + 2**-24).half()
    stored = (nests / multipliers).round().clamp(-127, 127)
    products = (stored * multipliers).flatten(1, 2)[:, :groups].contiguous()
    return stored.flatten(1, 2)[:, :groups].to(torch.int8), multipliers[:, :, 0], products
