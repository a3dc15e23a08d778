"""Reads a Hugging Face checkpoint, as `save_pretrained` writes it, for the fused decoder."""

import re
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from llmbus.backends.native.families import spec_of
from llmbus.backends.native.families.fields import unwrap
from llmbus.backends.native.source import TensorSource, place_tensors
from llmbus.backends.native.spec import ModelSpec, WeightsSpec
from llmbus.model_files import generation_config
from llmbus.model_files.adapters.peft_files import PeftAdapter
from llmbus.model_files.generation_config import end_ids
from llmbus.model_files.safetensors import CheckpointFiles, TensorInfo
from llmbus.model_files.tensor_names import text_name
from llmbus.model_files.tokenizer.from_transformers import spec_from_hf
from llmbus.model_files.tokenizer.loading import auto_tokenizer, load_tokenizer, tokenizer_files
from llmbus.model_files.tokenizer.spec import TokenizerSpec
from llmbus.protocol.errors import NotFused
from llmbus.settings import ModelSettings
from llmbus.text.codec import Tokenizer

_ROWS_COMPARED_AT_ONCE = 4096
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")
_STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")


class SafetensorsSource:
    """A `DecoderSource` for a checkpoint in safetensors files."""

    def __init__(self, settings: ModelSettings, *, headless: bool = False) -> None:
        """With `headless`, the model is used only to embed, and needs no weights for logits."""
        self._settings = settings
        self.checkpoint = checkpoint = CheckpointFiles(settings)
        self._read = checkpoint.read
        self.spec = spec_of(checkpoint.config)
        self.family = str(unwrap(checkpoint.config)[0]["model_type"])
        self._transposed: set[str] = set()
        found = checkpoint.open(text_name)
        self.stored = {name: self._outputs_first(name, stored) for name, stored in found.items()}
        if headless:
            tied = replace(self.spec.head, modules=self.spec.embedding.modules)
            self.spec = replace(self.spec, head=tied)
        elif self.spec.tied and "lm_head.weight" in self.stored:
            self.spec = self._untie_if_different(self.spec)
        self._places = place_tensors(self.spec, self.stored, _keys_of)
        read = {key for key, _ in self._places.values()} | set(_unused_kv_weights(self.spec))
        checkpoint.refuse_the_rest(read if headless else read | {"lm_head.weight"})
        self.formats = {name: self.stored[key].format for name, (key, _) in self._places.items()}
        self.files = checkpoint.files

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        key, first = self._places[name]
        if key == name:
            return self._read(key, rows)
        expert, row = divmod(first, self.stored[key].shape[1])
        start, stop, _ = rows.indices(self.spec.shapes[name][0])
        rows = slice(row + start, row + stop)
        if key in self._transposed:
            return self._read(key, (expert, slice(None), rows)).T.contiguous()
        return self._read(key, (expert, rows))

    def part(self, spec: WeightsSpec) -> TensorSource:
        places = place_tensors(spec, self.stored, _keys_of)
        part: Any = copy(self)
        part.spec, part._places = spec, places
        part.formats = {name: self.stored[key].format for name, (key, _) in places.items()}
        return cast(TensorSource, part)

    def tokenizer(self, adapter: PeftAdapter | None) -> TokenizerSpec:
        loaded, read_json = load_tokenizer(self._settings, adapter), self.checkpoint.json
        ends = end_ids(read_json("generation_config.json"), read_json("config.json"), loaded)
        spec = spec_from_hf(loaded, ends, self.spec.vocabulary)
        if spec is None:
            raise NotFused("the tokenizer needs Python code")
        return spec

    def tokenizer_files(self) -> Sequence[Path]:
        return tokenizer_files(self.checkpoint.folder)

    def auto_tokenizer(self, adapter: PeftAdapter | None) -> Callable[[], Tokenizer]:
        generation = self.checkpoint.json("generation_config.json") or self.checkpoint.config
        ends = generation.get("eos_token_id")
        return partial(auto_tokenizer, self._settings, adapter, ends, self.spec.vocabulary)

    def suppressed_ids(self, size: int) -> frozenset[int]:
        settings = self._settings
        return generation_config.suppressed_in_checkpoint(settings.model, settings.revision, size)

    def _outputs_first(self, name: str, stored: TensorInfo) -> TensorInfo:
        """Gives a stack of experts the shape [experts, outputs, inputs].

        Qwen3-VL stores its stacks with the inputs first, and only the shape shows that.
        """
        if stack := _STACK.fullmatch(name):
            experts, *sizes = stored.shape
            if sizes[-1 if stack[1] == "gate_up" else 0] != self.spec.embedding.inputs:
                self._transposed.add(name)
                return stored._replace(shape=(experts, *reversed(sizes)))
        return stored

    def _untie_if_different(self, spec: ModelSpec) -> ModelSpec:
        """Uses a stored head that differs from its tied embedding, as transformers does."""
        stride, names = _ROWS_COMPARED_AT_ONCE, ("lm_head.weight", "model.embed_tokens.weight")
        if names[1] not in self.stored:
            return spec
        parts = (slice(first, first + stride) for first in range(0, spec.vocabulary, stride))
        if all(torch.equal(*(self._read(name, rows) for name in names)) for rows in parts):
            return spec
        return replace(spec, head=replace(spec.head, modules=(("lm_head", spec.vocabulary),)))


def _unused_kv_weights(spec: ModelSpec) -> Iterator[str]:
    """Names the K and V weights that may be saved for layers that read another's KV cache."""
    for attention in spec.attentions:
        if attention.kv_source_layer is not None:
            module = attention.out.modules[0][0].rpartition(".")[0]
            yield from (f"{module}.{part}.weight" for part in ("k_proj", "v_proj", "k_norm"))


def _keys_of(name: str) -> Iterator[str]:
    """Yields the names that a tensor may be stored under. Experts are saved singly or stacked."""
    yield name
    if expert := _EXPERT.fullmatch(name):
        yield f"{expert[1]}.{'down' if expert[2] in ('down_proj', 'w2') else 'gate_up'}_proj"
