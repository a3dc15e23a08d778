"""A folder that `save_pretrained` wrote, on disk or on the hub: its config and its tensors."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llmbus.backends.common.hub import local_folder
from llmbus.backends.interface import NotFused
from llmbus.backends.native.source import Stored
from llmbus.kernels.formats import FLOATS, FORMATS
from llmbus.settings import ModelSettings

_CONFIG_FILES = ["config.json", "generation_config.json"]
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"


class SavedModel:
    """Asks the hub for no file that transformers would not, so that its downloads do offline."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.folder = local_folder(settings.model, _CONFIG_FILES)
        self.config = self.json("config.json")
        if not self.config:
            raise NotFused("it finds no config.json")
        if settings.trust_remote_code and self.config.get("auto_map"):
            raise NotFused("the model brings its own code")
        if self.config.get("quantization_config"):
            raise NotFused("the weights were quantized by another library")
        self.files = [self.folder / "config.json"]
        self._keys: dict[str, tuple[Path, str]] = {}
        # For one tensor at a time: a mapping is slow to make, and what it has read stays in memory.
        self._pickled = lru_cache(1)(lambda file, key: _map_pickle(file)[key])

    def open(self, rename: Callable[[str], str]) -> dict[str, Stored]:
        """Fetches the weights, and lists them under the names that `read` then takes."""
        weights, found = self._weight_files(), {}
        self.files[:0] = weights
        for file in weights:
            for key, stored in _list_tensors(file):
                name = rename(key)
                self._keys[name], found[name] = (file, key), stored
        return found

    def read(self, name: str, index: Any) -> Tensor:
        file, key = self._keys[name]
        if file.suffix == ".bin":
            return self._pickled(file, key)[index].clone()
        with safe_open(file, "pt") as tensors:
            part: Tensor = tensors.get_slice(key)[index]
            return part.clone()

    def json(self, name: str) -> dict[str, Any]:
        file = self.folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} is not a JSON object ({error}); copy it again") from None

    def _weight_files(self) -> list[Path]:
        """In transformers' order: saving a model whole leaves the index of its old shards."""
        model = self._settings.model
        for whole in _WEIGHT_FILES:
            if (file := local_folder(model, [whole]) / whole).is_file():
                return [file]
            local_folder(model, [index := f"{whole}.index.json"])
            # Only their last names, so that an index cannot point out of its folder.
            shards = {Path(shard).name for shard in self.json(index).get("weight_map", {}).values()}
            if names := sorted(shards):
                folder = local_folder(model, names)
                return [folder / name for name in names]
        raise NotFused("it finds no weights")


def _list_tensors(file: Path) -> Iterator[tuple[str, Stored]]:
    """Those in a type that the kernels know."""
    if file.suffix == ".bin":
        for key, tensor in _map_pickle(file).items():
            if tensor.dtype in FLOATS:
                yield key, Stored(FLOATS[tensor.dtype], tuple(tensor.shape))
        return
    try:
        tensors: Any = safe_open(file, "pt")
    except SafetensorError as error:
        raise ValueError(f"{file.name} is cut short or damaged ({error}); copy it again") from None
    with tensors:
        for key in tensors.offset_keys():
            tensor = tensors.get_slice(key)
            if format := FORMATS.get(tensor.get_dtype()):
                yield key, Stored(format, tuple(tensor.get_shape()))


def _map_pickle(file: Path) -> dict[str, Tensor]:
    try:
        return dict(torch.load(file, map_location="cpu", mmap=True, weights_only=True))
    except RuntimeError:
        raise NotFused(f"it cannot map {file.name}") from None
