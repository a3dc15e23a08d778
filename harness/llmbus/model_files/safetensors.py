"""Reads the config and tensors that `save_pretrained` wrote, for the native back end."""

from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llmbus.kernels.formats import FLOATS, FORMATS, Format
from llmbus.model_files.file_watch import FileWatch
from llmbus.model_files.hub import has_file, local_folder, read_json
from llmbus.model_files.tensor_names import first_unknown
from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import shorten
from llmbus.settings import ModelSettings

CONFIG_FILES = ["config.json", "generation_config.json"]
MAX_HEADER_BYTES = 100_000_000  # as in the safetensors package
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"


class TensorInfo(NamedTuple):
    format: Format
    shape: tuple[int, ...]


class CheckpointFiles:
    """A checkpoint's safetensors or PyTorch files, on disk or on the hub.

    It asks the hub for no file that transformers would not, so a model that transformers has
    downloaded also loads offline.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.folder = self._fetch(CONFIG_FILES)
        self.files = [self.folder / "config.json"]
        self._watch = FileWatch(self.files)
        self.config = self.json("config.json")
        if not self.config:
            raise NotFused("it finds no config.json")
        if settings.trust_remote_code and self.config.get("auto_map"):
            raise NotFused("the model brings its own code")
        if self.config.get("quantization_config"):
            raise NotFused("the weights were quantized by another library")
        self._keys: dict[str, tuple[Path, str]] = {}
        # Only one tensor's mapping is kept: a mapping is slow to make, but whatever has been read
        # through it stays in memory.
        self._pickled = lru_cache(1)(lambda file, key: _map_pickle(file)[key])

    def open(self, rename: Callable[[str], str]) -> dict[str, TensorInfo]:
        """Fetches the weights, and lists them under the names that `read` then takes."""
        weights, found = self._weight_files(), {}
        self._watch.check()
        self.files[:0] = weights
        self._watch = FileWatch(self.files)
        for file in weights:
            for key, stored in _list_tensors(file):
                self._keys[name := rename(key)] = file, key
                if stored:
                    found[name] = stored
        return found

    def refuse_the_rest(self, read: Collection[str]) -> None:
        """Raises NotFused if a tensor outside `read` might change what the model computes."""
        if unknown := first_unknown(self._keys.keys() - read, read):
            raise NotFused(f"it does not know the tensor {shorten(self._keys[unknown][1], 200)}")

    def read(self, name: str, index: Any) -> Tensor:
        """Returns a copy of `tensor[index]`, and raises FilesChanged if its file has changed."""
        file, key = self._keys[name]
        try:
            if file.suffix == ".bin":
                return self._pickled(file, key)[index].clone()
            with safe_open(file, "pt") as tensors:
                part: Tensor = tensors.get_slice(key)[index]
                return part.clone()
        finally:
            self._watch.check(file)

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self._settings.model, name, self._settings.revision)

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


def _list_tensors(file: Path) -> Iterator[tuple[str, TensorInfo | None]]:
    """Yields each tensor's name with its format and shape, or with None if no kernel reads it."""
    if file.suffix == ".bin":
        for key, tensor in _map_pickle(file).items():
            floats = FLOATS.get(tensor.dtype)
            yield key, TensorInfo(floats, tuple(tensor.shape)) if floats else None
        return
    try:
        tensors: Any = safe_open(file, "pt")
    except SafetensorError as error:
        raise ValueError(f"{file.name} is cut short or damaged ({error}); copy it again") from None
    with tensors:
        for key in tensors.offset_keys():
            tensor = tensors.get_slice(key)
            format = FORMATS.get(tensor.get_dtype())
            yield key, TensorInfo(format, tuple(tensor.get_shape())) if format else None


def _map_pickle(file: Path) -> dict[str, Tensor]:
    try:
        return dict(torch.load(file, map_location="cpu", mmap=True, weights_only=True))
    except RuntimeError:
        raise NotFused(f"it cannot map {file.name}") from None
