"""Each library's way to store a quantized matrix in several tensors, and how to read its rows.

A layout is made from the tensors' types and shapes alone, which it checks against each other.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmbus.kernels.formats import GROUP, MXFP4, Quantized, QuantizedFormat
from llmbus.model_files.quantized.groupings import Grouping
from llmbus.model_files.quantized.schemes import Scheme
from llmbus.protocol.errors import NotFused

_SCALE_TYPES = torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu
_AWQ_SHIFTS = 0, 16, 4, 20, 8, 24, 12, 28  # A word has its even outputs in its low half.


class TensorHeader(NamedTuple):
    dtype: torch.dtype | None  # It is None if no layout or kernel has the type.
    shape: tuple[int, ...]


class NeedsValues(NotFused):
    """A tensor that describes a matrix holds only zeros, as all do before their download."""


class Parts:
    """The tensors whose names start with `prefix`. It notes those that a layout asks about."""

    def __init__(
        self, prefix: str, headers: Mapping[str, TensorHeader], mapped: Callable[[str], Tensor]
    ) -> None:
        self.prefix, self.taken = prefix, set[str]()
        self._headers, self._mapped = headers, mapped

    def __contains__(self, part: str) -> bool:
        return self.prefix + part in self._headers

    def __getitem__(self, part: str) -> Tensor:
        """Returns a view of the file, which must be copied before it is handed on."""
        return self._mapped(self.prefix + part)

    def take(
        self, part: str, *dtypes: torch.dtype, dimensions: int | None = None
    ) -> tuple[torch.dtype, tuple[int, ...]]:
        """Returns a part's type and shape, and raises NotFused if it is missing or unexpected."""
        if (found := self._headers.get(self.prefix + part)) is None:
            raise NotFused(f"it finds no {self.prefix}{part}")
        if found.dtype is None or found.dtype not in dtypes or 0 in found.shape:
            raise self.misfit(part)
        if dimensions not in (None, len(found.shape)):
            raise self.misfit(part)
        self.taken.add(self.prefix + part)
        return found.dtype, found.shape

    def expect(self, part: str, dtype: torch.dtype, *shape: int) -> None:
        if self.take(part, dtype)[1] != shape:
            raise self.misfit(part)

    def misfit(self, part: str) -> NotFused:
        dtype, shape = self._headers[self.prefix + part]
        kind = str(dtype or "an unknown type").removeprefix("torch.")
        problem = "does not fit the quantization's config or the module's other tensors"
        return NotFused(f"{self.prefix}{part}, which is {kind} in the shape {shape}, {problem}")


class Layout:
    """A matrix [outputs, inputs], or a stack of experts [experts, outputs, inputs]."""

    format: QuantizedFormat
    shape: tuple[int, ...]
    parts: Parts

    def read(self, index: Any) -> Quantized:
        """Copies a slice of rows. For a stack, `index` is an expert and a slice."""
        raise NotImplementedError


