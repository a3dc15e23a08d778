"""The weight formats, and the packing of matrices into them, for every set of kernels.

A matrix is stored in panels. A panel holds a few adjacent outputs (its columns) for all inputs, in
the order that a matmul reads them. `c/formats.h` draws the layouts.

Most quantized formats are named after the GGUF types whose values they hold exactly. They are laid
out for our kernels, and take any shape: a matrix is padded with zeros to whole panels and groups.
`c/formats.h` has the formats in the same order. CONTRIBUTING.md lists all that a new one needs.
"""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from llmbus.kernels import bit_planes

BLOCK = 16  # In float formats, a panel has this many columns, and a block this many inputs.
GROUP = 32  # In quantized formats, a panel has this many columns, and a group this many inputs.


@dataclass(frozen=True)
class FloatFormat:
    """A format whose weights are plain floats."""

    name: str
    dtype: torch.dtype

    columns = BLOCK

    def panel_bytes(self, inputs: int) -> int:
        return BLOCK * round_up(inputs, BLOCK) * self.dtype.itemsize


class Codes(IntEnum):
    """What a weight's code stands for."""

    PLAIN = 0  # The code less the format's centre.
    TABLE = 1  # An entry of the format's table.
    GRID = 2  # Likewise, but four codes are stored as one of 512 patterns and four signs.
    E4M3 = 3  # An 8-bit float.


class Scales(IntEnum):
    """How scales and offsets are stored: as a factor in each group, or as a nest's multiplier."""

    HALVES = 0  # The factors are fp16.
    BYTES = 1  # The factors are int8, and the multipliers fp16.
    NIBBLES = 2  # Likewise, but one byte has a scale in its low four bits and an offset above.
    EXPONENTS = 3  # A factor is a byte e, for the scale 2 ** (e - 128). That of 0 counts as 0.
    WORDS = 4  # There is only an fp32 multiplier. Any zero point takes the place of its low byte.


_FACTOR_TYPES = torch.float16, torch.int8, torch.uint8, torch.uint8, torch.uint8  # by `Scales`


