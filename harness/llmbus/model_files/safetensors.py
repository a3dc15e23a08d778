"""Reads the config and tensors that `save_pretrained` wrote, for the native back end."""

from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llmbus.kernels.formats import FLOATS, Format, Quantized
from llmbus.model_files.file_watch import FileWatch
from llmbus.model_files.hub import has_file, local_folder, read_json
from llmbus.model_files.quantized.layouts import Layout, TensorHeader
from llmbus.model_files.quantized.matrices import find_matrices, rounds_activations
from llmbus.model_files.quantized.schemes import scheme_of
from llmbus.model_files.quantized.stated import (
    MODELOPT_FILE,
    stated_quantization,
    without_quantization,
)
from llmbus.model_files.tensor_names import first_unknown
from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import shorten
from llmbus.settings import ModelSettings

CONFIG_FILES = ["config.json", "generation_config.json", MODELOPT_FILE]
MAX_HEADER_BYTES = 100_000_000  # as in the safetensors package
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_MOST_PARTS = 4  # of a quantized matrix: its codes, scales, zero points and order


class TensorInfo(NamedTuple):
    format: Format
    shape: tuple[int, ...]


class _Place(NamedTuple):
    """Where a tensor lies. In a PyTorch file, its key alone says that."""

    file: Path
    key: str
    offset: int = 0
    size: int = 0


class _Entry(msgspec.Struct, gc=False):
    """An entry of a safetensors file's header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_ENTRY = msgspec.json.Decoder(_Entry)


class CheckpointFiles:
    """A checkpoint's safetensors or PyTorch files, on disk or on the hub.

    A quantized checkpoint is presented as the model that it was made from: its config says nothing
    of the quantization, and the several tensors of a matrix are one, in a quantized format.

    It asks the hub for no file that transformers would not, so a model that transformers has
    downloaded also loads offline.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.folder = self._fetch(CONFIG_FILES)
        self.files = [self.folder / "config.json"]
        self._watch = FileWatch(self.files)
        config = self.json("config.json")
        if not config:
            raise NotFused("it finds no config.json")
        if settings.trust_remote_code and config.get("auto_map"):
            raise NotFused("the model brings its own code")
        stated = stated_quantization(config, settings.model, settings.revision)
        self.scheme = scheme_of(stated) if stated else None
        self.config = without_quantization(config)
        self._places: dict[str, _Place] = {}
        self._headers: dict[str, TensorHeader] = {}
        self._quantized: dict[str, Layout] = {}
        # Only one matrix's mappings are kept: a mapping is slow to make, but whatever has been read
        # through it stays in memory.
        kept = lru_cache(_MOST_PARTS if self.scheme else 1)
        self._pickled = kept(lambda file, key: _map_pickle(file)[key])

    def open(self, rename: Callable[[str], str]) -> dict[str, TensorInfo]:
        """Fetches the weights, and lists them under the names that `read` then takes."""
        weights = self._weight_files()
        self._watch.check()
        self.files[:0] = weights
        self._watch = FileWatch(self.files)
        for file in weights:
            for place, header in _list_tensors(file):
                name = rename(place.key)
                self._places[name], self._headers[name] = place, header
        found = {
            name: TensorInfo(FLOATS[dtype], shape)
            for name, (dtype, shape) in self._headers.items()
            if dtype in FLOATS
        }
        if self.scheme:
            self._quantized = find_matrices(self.scheme, self.config, self._headers, self._mapped)
        return found | {name: TensorInfo(m.format, m.shape) for name, m in self._quantized.items()}

    def refuse_the_rest(self, read: Collection[str]) -> None:
        """Raises NotFused if a tensor outside `read` might change what the model computes."""
        unread = self._places.keys() - read
        if self.scheme:
            for name in self._quantized.keys() & read:
                unread -= self._quantized[name].parts.taken
                # AutoGPTQ gives every module a bias, which is zero where the model has none.
                bias = f"{name.removesuffix('weight')}bias"
                if bias in unread and self._holds_zeros(bias):
                    unread.remove(bias)
            unread = {name for name in unread if not rounds_activations(name)}
        if unknown := first_unknown(unread, read):
            raise NotFused(f"it does not know the tensor {shorten(self._places[unknown].key, 200)}")

    def read(self, name: str, index: Any) -> Tensor | Quantized:
        """Returns a copy of `tensor[index]`, and raises FilesChanged if its file has changed.

        A quantized matrix takes a slice of rows, and a stack of them an expert and such a slice.
        """
        matrix = self._quantized.get(name)
        try:
            return matrix.read(index) if matrix else self._mapped(name)[index].clone()
        finally:
            parts = matrix.parts.taken if matrix else [name]
            self._watch.check(*{self._places[part].file for part in parts})

    def read_floats(self, name: str, index: Any) -> Tensor:
        """Reads as `read` does, but gives a quantized matrix's values."""
        part = self.read(name, index)
        if isinstance(part, Tensor):
            return part
        return part.values()[:, : self._quantized[name].shape[-1]]

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self._settings.model, name, self._settings.revision)

    def _holds_zeros(self, name: str) -> bool:
        return self._headers[name].dtype in FLOATS and not self.read_floats(name, ...).any()

    def _mapped(self, name: str) -> Tensor:
        """Maps one tensor. `safe_open` would parse the file's whole header again for each."""
        (file, key, offset, size), (dtype, shape) = self._places[name], self._headers[name]
        if file.suffix == ".bin":
            return self._pickled(file, key)
        assert dtype is not None
        raw = np.memmap(file, np.uint8, "c", offset, size)
        return torch.from_numpy(raw).view(dtype).view(shape)

    def _fetch(self, names: list[str]) -> Path:
        return local_folder(self._settings.model, names, self._settings.revision)

    def _weight_files(self) -> list[Path]:
        if not (names := weight_names(self._settings.model, self._settings.revision)):
            raise NotFused("it finds no weights")
        folder = self._fetch(names)
        return [folder / name for name in names]


