"""A folder that `save_pretrained` wrote, on disk or on the hub."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llmbus.backends.common.adapter_files import SavedAdapter
from llmbus.backends.common.hf_tokenizer import spec_from_hf
from llmbus.backends.common.hub import local_folder
from llmbus.backends.common.tokenizer_spec import TokenizerSpec
from llmbus.backends.common.vocabulary import load_tokenizer
from llmbus.backends.interface import NotFused
from llmbus.backends.native.families import spec_of
from llmbus.backends.native.source import Stored, check_tensors
from llmbus.backends.native.spec import ModelSpec
from llmbus.kernels.formats import FLOATS, FORMATS
from llmbus.settings import Settings

_SMALL_FILES = [
    *("config.json", "generation_config.json", "*.index.json"),
    *("tokenizer*", "*tokens*.json", "tekken.json", "vocab.*", "merges.txt", "*.jinja"),
]
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"


class Checkpoint:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = local_folder(settings.model, _SMALL_FILES)
        self._config = self._json("config.json")
        if not self._config:
            raise NotFused("it finds no config.json")
        if settings.trust_remote_code and self._config.get("auto_map"):
            raise NotFused("the model brings its own code")
        if self._config.get("quantization_config"):
            raise NotFused("the weights were quantized by another library")
        self.spec = spec_of(self._config)

        weights = self._weight_files()
        self.tensors: dict[str, Stored] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for file in weights:
            for key, stored in _list_tensors(file):
                # A model that was saved without its head has no prefix.
                name = key if key.startswith(("model.", "lm_head.")) else f"model.{key}"
                self.tensors[name], self._places[name] = stored, (file, key)
        check_tensors(self.spec, self.tensors)
        if self.spec.tied and "lm_head.weight" in self.tensors:
            self.spec = self._untied_if_trained_apart(self.spec)
        small = (file for pattern in _SMALL_FILES for file in self._folder.rglob(pattern))
        self.files = [*weights, *sorted(small)]

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        file, key = self._places[name]
        if file.suffix == ".bin":
            return _map_pickle(file)[key][rows].clone()
        with safe_open(file, "pt") as tensors:
            part: Tensor = tensors.get_slice(key)[rows]
            return part.clone()

    def tokenizer(self, adapter: SavedAdapter | None) -> TokenizerSpec:
        generation = self._json("generation_config.json") or self._config
        loaded = load_tokenizer(self._settings, adapter)
        spec = spec_from_hf(loaded, generation.get("eos_token_id"), self.spec.vocabulary)
        if spec is None:
            raise NotFused("the tokenizer needs Python code")
        return spec

    def _json(self, name: str) -> dict[str, Any]:
        file = self._folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} is not a JSON object ({error}); copy it again") from None

    def _weight_files(self) -> list[Path]:
        for whole in _WEIGHT_FILES:
            shards = self._json(f"{whole}.index.json").get("weight_map", {}).values()
            # Only their last names, so that an index cannot point out of its folder.
            names = sorted({Path(shard).name for shard in shards}) or [whole]
            folder = local_folder(self._settings.model, names)
            if shards or (folder / whole).is_file():
                return [folder / name for name in names]
        raise NotFused("it finds no weights")

    def _untied_if_trained_apart(self, spec: ModelSpec) -> ModelSpec:
        """As transformers does. Training moves every row, so the first ones tell."""
        first = slice(64)
        head = self.read("lm_head.weight", first)
        if torch.equal(head, self.read("model.embed_tokens.weight", first)):
            return spec
        return replace(spec, head=replace(spec.head, modules=(("lm_head", spec.vocabulary),)))


def _list_tensors(file: Path) -> Iterator[tuple[str, Stored]]:
    """Those in a type that the kernels know."""
    if file.suffix == ".bin":
        for key, tensor in _map_pickle(file).items():
            if tensor.dtype in FLOATS:
                yield key, Stored(FLOATS[tensor.dtype], tuple(tensor.shape))
        return
    try:
        tensors = safe_open(file, "pt")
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
