"""Adds a tower's features to the image rows after each of the first layers, as Qwen3-VL does.

A step with such rows runs the program in pieces, and adds the features between them. Any other
step runs the whole program, which has no instruction or register for them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from llmbus.backends.native.decoder import FusedDecoder
from llmbus.kernels.interface import ForwardBatch, Instruction, LoraUpdate


class Deepstack:
    def __init__(self, decoder: FusedDecoder, instructions: Sequence[Instruction[Any]]) -> None:
        self._decoder = decoder
        self._instructions = instructions
        self._piece = cache(self._link)

    def run(
        self,
        batch: ForwardBatch,
        given: Sequence[Tensor],
        updates: Sequence[LoraUpdate[Any]],
        rows: Tensor,
        features: Sequence[Tensor],
    ) -> Tensor:
        """Runs all the layers. `features` has a tensor for each of the first, to add to `rows`."""
        hidden, start = given[0], 0

        def run_until(end: int) -> Tensor:
            own = [
                replace(each, instruction=each.instruction - start)
                for each in updates
                if start <= each.instruction < end
            ]
            piece = self._piece(start, end)
            return self._decoder.kernels.run(piece, batch, [hidden, *given[1:]], own)

        for end, added in zip(self._decoder.layer_ends, features, strict=False):
            hidden, start = torch.index_add(run_until(end), 0, rows, added), end
        return run_until(len(self._instructions)) if start < len(self._instructions) else hidden

    def _link(self, start: int, end: int) -> Any:
        return self._decoder.kernels.link(self._instructions[start:end], self._decoder.widths)