def weight_names(model: str, revision: str | None) -> list[str]:
    """Names a checkpoint's weight files, and prefers a whole file to shards, as transformers does.

    Saving a model whole leaves the index of its old shards behind.
    """
    for whole in _WEIGHT_FILES:
        if has_file(model, whole, revision):
            return [whole]
        index = read_json(model, f"{whole}.index.json", revision)
        # Only the files' base names count, so that an index cannot point out of its folder.
        if shards := {Path(shard).name for shard in set(index.get("weight_map", {}).values())}:
            return sorted(shards)
    return []


def _list_tensors(file: Path) -> Iterator[tuple[_Place, TensorHeader]]:
    if file.suffix == ".bin":
        for key, tensor in _map_pickle(file).items():
            yield _Place(file, key), TensorHeader(tensor.dtype, tuple(tensor.shape))
        return
    try:
        safe_open(file, "pt")  # It checks the header against the file, but tells no offsets.
    except SafetensorError as error:
        raise ValueError(f"{file.name} is cut short or damaged ({error}); copy it again") from None
    with file.open("rb") as content:
        length = min(int.from_bytes(content.read(8), "little"), MAX_HEADER_BYTES)
        entries = msgspec.json.decode(content.read(length), type=dict[str, msgspec.Raw])
    entries.pop("__metadata__", None)
    for key, raw in entries.items():
        entry = _ENTRY.decode(raw)
        start, end = entry.data_offsets
        place = _Place(file, key, 8 + length + start, end - start)
        yield place, TensorHeader(_DTYPES.get(entry.dtype), entry.shape)


def _map_pickle(file: Path) -> dict[str, Tensor]:
    try:
        return dict(torch.load(file, map_location="cpu", mmap=True, weights_only=True))
    except RuntimeError:
        raise NotFused(f"it cannot map {file.name}") from None
