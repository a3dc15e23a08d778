"""Reads a Hugging Face checkpoint, as `save_pretrained` writes it, for the fused decoder."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmbus.backends.native.families import FAMILIES, spec_of
from llmbus.backends.native.families.fields import unwrap
from llmbus.backends.native.source import TensorSource, locate_rows, place_tensors
from llmbus.backends.native.spec import ExpertsSpec, ModelSpec, WeightsSpec
from llmbus.kernels.formats import FloatFormat, Quantized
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
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.(weight|bias)")
_STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")
# These end Granite's names in transformers 5, and the names that it is published with.
_PUBLISHED_AS = {
    "_moe.router.weight": "_moe.router.layer.weight",
    "_moe.experts.gate_up_proj": "_moe.input_linear.weight",
    "_moe.experts.down_proj": "_moe.output_linear.weight",
}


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

    def read(self, name: str, rows: slice = slice(None)) -> Tensor | Quantized:
        key, first = self._places[name]
        if key == name:
            return self._read(key, rows)
        wanted = locate_rows(self.spec, self._places, name)[0][rows]
        start, stop = int(wanted[0]), int(wanted[-1]) + 1
        found = self._read_span(name, key, first, start, stop)
        return found if len(wanted) == stop - start else _select(found, wanted - start)

    def _read_span(
        self, name: str, key: str, first: int, start: int, stop: int
    ) -> Tensor | Quantized:
        """Reads adjacent rows from a tensor's place, which may be within a stack of experts."""
        shape = self.stored[key].shape
        if len(shape) == len(self.spec.shapes[name]):
            return self._read(key, slice(start, stop))
        expert, row = divmod(first, math.prod(shape[1:-1]))
        rows = slice(row + start, row + stop)
        if key in self._transposed:
            return self.checkpoint.read_floats(key, (expert, slice(None), rows)).T.contiguous()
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

        Qwen3-VL stores its stacks with the inputs first, and only the shape shows that. gpt-oss
        does so unless they are quantized, and its stacks may be square.
        """
        if stack := _STACK.fullmatch(name):
            experts, *sizes = stored.shape
            family, _ = FAMILIES[self.family]
            mixtures = (e.mlp for e in self.spec.layers if isinstance(e.mlp, ExpertsSpec))
            width = next((each.experts[0].gate_up.inputs for each in mixtures), None)
            is_known = family.STACKS_INPUTS_FIRST and isinstance(stored.format, FloatFormat)
            if is_known or sizes[-1 if stack[1] == "gate_up" else 0] != width:
                self._transposed.add(name)
                return stored._replace(shape=(experts, *reversed(sizes)))
        return stored

    def _untie_if_different(self, spec: ModelSpec) -> ModelSpec:
        """Uses a stored head that differs from its tied embedding, as transformers does."""
        stride = _ROWS_COMPARED_AT_ONCE
        names = "lm_head.weight", f"{spec.embedding.modules[0][0]}.weight"
        if names[1] not in self.stored:
            return spec
        parts = (slice(first, first + stride) for first in range(0, spec.vocabulary, stride))
        read = self.checkpoint.read_floats
        if all(torch.equal(*(read(name, rows) for name in names)) for rows in parts):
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
    keys = [name]
    if expert := _EXPERT.fullmatch(name):
        stack = f"{expert[1]}.{'down' if expert[2] in ('down_proj', 'w2') else 'gate_up'}_proj"
        keys += [f"{stack}_bias"] if expert[3] == "bias" else [stack, f"{expert[1]}.{expert[2]}"]
    for key in keys:
        yield key
        yield from (key.replace(a, b) for a, b in _PUBLISHED_AS.items() if key.endswith(a))


def _select(weights: Tensor | Quantized, rows: NDArray[np.int64]) -> Tensor | Quantized:
    if isinstance(weights, Tensor):
        return weights[rows]
    tensors = {name: each[rows] for name, each in vars(weights).items() if isinstance(each, Tensor)}
    return replace(weights, **tensors)  # type: ignore[arg-type]
