"""Turns a source's tensors into the packed matrices that the kernels read, a few rows at a time.

On the way it merges a LoRA, and casts or quantizes. `packed_cache.py` stores the result.
"""

import logging
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import rich.progress
import torch
from rich.console import Console
from torch import Tensor

from llmbus.backends.native.lora import Lora
from llmbus.backends.native.source import LoadedVectors, TensorSource
from llmbus.backends.native.spec import LinearSpec
from llmbus.kernels.formats import GROUP, FloatFormat, Format, Quantized, pack, packed_bytes
from llmbus.kernels.quantizing import quantize

# The search for scales passes over these weights many times, so they should fit the CPU's cache.
_WEIGHTS_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class MatrixRecipe:
    """Describes one packed matrix: adjacent modules of a linear operation that share a format."""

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
    """Plans a model's matrices without reading any, so that their size is known, and packs them."""

    def __init__(
        self,
        source: TensorSource,
        vectors: LoadedVectors,
        format_of: Callable[[LinearSpec, Format], Format],
    ) -> None:
        """`format_of` gives the format to run a module in, from the format that it is stored in."""
        self._source = source
        self._vectors = vectors
        self.recipes: list[MatrixRecipe] = []
        for linear in source.spec.linears:
            for module in linear.modules:
                format = format_of(linear, source.formats[f"{module[0]}.weight"])
                self._add(MatrixRecipe(linear, (module,), format))
        self.size = sum(recipe.size for recipe in self.recipes)
        self._progress = PackingProgress(self.size)

    @property
    def main_format(self) -> Format:
        """The format that most of the layers' weights have."""
        weights, projections = Counter[Format](), set(self._source.spec.projections)
        for recipe in self.recipes:
            if recipe.linear in projections:
                weights[recipe.format] += recipe.outputs * recipe.linear.inputs
        return weights.most_common(1)[0][0]

    def stream(self, recipes: Iterable[MatrixRecipe], merged: Lora | None) -> Generator[Tensor]:
        """Yields the recipes' packed bytes in order, with the LoRA `merged` added in."""
        work = (
            partial(self._pack_rows, recipe, module, rows, merged)
            for recipe in recipes
            for module, outputs in recipe.modules
            for rows in _row_slices(outputs, recipe.linear.inputs)
        )
        try:
            with closing(_in_parallel(work)) as results:
                for packed in results:
                    self._progress.advance(len(packed))
                    yield packed
        except BaseException:
            self._progress.end()
            raise

    def _pack_rows(
        self, recipe: MatrixRecipe, module: str, rows: slice, merged: Lora | None
    ) -> Tensor:
        weights = self._source.read(f"{module}.weight", rows)
        if isinstance(weights, Tensor):
            if update := merged and merged.modules.get(module):
                weights = weights.float().addmm(update.expand[rows], update.shrink)
            # Without calibration text, the norm's weights are the best guess at the inputs' sizes.
            weights = _convert(module, weights, recipe.format, self._vectors(recipe.linear.norm))
        if isinstance(weights, Quantized) and not weights.is_finite():
            raise _not_finite(module)
        return pack(weights)

    def _add(self, recipe: MatrixRecipe) -> None:
        """Appends a module to the last matrix if that has its format and fills whole panels."""
        last = self.recipes[-1] if self.recipes else None
        alike = last and (last.linear, last.format) == (recipe.linear, recipe.format)
        if last and alike and last.outputs % last.format.columns == 0:
            self.recipes[-1] = replace(last, modules=last.modules + recipe.modules)
        else:
            self.recipes.append(recipe)


def _row_slices(outputs: int, inputs: int) -> Iterator[slice]:
    stride = max(1, _WEIGHTS_AT_ONCE // inputs // GROUP) * GROUP
    return (slice(first, first + stride) for first in range(0, outputs, stride))


def _in_parallel(work: Iterable[Callable[[], Tensor]]) -> Generator[Tensor]:
    """Runs each task whole on one thread of a pool, and yields the results in order.

    torch's own threads would share each small operation and spin until the last has finished it,
    which wastes most of their time when another process has one of the cores.
    """
    threads, pending = torch.get_num_threads(), deque[Future[Tensor]]()
    torch.set_num_threads(1)  # This thread needs it too, since it copies each result to its place.
    try:
        with ThreadPoolExecutor(threads, "packing", torch.set_num_threads, (1,)) as pool:
            for each in work:
                pending.append(pool.submit(each))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        torch.set_num_threads(threads)  # A thread that starts later takes the last number set.


def _convert(
    module: str, weights: Tensor, format: Format, norm: Tensor | None
) -> Tensor | Quantized:
    if isinstance(format, FloatFormat):
        return weights.to(format.dtype)
    if not torch.stack(weights.aminmax()).isfinite().all():
        raise _not_finite(module)
    return quantize(weights, format, None if norm is None else norm.square())


def _not_finite(module: str) -> ValueError:
    return ValueError(f"{module} holds NaN or infinity; download or convert the model again")


log = logging.getLogger(__name__)

_REPORT_SECONDS = 5


class PackingProgress:
    """Shows the progress of packing, as a bar at a terminal and as log lines elsewhere.

    It shows nothing until the first bytes are packed, since most starts pack none.
    """

    def __init__(self, total: int) -> None:
        self._total = total
        self._done, self._reported = 0, time.monotonic()
        self._bar: rich.progress.Progress | None = None

    def advance(self, more: int) -> None:
        self._done += more
        if sys.stderr.isatty():
            self._draw()
        elif time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            share = self._done / self._total
            log.info("packing weights: %d%% of %d MB", 100 * share, self._total / 1e6)
        if self._done >= self._total:
            self.end()

    def end(self) -> None:
        """Stops the bar and resets it, because packing starts again in memory if the disk fails."""
        if self._bar:
            self._bar.stop()
        self._done, self._bar = 0, None

    def _draw(self) -> None:
        if self._bar is None:
            console = Console(stderr=True)
            self._bar = rich.progress.Progress(console=console, redirect_stdout=False)
            self._bar.add_task("packing weights", total=self._total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=self._done)