class Mxfp4(Layout):
    """gpt-oss's stacks: blocks of 32 FP4 codes in 16 bytes, each with an E8M0 exponent."""

    def __init__(self, parts: Parts) -> None:
        *outer, blocks, _ = parts.take("_blocks", torch.uint8, dimensions=4)[1]
        parts.expect("_blocks", torch.uint8, *outer, blocks, GROUP // 2)
        parts.expect("_scales", torch.uint8, *outer, blocks)
        self.parts, self.format, self.shape = parts, MXFP4, (*outer, blocks * GROUP)

    def read(self, index: Any) -> Quantized:
        exponents = self.parts["_scales"][index].clone()
        return Quantized(MXFP4, _unpack(self.parts["_blocks"][index], 4), exponents[..., None])


class Unpacked(Layout):
    """A byte for each weight, which is E4M3 or int8, and scales by tensor, row or block."""

    def __init__(self, parts: Parts, scheme: Scheme, *, inputs_first: bool) -> None:
        dtype, shape = parts.take("", torch.float8_e4m3fn, torch.int8)
        if len(shape) not in (2, 3):
            raise parts.misfit("")
        *stack, outputs, inputs = _swapped(shape) if inputs_first else shape
        self.parts, self.shape, self._inputs_first = parts, (*stack, outputs, inputs), inputs_first
        # DeepSeek's "inverse" scale multiplies the codes, as the others' scales do.
        self._scales = next((s for s in ("_scale_inv", "_weight_scale") if s in parts), "_scale")
        scale_type, scale_shape = parts.take(self._scales, *_SCALE_TYPES)
        # A stack may have one scale for all of its experts.
        self._stack = stack if math.prod(scale_shape) > 1 else [1] * len(stack)

        def fits(grouping: Grouping) -> bool:
            grid = grouping.grid(outputs, inputs)
            stored = (*self._stack, *(_swapped(grid) if inputs_first else grid))
            return _squeezed(stored) == _squeezed(scale_shape)

        floats = dtype != torch.int8
        possible = (g for g in scheme.groupings if (g.bits, g.floats) == (8, floats) and fits(g))
        self._grouping = _only((g.within(outputs, inputs) for g in possible), parts, self._scales)
        self._has_zeros = not floats and "_zero_point" in parts
        if self._has_zeros:
            parts.expect("_zero_point", torch.int8, *scale_shape)
        self.format = self._grouping.format(scale_type, centred=not self._has_zeros)

    def read(self, index: Any) -> Quantized:
        stored = self.parts[""].view(torch.uint8)
        codes = (stored.mT if self._inputs_first else stored)[index]
        # Flipping the top bit adds 128 to a signed code, and either way this makes the copy.
        codes = (codes ^ (0 if self._grouping.floats else 0x80)).contiguous()
        zeros = None
        if self._has_zeros:
            zeros = self._by_row(self.parts["_zero_point"].view(torch.uint8), index) ^ 0x80
        scales = self.parts[self._scales]
        scales = self._by_row(scales.float() if scales.itemsize == 1 else scales, index)
        return self._grouping.held(self.format, codes, scales, zeros)

    def _by_row(self, by_block: Tensor, index: Any) -> Tensor:
        *stack, outputs, inputs = self.shape
        grid = self._grouping.grid(outputs, inputs)
        if self._inputs_first:
            by_block = by_block.reshape(*self._stack, *_swapped(grid)).mT
        by_block = by_block.reshape(*self._stack, *grid).expand(*stack, *grid)
        *expert, rows = index if stack else (index,)
        return by_block[(*expert, torch.arange(outputs)[rows] // self._grouping.outputs)]


class Awq(Layout):
    """Codes [inputs, outputs / 8], zero points [groups, outputs / 8], scales [groups, outputs]."""

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        inputs, words = parts.take("qweight", torch.int32, dimensions=2)[1]
        scale_type, (groups, outputs) = parts.take("scales", *_SCALE_TYPES, dimensions=2)
        parts.expect("qzeros", torch.int32, groups, words)
        possible = (g for g in scheme.groupings if g.grid(8 * words, inputs) == (outputs, groups))
        self._grouping = _only((g.within(outputs, inputs) for g in possible), parts, "scales")
        self.format = self._grouping.format(scale_type, centred=False)
        self.parts, self.shape = parts, (outputs, inputs)

    def read(self, index: Any) -> Quantized:
        codes, zeros = (_columns(self.parts[p], index, _AWQ_SHIFTS) for p in ("qweight", "qzeros"))
        return self._grouping.held(self.format, codes, self.parts["scales"].T[index], zeros)


class Gptq(Layout):
    """Codes [inputs in words, outputs], and the rest as in AWQ, but in plain order."""

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        words, outputs = parts.take("qweight", torch.int32, dimensions=2)[1]
        scale_type, scale_shape = parts.take("scales", *_SCALE_TYPES, dimensions=2)
        zero_shape = parts.take("qzeros", torch.int32, dimensions=2)[1]

        def fits(grouping: Grouping) -> bool:
            groups = grouping.grid(outputs, 32 * words // grouping.bits)[1]
            zero_words = -(-outputs * grouping.bits // 32)
            return (scale_shape, zero_shape) == ((groups, outputs), (groups, zero_words))

        possible = (g.within(outputs, 32 * words // g.bits) for g in scheme.groupings if fits(g))
        self._grouping = _only(possible, parts, "scales")
        self.format = self._grouping.format(scale_type, centred=False)
        self.parts, self.shape = parts, (outputs, 32 * words // self._grouping.bits)
        if "g_idx" in parts:
            parts.expect("g_idx", torch.int32, self.shape[1])
        # The first format subtracts one from each zero point of a word at once, so that a zero
        # point of 0 borrows from its neighbour. Adding to whole words undoes that.
        ones = 0x11111111 if self._grouping.bits == 4 else 0x01010101
        self._subtracted = ones if scheme.method == "gptq" else 0

    def read(self, index: Any) -> Quantized:
        parts, bits, rows = self.parts, self._grouping.bits, slice(*index.indices(self.shape[0]))
        _check_order(parts, "g_idx", self._grouping)
        zeros = _columns(parts["qzeros"] + self._subtracted, rows, range(0, 32, bits))
        codes = _unpack(parts["qweight"].T[rows], bits)
        return self._grouping.held(self.format, codes, parts["scales"].T[rows], zeros)


class PackQuantized(Layout):
    """compressed-tensors' codes [outputs, inputs in words], and scales [outputs, groups]."""

    def __init__(self, parts: Parts, scheme: Scheme) -> None:
        outputs, words = parts.take("_packed", torch.int32, dimensions=2)[1]
        scale_type, scale_shape = parts.take("_scale", *_SCALE_TYPES)
        if "_shape" in parts and parts.take("_shape", torch.int64, torch.int32)[1] != (2,):
            raise parts.misfit("_shape")
        possible = {
            grouping.within(outputs, inputs)
            for grouping in scheme.groupings
            for inputs in [32 * words // grouping.bits]
            if not grouping.floats
            and _squeezed(grouping.grid(outputs, inputs)) == _squeezed(scale_shape)
        }
        if len({grouping.bits for grouping in possible}) > 1 and "_shape" in parts:
            if not (stated := int(parts["_shape"][1])):
                raise NeedsValues(f"{parts.prefix}_shape holds only zeros")
            possible = {each for each in possible if 32 * words // each.bits == stated}
        self._grouping = grouping = _only(possible, parts, "_scale")
        self.parts, self.shape = parts, (outputs, 32 * words // grouping.bits)
        self._grid = grouping.grid(*self.shape)
        self.format = grouping.format(scale_type, centred="_zero_point" not in parts)
        if "_g_idx" in parts:
            parts.expect("_g_idx", torch.int32, self.shape[1])
        if "_zero_point" in parts:  # Older versions leave these unpacked and signed.
            dtype, shape = parts.take("_zero_point", torch.int32, torch.int8)
            packed = (-(-outputs * grouping.bits // 32), self._grid[1])
            if shape != (scale_shape if dtype == torch.int8 else grouping.outputs == 1 and packed):
                raise parts.misfit("_zero_point")

    def read(self, index: Any) -> Quantized:
        parts, bits, rows = self.parts, self._grouping.bits, slice(*index.indices(self.shape[0]))
        _check_order(parts, "_g_idx", self._grouping)
        blocks = torch.arange(self.shape[0])[rows] // self._grouping.outputs
        zeros = self._zeros(rows, blocks) if "_zero_point" in parts else None
        scales = parts["_scale"].reshape(self._grid)[blocks]
        return self._grouping.held(
            self.format, _unpack(parts["_packed"][rows], bits), scales, zeros
        )

    def _zeros(self, rows: slice, blocks: Tensor) -> Tensor:
        stored, bits = self.parts["_zero_point"], self._grouping.bits
        if stored.dtype == torch.int8:
            return (stored.reshape(self._grid)[blocks].int() + (1 << bits - 1)).to(torch.uint8)
        return _columns(stored.T, rows, range(0, 32, bits))


def _only(possible: Iterable[Grouping], parts: Parts, scales: str) -> Grouping:
    """Returns the one grouping that gives a matrix's scales their shape."""
    if len(found := set(possible)) != 1:
        raise parts.misfit(scales)
    return found.pop()


def _check_order(parts: Parts, part: str, grouping: Grouping) -> None:
    """Refuses act-order that a config has kept quiet about, since it would give nonsense."""
    if part not in parts:
        return
    groups = parts[part].long()
    if not torch.equal(groups, torch.arange(len(groups)) // grouping.inputs):
        if not groups.any():
            raise NeedsValues(f"{parts.prefix}{part} holds only zeros")
        raise NotFused(f"it lacks act-order, which {parts.prefix}{part} has")


def _unpack(packed: Tensor, bits: int) -> Tensor:
    """Splits the last dimension's integers into a copy of their codes, the lowest bits first."""
    each = packed.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    codes = each if bits == 8 else torch.stack([each & 15, each >> 4], dim=-1)
    return codes.view(*packed.shape[:-1], -1)


def _columns(words: Tensor, rows: slice, shifts: Sequence[int]) -> Tensor:
    """Returns the codes [rows, n] of a tensor [n, outputs in words], and unpacks no others.

    `shifts` says at which bit each of a word's outputs starts.
    """
    count = len(shifts)
    start, stop, step = rows.indices(count * words.shape[1])
    needed = words.T[start // count : -(-stop // count)].contiguous()
    codes = torch.stack([(needed >> shift).to(torch.uint8) for shift in shifts], dim=1).flatten(
        0, 1
    )
    return codes[start % count :][: stop - start : step] & (1 << 32 // count) - 1


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def _squeezed(shape: Iterable[int]) -> list[int]:
    """Drops the dimensions of size 1, which each library places differently."""
    return [size for size in shape if size != 1]
