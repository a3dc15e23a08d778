"""How a matrix is stored, for every set of kernels. `c/formats.h` draws the layouts.

The integer formats are named after the GGUF types whose values they hold exactly. They are laid out
for our kernels, and take any shape: a matrix is padded with zeros to whole panels and groups.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 16  # floats: columns of a panel, and depth of a block
GROUP = 32  # integers: columns of a panel, and inputs that share a scale
NEST = 8  # groups whose scales share a multiplier


@dataclass(frozen=True)
class Floats:
    name: str
    dtype: torch.dtype

    columns = BLOCK

    def panel_bytes(self, inputs: int) -> int:
        return BLOCK * round_up(inputs, BLOCK) * self.dtype.itemsize


@dataclass(frozen=True)
class Integers:
    """A weight is `scale * (code - centre) + offset`."""

    name: str
    bits: int
    offset: bool = False  # in place of a centre
    nested: bool = False  # scales and offsets are int8, times an fp16 for each NEST groups
    halved: bool = False  # each half of a group has a scale of its own
    narrow: bool = False  # activations are rounded so that a group's sums fit in 16 bits

    columns = GROUP

    @property
    def centre(self) -> int:
        return 0 if self.offset else 1 << (self.bits - 1)

    def header_bytes(self, inputs: int) -> int:
        nests = -(-inputs // (NEST * GROUP)) if self.nested else 0
        return nests * (1 + self.offset) * GROUP * 2

    def panel_bytes(self, inputs: int) -> int:
        factors = (1 + self.halved + self.offset) * (1 if self.nested else 2)
        return self.header_bytes(inputs) + round_up(inputs, GROUP) * (4 * self.bits + factors)


Format = Floats | Integers

F32 = Floats("F32", torch.float32)
BF16 = Floats("BF16", torch.bfloat16)
F16 = Floats("F16", torch.float16)
Q8_0 = Integers("Q8_0", 8)
Q4_0 = Integers("Q4_0", 4)
Q4_1 = Integers("Q4_1", 4, offset=True)
Q5_0 = Integers("Q5_0", 5)
Q5_1 = Integers("Q5_1", 5, offset=True)
Q4_K = Integers("Q4_K", 4, offset=True, nested=True)
Q5_K = Integers("Q5_K", 5, offset=True, nested=True)
Q6_K = Integers("Q6_K", 6, nested=True, halved=True)
# No GGUF type: the weights of Q8_0, twice as fast on an x86 CPU that has no dot product of bytes.
Q8_N = Integers("Q8_N", 8, narrow=True)

FLOATS = {each.dtype: each for each in (F32, BF16, F16)}
INTEGERS = Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K
FORMATS: dict[str, Format] = {each.name: each for each in (F32, BF16, F16, *INTEGERS)}


@dataclass(frozen=True)
class Quantized:
    """Rows of integer weights, not yet packed."""

    format: Integers
    codes: Tensor  # uint8 [rows, groups, 32]
    # [rows, groups, 1 or 2]: the scale; then the offset, or the scale of the second half
    factors: Tensor
    multipliers: Tensor | None = None  # if nested, fp16 [rows, nests, 1 or 2]: of scale, of offset

    def values(self) -> Tensor:
        """fp32 [rows, groups * 32]."""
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
    format: Format
    outputs: int
    inputs: int
    panels: Tensor  # uint8, flat

    @classmethod
    def of(cls, weight: Tensor) -> "Matrix":
        outputs, inputs = weight.shape
        return cls(FLOATS[weight.dtype], outputs, inputs, pack(weight))

    def values(self, outputs: slice = slice(None)) -> Tensor:
        """[outputs, inputs], of a range that begins a panel. Integers come as fp32."""
        first, end, _ = outputs.indices(self.outputs)
        columns = self.format.columns
        panels = self.panels.view(-1, self.format.panel_bytes(self.inputs))
        panels = panels[first // columns : -(-end // columns)]
        if isinstance(self.format, Floats):
            rows = _from_panels(panels.view(_word(self.format)), BLOCK).view(self.format.dtype)
        else:
            rows = _unpack_integers(self.format, self.inputs, panels).values()
        return rows[: end - first, : self.inputs]


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def packed_bytes(format: Format, outputs: int, inputs: int) -> int:
    return -(-outputs // format.columns) * format.panel_bytes(inputs)


def pack(rows: Tensor | Quantized) -> Tensor:
    """Flat bytes. Those of rows that fill whole panels can be followed by those of more rows."""
    if isinstance(rows, Quantized):
        return _pack_integers(rows).flatten()
    padded = functional.pad(rows, (0, -rows.shape[1] % BLOCK)).contiguous()
    return _to_panels(padded.view(_word(FLOATS[rows.dtype])), BLOCK).flatten()


def _word(format: Floats) -> torch.dtype:
    """What a panel holds of one column before the next: a pair of bf16 moves like one fp32."""
    return torch.int16 if format == F16 else torch.int32


def _to_panels(words: Tensor, columns: int = GROUP) -> Tensor:
    """[rows, ..., words] becomes the bytes of [panels, ..., words, columns]."""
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


def _unpack_integers(format: Integers, inputs: int, panels: Tensor) -> Quantized:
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
    """A mask for the low bits of each of the four codes in a quad."""
    return 0x01010101 * ((1 << bits) - 1)


def _to_planes(quads: Tensor, bits: int) -> Tensor:
    """[..., 8] quads become [..., bits] words."""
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
    if bits == 8:
        return planes
    spare = bits - 4
    quads = torch.cat([planes[..., :4], planes[..., :4] >> 4], dim=-1) & _each_byte(4)
    for quad in range(8 if spare else 0):
        plane, shift = divmod(quad * spare, 8)
        quads[..., quad] |= (planes[..., 4 + plane] >> shift & _each_byte(spare)) << 4
    return quads
