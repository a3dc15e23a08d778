"""The weight formats, and the packing of matrices into them, for every set of kernels.

A matrix is stored in panels. A panel holds a few adjacent outputs (its columns) for all inputs, in
the order that a matmul reads them. `c/formats.h` draws the layouts.

The integer formats are named after the GGUF types whose values they hold exactly. They are laid out
for our kernels, and take any shape: a matrix is padded with zeros to whole panels and groups.
`c/formats.h` has the formats in the same order. CONTRIBUTING.md lists all that a new one needs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 16  # In float formats, a panel has this many columns, and a block this many inputs.
GROUP = 32  # In integer formats, a panel has this many columns, and this many inputs share a scale.
NEST = 8  # In nested formats, the scales of this many groups share a multiplier.


@dataclass(frozen=True)
class FloatFormat:
    """A format whose weights are plain floats."""

    name: str
    dtype: torch.dtype

    columns = BLOCK

    def panel_bytes(self, inputs: int) -> int:
        return BLOCK * round_up(inputs, BLOCK) * self.dtype.itemsize


@dataclass(frozen=True)
class IntegerFormat:
    """A quantized format, in which a weight is `scale * (code - centre) + offset`."""

    name: str
    bits: int
    offset: bool = False  # Each group has an offset, and the centre is 0.
    nested: bool = False  # Scales and offsets are int8, times an fp16 for each NEST groups.
    halved: bool = False  # Each half of a group has a scale of its own.
    narrow: bool = False  # Activations are rounded so that a group's sums fit in 16 bits.

    columns = GROUP

    @property
    def centre(self) -> int:
        return 0 if self.offset else 1 << (self.bits - 1)

    def header_bytes(self, inputs: int) -> int:
        """Returns the size of the fp16 multipliers at the start of a nested format's panel."""
        nests = -(-inputs // (NEST * GROUP)) if self.nested else 0
        return nests * (1 + self.offset) * GROUP * 2

    def panel_bytes(self, inputs: int) -> int:
        factors = (1 + self.halved + self.offset) * (1 if self.nested else 2)
        return self.header_bytes(inputs) + round_up(inputs, GROUP) * (4 * self.bits + factors)


Format = FloatFormat | IntegerFormat

F32 = FloatFormat("F32", torch.float32)
BF16 = FloatFormat("BF16", torch.bfloat16)
F16 = FloatFormat("F16", torch.float16)
Q8_0 = IntegerFormat("Q8_0", 8)
Q4_0 = IntegerFormat("Q4_0", 4)
Q4_1 = IntegerFormat("Q4_1", 4, offset=True)
Q5_0 = IntegerFormat("Q5_0", 5)
Q5_1 = IntegerFormat("Q5_1", 5, offset=True)
Q4_K = IntegerFormat("Q4_K", 4, offset=True, nested=True)
Q5_K = IntegerFormat("Q5_K", 5, offset=True, nested=True)
Q6_K = IntegerFormat("Q6_K", 6, nested=True, halved=True)
# Q8_N is not a GGUF type. It has the weights of Q8_0, and runs twice as fast on an x86 CPU that has
# no dot product of bytes (VNNI).
Q8_N = IntegerFormat("Q8_N", 8, narrow=True)

FLOATS = {each.dtype: each for each in (F32, BF16, F16)}
INTEGERS = Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K
FORMATS: dict[str, Format] = {each.name: each for each in (F32, BF16, F16, *INTEGERS)}


@dataclass(frozen=True)
class Quantized:
    """Rows of quantized weights that are not yet packed into panels. A row is one output."""

    format: IntegerFormat
    codes: Tensor  # uint8 [rows, groups, 32]
    # [rows, groups, 1 or 2]: the scale; then the offset, or the scale of the second half
    factors: Tensor
    # Nested formats only: fp16 [rows, nests, 1 or 2], which multiply the scales and the offsets.
    multipliers: Tensor | None = None

    def values(self) -> Tensor:
        """Returns the dequantized weights, as fp32 [rows, groups * 32]."""
        factors = self.factors.float()
        if self.multipliers is not None:
            multipliers = self.multipliers.float().repeat_interleave(NEST, dim=1)
            factors = factors * multipliers[:, : factors.shape[1]]
        codes = self.codes.float() - self.format.centre
        if self.format.offset:
            return (codes * factors[..., :1] + factors[..., 1:]).flatten(1)
        return (codes.reshape(*factors.shape, -1) * factors[..., None]).flatten(1)


@dataclass(frozen=True)
class Matrix:
    """A weight matrix of the shape [outputs, inputs], packed into panels."""

    format: Format
    outputs: int
    inputs: int
    panels: Tensor  # uint8, flat

    @classmethod
    def of(cls, weight: Tensor) -> "Matrix":
        """Packs a float tensor of the shape [outputs, inputs], and keeps its dtype."""
        outputs, inputs = weight.shape
        return cls(FLOATS[weight.dtype], outputs, inputs, pack(weight))

    def values(self, outputs: slice = slice(None)) -> Tensor:
        """Unpacks a range of outputs, which must start at a panel's edge, to [outputs, inputs].

        Quantized weights come back as fp32.
        """
        first, end, _ = outputs.indices(self.outputs)
        columns = self.format.columns
        panels = self.panels.view(-1, self.format.panel_bytes(self.inputs))
        panels = panels[first // columns : -(-end // columns)]
        if isinstance(self.format, FloatFormat):
            rows = _from_panels(panels.view(_word(self.format)), BLOCK).view(self.format.dtype)
        else:
            rows = _unpack_integers(self.format, self.inputs, panels).values()
        return rows[: end - first, : self.inputs]


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def packed_bytes(format: Format, outputs: int, inputs: int) -> int:
    return -(-outputs // format.columns) * format.panel_bytes(inputs)


def pack(rows: Tensor | Quantized) -> Tensor:
    """Packs rows of weights into panels, and returns them as flat uint8.

    If the rows fill whole panels, the result for further rows can be appended to it.
    """
    if isinstance(rows, Quantized):
        return _pack_integers(rows).flatten()
    padded = functional.pad(rows, (0, -rows.shape[1] % BLOCK)).contiguous()
    return _to_panels(padded.view(_word(FLOATS[rows.dtype])), BLOCK).flatten()


def _word(format: FloatFormat) -> torch.dtype:
    """Returns the unit in which a panel interleaves columns. A pair of bf16 moves like one fp32."""
    return torch.int16 if format == F16 else torch.int32


def _to_panels(words: Tensor, columns: int = GROUP) -> Tensor:
    """Rearranges [rows, ..., words] into the bytes of [panels, ..., words, columns]."""
    if missing := -len(words) % columns:
        words = torch.cat([words, words.new_zeros(missing, *words.shape[1:])])
    panels = torch.unflatten(words, 0, (-1, columns)).movedim(1, -1)
    return panels.flatten(-2).contiguous().view(torch.uint8)


def _from_panels(words: Tensor, columns: int = GROUP) -> Tensor:
    return torch.unflatten(words, -1, (-1, columns)).movedim(-1, 1).flatten(0, 1).contiguous()


def _pack_integers(rows: Quantized) -> Tensor:
    planes = _to_planes(rows.codes.contiguous().view(torch.int32), rows.format.bits)
    groups = torch.cat([_to_panels(planes), _to_panels(rows.factors)], dim=2).flatten(1)
    if rows.multipliers is None:
        return groups
    return torch.cat([_to_panels(rows.multipliers).flatten(1), groups], dim=1)


def _unpack_integers(format: IntegerFormat, inputs: int, panels: Tensor) -> Quantized:
    header_bytes, plane_bytes = format.header_bytes(inputs), format.bits * GROUP * 4
    groups = panels[:, header_bytes:].unflatten(1, (-(-inputs // GROUP), -1))
    planes = _from_panels(groups[..., :plane_bytes].view(torch.int32))
    codes = _to_quads(planes, format.bits).view(torch.uint8)
    factors = groups[..., plane_bytes:].view(torch.int8 if format.nested else torch.float16)
    if not format.nested:
        return Quantized(format, codes, _from_panels(factors))
    headers = panels[:, :header_bytes].view(torch.float16)
    multipliers = _from_panels(headers.unflatten(1, (-1, (1 + format.offset) * GROUP)))
    return Quantized(format, codes, _from_panels(factors), multipliers)


def _each_byte(bits: int) -> int:
    """Returns a mask for the low bits of each code in a quad, which is four codes in one int32."""
    return 0x01010101 * ((1 << bits) - 1)


def _to_planes(quads: Tensor, bits: int) -> Tensor:
    """Squeezes a group's quads, [..., 8], into [..., bits] words without the unused bits."""
    if bits == 8:
        return quads
    spare = bits - 4
    planes = quads.new_zeros(*quads.shape[:-1], bits)
    low = quads & _each_byte(4)
    planes[..., :4] = low[..., :4] | low[..., 4:] << 4
    for quad in range(8 if spare else 0):
        plane, shift = divmod(quad * spare, 8)
        planes[..., 4 + plane] |= (quads[..., quad] >> 4 & _each_byte(spare)) << shift
    return planes


def _to_quads(planes: Tensor, bits: int) -> Tensor:
    """Undoes `_to_planes`."""
    if bits == 8:
        return planes
    spare = bits - 4
    quads = torch.cat([planes[..., :4], planes[..., :4] >> 4], dim=-1) & _each_byte(4)
    for quad in range(8 if spare else 0):
        plane, shift = divmod(quad * spare, 8)
        quads[..., quad] |= (planes[..., 4 + plane] >> shift & _each_byte(spare)) << 4
    return quads
