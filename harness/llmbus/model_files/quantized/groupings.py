"""Says which of our formats holds a checkpoint's codes and scales exactly, and fills it."""

from typing import NamedTuple

import torch
from torch import Tensor

from llmbus.kernels.formats import (
    FP8,
    GROUP,
    INT4_G32,
    INT4_G128,
    INT8_G128,
    Q4_0,
    Q8_0,
    Quantized,
    QuantizedFormat,
)
from llmbus.protocol.errors import NotFused

ALL = 1 << 40  # As a number of outputs or inputs, this is however many a matrix has.
_WITH_ZEROS = {4: (INT4_G128, INT4_G32), 8: (INT8_G128,)}  # The smallest comes first.
_CENTRED = {4: Q4_0, 8: Q8_0}


class Grouping(NamedTuple):
    """A kind of code, and the block of a matrix whose codes share a scale."""

    bits: int
    outputs: int = 1
    inputs: int = ALL
    floats: bool = False  # The codes are E4M3 floats, and not integers.

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Returns the shape of a matrix's scales. Blocks at its edges may be partial."""
        return -(-outputs // self.outputs), -(-inputs // self.inputs)

    def within(self, outputs: int, inputs: int) -> "Grouping":
        """Returns the grouping in one form for all that mean the same in such a matrix."""
        return self._replace(
            outputs=ALL if self.outputs >= outputs else self.outputs,
            inputs=ALL if self.inputs >= inputs else self.inputs,
        )

    def format(self, scales: torch.dtype = torch.float16, *, centred: bool) -> QuantizedFormat:
        """Returns the format that holds these weights, or raises NotFused.

        `scales` is the type of the scales, and `centred` says that there are no zero points.
        """
        if self.floats:
            if self.inputs % FP8.span:
                raise NotFused(f"it lacks FP8 with a scale for each {self.inputs} inputs")
            return FP8
        kind = f"{self.bits}-bit weights"
        if self.bits not in _WITH_ZEROS:
            raise NotFused(f"it lacks {kind}")
        if scales not in (torch.float16, torch.bfloat16):
            raise NotFused(f"it lacks {kind} with {str(scales).removeprefix('torch.')} scales")
        smallest, *others = _WITH_ZEROS[self.bits]
        plain = [_CENTRED[self.bits]] if centred and scales == torch.float16 else []
        for format in smallest, *plain, *others:
            if self.inputs % format.span == 0:
                return format
        unless = ", but for symmetric ones with fp16 scales" * (self.inputs % GROUP == 0)
        raise NotFused(f"it lacks {kind} in groups of {self.inputs}{unless}")

    def held(
        self, format: QuantizedFormat, codes: Tensor, scales: Tensor, zeros: Tensor | None
    ) -> Quantized:
        """Makes rows of a format from uint8 `codes`, [rows, inputs].

        `scales` and the zero points, `zeros`, are [rows, blocks along a row].
        """
        block_of_span = torch.arange(0, codes.shape[1], format.span) // self.inputs
        scales = scales[:, block_of_span]
        if format in _CENTRED.values():
            padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % GROUP))
            return Quantized(format, padded.unflatten(1, (-1, GROUP)), scales[..., None])
        if zeros is not None:
            zeros = zeros[:, block_of_span]
        elif not self.floats:
            zeros = torch.full(scales.shape, 1 << self.bits - 1, dtype=torch.uint8)
        return Quantized.scaled(format, codes, scales, zeros)
