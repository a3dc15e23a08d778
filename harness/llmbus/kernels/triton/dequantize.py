"""Reads a tile of weights from the quantized panels that `c/formats.h` draws.

Offsets within a panel are counted in lines. A line has one element for each of its 32 columns.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmbus.kernels import bit_planes
from llmbus.kernels.formats import GROUP, Codes, Matrix, QuantizedFormat, Scales

_GRID = tl.constexpr(Codes.GRID.value)
_HALVES, _BYTES, _NIBBLES, _EXPONENTS, _WORDS = (tl.constexpr(each.value) for each in Scales)


class _Layout(NamedTuple):
    """A matrix's format and sizes, as the constants that a kernel is compiled for."""

    bits: int
    codes: int
    scales: int
    nest: int
    offset: int
    halved: int
    centre: int
    groups: int
    # These are the sizes of all headers, of one group, and of its codes, in lines of bytes.
    header_lines: int
    group_lines: int
    code_lines: int


def format_arguments(weight: Tensor | Matrix) -> dict[str, Any]:
    """Returns the arguments `table` and `LAYOUT` for `dequantize`. Floats have neither."""
    if isinstance(weight, Tensor):
        return {"table": None, "LAYOUT": None}
    return _arguments(weight.format, weight.inputs, weight.panels.device)


@cache
def _arguments(format: QuantizedFormat, inputs: int, device: torch.device) -> dict[str, Any]:
    groups, header = -(-inputs // GROUP), format.header_bytes(inputs)
    group = (format.panel_bytes(inputs) - header) // groups
    kind = format.bits, format.codes, format.scales, format.nest, format.offset, format.halved
    sizes = groups, header // GROUP, group // GROUP, format.code_bytes
    table = format.levels
    if format.codes == Codes.GRID:
        table = table[bit_planes.grid().view(torch.uint8).int()]
    return {
        "table": None if format.codes == Codes.PLAIN else table.to(device),
        "LAYOUT": _Layout(*map(int, (*kind, format.centre, *sizes))),
    }


@triton.jit
def dequantize(
    panels: tl.tensor,
    columns: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    table: tl.tensor | None,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns the weights of `columns` for the inputs from `depth` on, as fp32 [DEPTH, columns]."""
    quads = depth // 4 + tl.arange(0, DEPTH // 4)[:, None]
    group, quad, lane = quads // 8, quads % 8, columns[None, :] % 32
    inside = (group < LAYOUT.groups) & (columns[None, :] < outputs)
    lines = LAYOUT.header_lines + LAYOUT.groups * LAYOUT.group_lines
    panel = panels + (columns[None, :] // 32).to(tl.int64) * lines * 32
    start = panel + (LAYOUT.header_lines + group * LAYOUT.group_lines) * 32

    if LAYOUT.codes == _GRID:
        levels = _on_the_grid(start, quad, lane, inside, table)
    else:
        codes = _codes(start, quad, lane, inside, LAYOUT.bits)
        if table is None:  # noqa: SIM108, since Triton would compile both sides
            levels = (codes - LAYOUT.centre).to(tl.float32)
        else:
            levels = tl.load(table + codes)
    factors = start + LAYOUT.code_lines * 32
    scale, offset = _scale_and_offset(panel, factors, group, quad, lane, inside, LAYOUT)
    values = levels * scale[:, None, :]
    if LAYOUT.offset:
        values += offset[:, None, :]
    return tl.reshape(values, (DEPTH, columns.shape[0]))


@triton.jit
def _codes(
    start: tl.tensor, quad: tl.tensor, lane: tl.tensor, inside: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Returns the codes of the quads of the groups at `start`, as [quads, 4, columns]."""
    planes = start.to(tl.pointer_type(tl.int32)) + lane
    if BITS == 8:
        words = tl.load(planes + quad * 32, inside, 0)
    else:
        LOW: tl.constexpr = 2 + 2 * (BITS >= 4)
        words = tl.load(planes + quad % LOW * 32, inside, 0) >> (quad // LOW * LOW)
        words &= 0x01010101 * ((1 << LOW) - 1)
        if BITS > LOW:
            bit = quad * (BITS - LOW)
            high = tl.load(planes + (LOW + bit // 8) * 32, inside, 0) >> (bit % 8)
            words |= (high & 0x01010101 * ((1 << (BITS - LOW)) - 1)) << LOW
    return words[:, None, :] >> (8 * tl.arange(0, 4)[None, :, None]) & 255


@triton.jit
def _on_the_grid(
    start: tl.tensor, quad: tl.tensor, lane: tl.tensor, inside: tl.tensor, patterns: tl.tensor
) -> tl.tensor:
    """Returns what IQ3_S's codes stand for, as [quads, 4, columns]. `patterns` is [512, 4]."""
    planes = start.to(tl.pointer_type(tl.int32)) + lane
    low = tl.load(planes + quad // 2 % 2 * 32, inside, 0) >> (quad % 2 * 8 + quad // 4 * 16) & 255
    ninth_bit = tl.load(start + 3 * 128 + lane, inside, 0).to(tl.int32) >> quad & 1
    deep = tl.arange(0, 4)[None, :, None]
    sizes = tl.load(patterns + 4 * (low | ninth_bit << 8)[:, None, :] + deep)
    signs = (tl.load(planes + 2 * 32, inside, 0) >> quad)[:, None, :] >> (8 * deep) & 1
    return tl.where(signs == 1, -sizes, sizes)


@triton.jit
def _scale_and_offset(
    panel: tl.tensor,
    factors: tl.tensor,
    group: tl.tensor,
    quad: tl.tensor,
    lane: tl.tensor,
    inside: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns both as fp32 [quads, columns]. The offset means nothing in a format without one."""
    own = lane + LAYOUT.halved * (quad // 4) * 32
    if LAYOUT.scales == _WORDS:
        header = panel.to(tl.pointer_type(tl.int32)) + group // LAYOUT.nest * 32
        words = tl.load(header + lane, inside, 0)
        zero = words & 255 * LAYOUT.offset
        scale = (words - zero).to(tl.float32, bitcast=True)
        offset = scale * (LAYOUT.centre - zero)
    elif LAYOUT.scales == _EXPONENTS:
        exponent = tl.load(factors + own, inside, 0).to(tl.int32)
        scale = (exponent << 23).to(tl.float32, bitcast=True) * 0.5
        offset = scale
    elif LAYOUT.scales == _NIBBLES:
        both = tl.load(factors + own, inside, 0)
        scale, offset = (both & 15).to(tl.float32), (both >> 4).to(tl.float32)
    else:
        typed = factors.to(tl.pointer_type(tl.float16 if LAYOUT.scales == _HALVES else tl.int8))
        scale = tl.load(typed + own, inside, 0).to(tl.float32)
        offset = tl.load(typed + own + LAYOUT.offset * 32, inside, 0).to(tl.float32)
    if LAYOUT.scales == _BYTES or LAYOUT.scales == _NIBBLES:
        halves = panel.to(tl.pointer_type(tl.float16)) + lane
        halves += group // LAYOUT.nest * (1 + LAYOUT.offset) * 32
        scale *= tl.load(halves, inside, 0).to(tl.float32)
        offset *= tl.load(halves + LAYOUT.offset * 32, inside, 0).to(tl.float32)
    return scale, offset
