"""Turns a source's tensors into the matrices that the kernels read, a few rows at a time."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llmbus.backends.native.lora import Lora
from llmbus.backends.native.source import Vectors, Weights
from llmbus.backends.native.spec import LinearSpec
from llmbus.kernels.formats import GROUP, Floats, Format, Quantized, pack, packed_bytes
from llmbus.kernels.quantizing import quantize

log = logging.getLogger(__name__)

_WEIGHTS_AT_ONCE = 1 << 19  # the search for scales passes over them many times, best in the cache
_REPORT_SECONDS = 5


@dataclass(frozen=True)
class MatrixRecipe:
    """One matrix: adjacent modules of a linear operation, which get the same format."""

    linear: LinearSpec
    modules: tuple[tuple[str, int], ...]
    format: Format

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.modules)

    @property
    def size(self) -> int:
        return packed_bytes(self.format, self.outputs, self.linear.inputs)


class Packer:
    def __init__(
        self, source: Weights, vectors: Vectors, format_of: Callable[[LinearSpec, Format], Format]
    ) -> None:
        """`format_of` gives the format to run in, for a module that is stored in another."""
        self._source = source
        self._vectors = vectors
        self.recipes: list[MatrixRecipe] = []
        for linear in source.spec.linears:
            for module in linear.modules:
                format = format_of(linear, source.formats[f"{module[0]}.weight"])
                self._add(MatrixRecipe(linear, (module,), format))
        self.size = sum(recipe.size for recipe in self.recipes)
        self._done, self._reported = 0, time.monotonic()

    @property
    def main_format(self) -> Format:
        """That of most of the layers' weights."""
        weights, projections = Counter[Format](), set(self._source.spec.projections)
        for recipe in self.recipes:
            if recipe.linear in projections:
                weights[recipe.format] += recipe.outputs * recipe.linear.inputs
        return weights.most_common(1)[0][0]

    def pieces(self, recipe: MatrixRecipe, merged: Lora | None) -> Iterator[Tensor]:
        """The bytes of its matrix, with the updates of `merged` added to the weights."""
        linear = recipe.linear
        step = max(1, _WEIGHTS_AT_ONCE // linear.inputs // GROUP) * GROUP
        # What a norm multiplies by is the best guess at the size of each input that needs no text.
        norm = self._vectors(linear.norm)
        for module, outputs in recipe.modules:
            for rows in (slice(first, first + step) for first in range(0, outputs, step)):
                weights = self._source.read(f"{module}.weight", rows)
                if isinstance(weights, Tensor):
                    if update := merged and merged.modules.get(module):
                        weights = weights.float().addmm(update.expand[rows], update.reduce)
                    weights = _convert(module, weights, recipe.format, norm)
                if isinstance(weights, Quantized):
                    _check_finite(module, weights.factors, weights.multipliers)
                yield (piece := pack(weights))
                self._report(len(piece))

    def _add(self, recipe: MatrixRecipe) -> None:
        """Where a module begins a panel, it can go on from the one before."""
        last = self.recipes[-1] if self.recipes else None
        alike = last and (last.linear, last.format) == (recipe.linear, recipe.format)
        if last and alike and last.outputs % last.format.columns == 0:
            self.recipes[-1] = replace(last, modules=last.modules + recipe.modules)
        else:
            self.recipes.append(recipe)

    def _report(self, more: int) -> None:
        self._done += more
        if time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            share = self._done % self.size / self.size or 1
            log.info("packing weights: %d%% of %d MB", 100 * share, self.size / 1e6)


def _convert(
    module: str, weights: Tensor, format: Format, norm: Tensor | None
) -> Tensor | Quantized:
    if isinstance(format, Floats):
        return weights.to(format.dtype)
    _check_finite(module, weights)
    return quantize(weights, format, None if norm is None else norm.square())


def _check_finite(module: str, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and not torch.stack(tensor.aminmax()).isfinite().all():
            raise ValueError(f"{module} holds NaN or infinity; download or convert the model again")
