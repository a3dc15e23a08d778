"""A folder that `save_pretrained` wrote, on disk or on the hub."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from llmbus.backends.common.adapter_files import SavedAdapter
from llmbus.backends.common.hf_tokenizer import spec_from_hf
from llmbus.backends.common.hub import local_folder
from llmbus.backends.common.tokenizer_spec import TokenizerSpec
from llmbus.backends.common.vocabulary import load_tokenizer, tokenizer_files
from llmbus.backends.common.wrapped import text_name
from llmbus.backends.interface import NotFused
from llmbus.backends.native.families import spec_of
from llmbus.backends.native.families.fields import unwrap
from llmbus.backends.native.source import Stored, place_tensors
from llmbus.backends.native.spec import ModelSpec
from llmbus.kernels.formats import FLOATS, FORMATS
from llmbus.settings import Settings

_CONFIG_FILES = ["config.json", "generation_config.json"]
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
_ROWS_COMPARED_AT_ONCE = 4096
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")
_STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")


class Checkpoint:
    """Asks the hub for no file that transformers would not, so that its downloads do offline."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = local_folder(settings.model, _CONFIG_FILES)
        self._config = self._json("config.json")
        if not self._config:
            raise NotFused("it finds no config.json")
        if settings.trust_remote_code and self._config.get("auto_map"):
            raise NotFused("the model brings its own code")
        if self._config.get("quantization_config"):
            raise NotFused("the weights were quantized by another library")
        self.spec = spec_of(self._config)
        self.family = str(unwrap(self._config)[0]["model_type"])

        weights = self._weight_files()
        # For one tensor at a time: a mapping is slow to make, and what it has read stays in memory.
        self._pickled = lru_cache(1)(lambda file, key: _map_pickle(file)[key])
        self._keys: dict[str, tuple[Path, str]] = {}
        self._stored: dict[str, Stored] = {}
        self._transposed: set[str] = set()
        for file in weights:
            for key, stored in _list_tensors(file):
                name = text_name(key)
                self._keys[name], self._stored[name] = (file, key), self._upright(name, stored)
        if self.spec.tied and "lm_head.weight" in self._stored:
            self.spec = self._untied_if_trained_apart(self.spec)
        self._places = place_tensors(self.spec, self._stored, _keys_of)
        self.formats = {name: self._stored[key].format for name, (key, _) in self._places.items()}
        self.files = [*weights, self._folder / "config.json"]

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        key, first = self._places[name]
        if key == name:
            return self._read(key, rows)
        expert, row = divmod(first, self._stored[key].shape[1])
        start, stop, _ = rows.indices(self.spec.shapes[name][0])
        rows = slice(row + start, row + stop)
        if key in self._transposed:
            return self._read(key, (expert, slice(None), rows)).T.contiguous()
        return self._read(key, (expert, rows))

    def tokenizer(self, adapter: SavedAdapter | None) -> TokenizerSpec:
        generation = self._json("generation_config.json") or self._config
        loaded = load_tokenizer(self._settings, adapter)
        spec = spec_from_hf(loaded, generation.get("eos_token_id"), self.spec.vocabulary)
        if spec is None:
            raise NotFused("the tokenizer needs Python code")
        return spec

    def tokenizer_files(self) -> Sequence[Path]:
        return tokenizer_files(self._folder)

    def _read(self, name: str, index: Any) -> Tensor:
        file, key = self._keys[name]
        if file.suffix == ".bin":
            return self._pickled(file, key)[index].clone()
        with safe_open(file, "pt") as tensors:
            part: Tensor = tensors.get_slice(key)[index]
            return part.clone()

    def _upright(self, name: str, stored: Stored) -> Stored:
        """Qwen3-VL stacks its experts with their inputs first. Only the shape tells."""
        if stack := _STACK.fullmatch(name):
            experts, *sizes = stored.shape
            if sizes[-1 if stack[1] == "gate_up" else 0] != self.spec.embedding.inputs:
                self._transposed.add(name)
                return stored._replace(shape=(experts, *reversed(sizes)))
        return stored

    def _json(self, name: str) -> dict[str, Any]:
        file = self._folder / name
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
            shards = {
                Path(shard).name for shard in self._json(index).get("weight_map", {}).values()
            }
            if names := sorted(shards):
                folder = local_folder(model, names)
                return [folder / name for name in names]
        raise NotFused("it finds no weights")

    def _untied_if_trained_apart(self, spec: ModelSpec) -> ModelSpec:
        """As transformers does."""
        step, names = _ROWS_COMPARED_AT_ONCE, ("lm_head.weight", "model.embed_tokens.weight")
        if names[1] not in self._stored:
            return spec
        parts = (slice(first, first + step) for first in range(0, spec.vocabulary, step))
        if all(torch.equal(*(self._read(name, rows) for name in names)) for rows in parts):
            return spec
        return replace(spec, head=replace(spec.head, modules=(("lm_head", spec.vocabulary),)))


def _keys_of(name: str) -> Iterator[str]:
    """Experts are saved one by one, or stacked."""
    yield name
    if expert := _EXPERT.fullmatch(name):
        yield f"{expert[1]}.{'down' if expert[2] in ('down_proj', 'w2') else 'gate_up'}_proj"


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
