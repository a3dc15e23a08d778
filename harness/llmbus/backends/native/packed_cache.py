"""Gives a source's packed matrices and its tokenizer, from the disk cache where that has them."""

import importlib.metadata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from itertools import accumulate
from pathlib import Path

import msgspec
import torch
import xxhash
from torch import Tensor

from llmbus.backends.native.lora import Lora
from llmbus.backends.native.packing import MatrixRecipe, Packer
from llmbus.backends.native.source import DecoderSource, TensorSource
from llmbus.backends.native.spec import LinearSpec
from llmbus.kernels.formats import Matrix
from llmbus.kernels.memory import reserve
from llmbus.model_files.adapters.peft_files import PeftAdapter
from llmbus.model_files.disk_cache import DiskCache
from llmbus.model_files.file_watch import FileWatch
from llmbus.model_files.tokenizer.loading import tokenizer_files
from llmbus.model_files.tokenizer.spec import TokenizerSpec

# Gives the packed matrices of a linear operation.
Matrices = Callable[[LinearSpec], list[Matrix]]


def load_tokenizer(
    source: DecoderSource, adapter: PeftAdapter | None, disk: DiskCache | None
) -> TokenizerSpec:
    """Returns the tokenizer's spec. It is cached because making it imports transformers, slowly."""
    if disk is None:
        return source.tokenizer(adapter)
    name = f"tokenizer {source.files[0].resolve()} {adapter and adapter.folder.resolve()}"

    def files() -> list[Path]:
        return [*source.tokenizer_files(), *(tokenizer_files(adapter.folder) if adapter else ())]

    def version() -> str:
        return _version(files()) + importlib.metadata.version("transformers")

    watch = FileWatch(files())
    if cached := disk.get(name, version()):
        return msgspec.msgpack.decode(cached, type=TokenizerSpec)
    made = source.tokenizer(adapter)
    encoded, made_from = memoryview(msgspec.msgpack.encode(made)), version()
    watch.check()  # Otherwise the old tokenizer could be cached as that of new files.
    disk.put(name, made_from, len(encoded), [encoded])
    return made


def pack_all(
    source: TensorSource,
    packer: Packer,
    merged: Lora | None,
    disk: DiskCache | None,
    part: str = "weights",
) -> Matrices:
    """Packs all the matrices into one buffer, for kernels that read them in place.

    The buffer is a mapped file in the disk cache if possible, and plain memory otherwise. `part`
    tells a tower from the decoder in the same files.
    """
    stream = partial(packer.stream, packer.recipes, merged)
    cached = None
    if disk:
        formats = sorted({recipe.format.name for recipe in packer.recipes})
        name = f"{part} {source.files[0].resolve()} {formats} {merged and merged.digest}"
        version = _version(source.files) + repr(packer.recipes)
        with closing(stream()) as packed:  # A write that fails leaves the stream unfinished.
            content = (rows.numpy().data for rows in packed)
            cached = disk.get(name, version) or disk.put(name, version, packer.size, content)
    if cached:
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            memory = torch.frombuffer(cached, dtype=torch.uint8)
    else:
        memory = _concatenated(stream(), packer.size)
    starts = accumulate((recipe.size for recipe in packer.recipes), initial=0)
    places = dict(zip(packer.recipes, starts, strict=False))
    return _matrices(packer, lambda recipe: memory[places[recipe] :][: recipe.size])


def pack_on_demand(packer: Packer, merged: Lora | None) -> Matrices:
    """Packs each matrix when it is asked for, for kernels that make a copy of their own."""
    return _matrices(
        packer, lambda recipe: _concatenated(packer.stream([recipe], merged), recipe.size)
    )


def _matrices(packer: Packer, panels: Callable[[MatrixRecipe], Tensor]) -> Matrices:
    recipes = defaultdict(list)
    for recipe in packer.recipes:
        recipes[recipe.linear].append(recipe)
    return lambda linear: [
        Matrix(recipe.format, recipe.outputs, linear.inputs, panels(recipe))
        for recipe in recipes[linear]
    ]


def _concatenated(parts: Iterable[Tensor], size: int) -> Tensor:
    memory, end = torch.from_numpy(reserve(size, huge=True)), 0
    for part in parts:
        memory[end : end + len(part)] = part
        end += len(part)
    return memory


def _version(files: Iterable[Path]) -> str:
    """Returns a key that changes with any of the files, and with the code that packs them."""
    package = Path(__file__).parents[2]
    code = xxhash.xxh3_64()
    for folder in "kernels", "backends/native", "model_files", "execution":
        for module in sorted((package / folder).rglob("*.py")):
            code.update(module.read_bytes())
    stats = [(file.name, file.stat()) for file in files]
    return code.hexdigest() + repr([(n, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats])