@dataclass(frozen=True)
class QuantizedFormat:
    """A quantized format, in which a weight is `scale * (what its code stands for) + offset`."""

    name: str
    bits: int
    codes: Codes = Codes.PLAIN
    table: tuple[int, ...] = ()
    scales: Scales = Scales.HALVES
    nest: int = 0  # This many groups share their multipliers, if there are any.
    offset: bool = False  # Each scale comes with an offset.
    halved: bool = False  # Each half of a group has a scale of its own.
    narrow: bool = False  # Activations are rounded so that a group's sums fit in 16 bits.

    columns = GROUP

    @property
    def centre(self) -> int:
        return 0 if self.offset and self.bits < 8 else 1 << (self.bits - 1)

    @property
    def span(self) -> int:
        """The number of weights that share a scale."""
        return self.nest * GROUP if self.scales == Scales.WORDS else GROUP >> self.halved

    @property
    def levels(self) -> Tensor:
        """What each code stands for, as fp32."""
        codes = torch.arange(1 << self.bits)
        if self.codes == Codes.E4M3:
            return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
        return (torch.tensor(self.table) if self.table else codes - self.centre).float()

    @property
    def code_bytes(self) -> int:
        """The size of the codes of one column of a group."""
        return bit_planes.GRID_BYTES if self.codes == Codes.GRID else self.bits * GROUP // 8

    @property
    def factor_type(self) -> torch.dtype:
        return _FACTOR_TYPES[self.scales]

    @property
    def factor_count(self) -> int:
        """The number of factors of one column of a group."""
        if self.scales == Scales.WORDS:
            return 0
        return 2 if self.halved or self.offset else 1

    @property
    def multiplier_type(self) -> torch.dtype:
        return torch.float32 if self.scales == Scales.WORDS else torch.float16

    @property
    def multiplier_count(self) -> int:
        """The number of multipliers of one column of a nest."""
        return 0 if not self.nest else 1 if self.scales == Scales.WORDS else 1 + self.offset

    def header_bytes(self, inputs: int) -> int:
        """Returns the size of the multipliers, which lie at the start of a panel."""
        nests = -(-inputs // (self.nest * GROUP)) if self.nest else 0
        return nests * self.multiplier_count * self.multiplier_type.itemsize * GROUP

    def panel_bytes(self, inputs: int) -> int:
        column = self.code_bytes + self.factor_count * self.factor_type.itemsize
        return self.header_bytes(inputs) + round_up(inputs, GROUP) * column


Format = FloatFormat | QuantizedFormat

F32 = FloatFormat("F32", torch.float32)
BF16 = FloatFormat("BF16", torch.bfloat16)
F16 = FloatFormat("F16", torch.float16)
Q8_0 = QuantizedFormat("Q8_0", 8)
Q4_0 = QuantizedFormat("Q4_0", 4)
Q4_1 = QuantizedFormat("Q4_1", 4, offset=True)
Q5_0 = QuantizedFormat("Q5_0", 5)
Q5_1 = QuantizedFormat("Q5_1", 5, offset=True)
Q4_K = QuantizedFormat("Q4_K", 4, scales=Scales.BYTES, nest=8, offset=True)
Q5_K = QuantizedFormat("Q5_K", 5, scales=Scales.BYTES, nest=8, offset=True)
Q6_K = QuantizedFormat("Q6_K", 6, scales=Scales.BYTES, nest=8, halved=True)
Q3_K = QuantizedFormat("Q3_K", 3, scales=Scales.BYTES, nest=8, halved=True)
Q2_K = QuantizedFormat("Q2_K", 2, scales=Scales.NIBBLES, nest=8, offset=True, halved=True)
_IQ4_TABLE = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_ODD_NUMBERS = *range(1, 16, 2), *range(-1, -16, -2)
_DOUBLED_FP4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
IQ4_NL = QuantizedFormat("IQ4_NL", 4, Codes.TABLE, _IQ4_TABLE)
IQ4_XS = QuantizedFormat("IQ4_XS", 4, Codes.TABLE, _IQ4_TABLE, Scales.BYTES, nest=8)
IQ3_S = QuantizedFormat("IQ3_S", 4, Codes.GRID, _ODD_NUMBERS, Scales.BYTES, nest=8)
MXFP4 = QuantizedFormat("MXFP4", 4, Codes.TABLE, _DOUBLED_FP4, Scales.EXPONENTS)
# These four hold the weights of AWQ, GPTQ, compressed-tensors and FP8 checkpoints.
INT4_G32 = QuantizedFormat("INT4_G32", 4, scales=Scales.WORDS, nest=1, offset=True)
INT4_G128 = QuantizedFormat("INT4_G128", 4, scales=Scales.WORDS, nest=4, offset=True)
INT8_G128 = QuantizedFormat("INT8_G128", 8, scales=Scales.WORDS, nest=4, offset=True)
FP8 = QuantizedFormat("FP8", 8, Codes.E4M3, scales=Scales.WORDS, nest=4)
# Q8_N is not a GGUF type. It has the weights of Q8_0, and runs twice as fast on an x86 CPU that has
# no dot product of bytes (VNNI).
Q8_N = QuantizedFormat("Q8_N", 8, narrow=True)

FLOATS = {each.dtype: each for each in (F32, BF16, F16)}
INTEGERS = (
    *(Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, Q3_K, Q2_K),
    *(IQ4_NL, IQ4_XS, IQ3_S, MXFP4, INT4_G32, INT4_G128, INT8_G128),
)
QUANTIZED = FP8, *INTEGERS
FORMATS: dict[str, Format] = {each.name: each for each in (F32, BF16, F16, *QUANTIZED)}


@dataclass(frozen=True)
class Quantized:
    """Rows of quantized weights that are not yet packed into panels. A row is one output."""

    format: QuantizedFormat
    codes: Tensor  # uint8 [rows, groups, 32]
    # [rows, groups, factor_count]: the scale; then the offset, or the second half's factor
    factors: Tensor | None
    multipliers: Tensor | None = None  # [rows, nests, multiplier_count]: of scales, and of offsets

    @classmethod
    def scaled(
        cls, format: QuantizedFormat, codes: Tensor, scales: Tensor, zeros: Tensor | None = None
    ) -> "Quantized":
        """Holds uint8 `codes`, [rows, inputs], in a format whose scales are `Scales.WORDS`.

        `scales` and the zero points, `zeros`, are [rows, spans]. A format with offsets needs zero
        points, and scales that came from 16-bit floats, since those leave the low byte free.
        """
        words = scales.float().contiguous().view(torch.int32)
        if format.offset:
            assert zeros is not None and not (words & 0xFF).any()
            words = words | zeros.to(torch.uint8)
        groups = functional.pad(codes, (0, -codes.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
        return cls(format, groups, None, words.view(torch.float32)[..., None])

    def values(self) -> Tensor:
        """Returns the dequantized weights, as fp32 [rows, groups * 32]."""
        format, (scales, offsets) = self.format, self._scales_and_offsets()
        if format.codes == Codes.PLAIN:
            levels = self.codes.float() - format.centre
        else:
            levels = format.levels.to(self.codes.device)[self.codes.int()]
        values = levels.reshape(*scales.shape, -1) * scales[..., None]
        return (values if offsets is None else values + offsets[..., None]).flatten(1)

    def is_finite(self) -> bool:
        if self.format.codes == Codes.E4M3 and (self.codes | 0x80).max() == 0xFF:
            return False
        parts = self._scales_and_offsets()
        return all(each is None or bool(each.isfinite().all()) for each in parts)

    def _scales_and_offsets(self) -> tuple[Tensor, Tensor | None]:
        """Returns both as fp32 [rows, groups, 1 or 2], with an entry for each half if halved."""
        format, factors, multipliers = self.format, self.factors, self.multipliers
        if multipliers is not None:
            multipliers = multipliers.repeat_interleave(format.nest, 1)[:, : self.codes.shape[1]]
        if factors is None:
            assert multipliers is not None
            if not format.offset:
                return multipliers, None
            words = multipliers.view(torch.int32)
            scales = (words & ~0xFF).view(torch.float32)
            return scales, scales * (format.centre - (words & 0xFF))

        if format.scales == Scales.EXPONENTS:
            return (factors.int() << 23).view(torch.float32) / 2, None
        if format.scales == Scales.NIBBLES:
            factors = torch.cat([factors & 15, factors >> 4], dim=-1)
        parts = factors.float().unflatten(-1, (1 + format.offset, -1))
        if multipliers is not None:
            parts = parts * multipliers.float()[..., None]
        return parts[:, :, 0], parts[:, :, 1] if format.offset else None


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
    format = rows.format
    quads = rows.codes.contiguous().view(torch.int32)
    if format.codes == Codes.GRID:
        parts = [*bit_planes.to_grid(quads)]
    else:
        parts = [bit_planes.to_planes(quads, format.bits)]
    parts += [] if rows.factors is None else [rows.factors]
    groups = torch.cat([_to_panels(part) for part in parts], dim=2).flatten(1)
    if rows.multipliers is None:
        return groups
    return torch.cat([_to_panels(rows.multipliers).flatten(1), groups], dim=1)


def _unpack_integers(format: QuantizedFormat, inputs: int, panels: Tensor) -> Quantized:
    header_bytes = format.header_bytes(inputs)
    groups = panels[:, header_bytes:].unflatten(1, (-(-inputs // GROUP), -1))
    plane_bytes, code_bytes = format.code_bytes // 4 * 4 * GROUP, format.code_bytes * GROUP
    planes = _from_panels(groups[..., :plane_bytes].view(torch.int32))
    if format.codes == Codes.GRID:
        quads = bit_planes.from_grid(planes, _from_panels(groups[..., plane_bytes:code_bytes]))
    else:
        quads = bit_planes.from_planes(planes, format.bits)
    factors = multipliers = None
    if format.factor_count:
        factors = _from_panels(groups[..., code_bytes:].view(format.factor_type))
    if format.nest:
        headers = panels[:, :header_bytes].view(format.multiplier_type)
        multipliers = _from_panels(headers.unflatten(1, (-1, format.multiplier_count * GROUP)))
    return Quantized(format, quads.view(torch.uint8), factors, multipliers)
