"""A decoder that `save_pretrained` wrote."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from llmbus.backends.common.adapter_files import SavedAdapter
from llmbus.backends.common.hf_tokenizer import spec_from_hf
from llmbus.backends.common.tokenizer_spec import TokenizerSpec
from llmbus.backends.common.vocabulary import load_tokenizer, tokenizer_files
from llmbus.backends.common.wrapped import text_name
from llmbus.backends.interface import NotFused
from llmbus.backends.native.families import spec_of
from llmbus.backends.native.families.fields import unwrap
from llmbus.backends.native.saved import SavedModel
from llmbus.backends.native.source import Stored, place_tensors
from llmbus.backends.native.spec import ModelSpec
from llmbus.settings import ModelSettings

_ROWS_COMPARED_AT_ONCE = 4096
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")
_STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")


class Checkpoint:
    def __init__(self, settings: ModelSettings, *, headless: bool = False) -> None:
        """A `headless` one needs no weights for logits."""
        self._settings = settings
        self._saved = saved = SavedModel(settings)
        self._read = saved.read
        self.spec = spec_of(saved.config)
        self.family = str(unwrap(saved.config)[0]["model_type"])
        self._transposed: set[str] = set()
        found = saved.open(text_name)
        self._stored = {name: self._upright(name, stored) for name, stored in found.items()}
        if headless:
            tied = replace(self.spec.head, modules=self.spec.embedding.modules)
            self.spec = replace(self.spec, head=tied)
        elif self.spec.tied and "lm_head.weight" in self._stored:
            self.spec = self._untied_if_trained_apart(self.spec)
        self._places = place_tensors(self.spec, self._stored, _keys_of)
        self.formats = {name: self._stored[key].format for name, (key, _) in self._places.items()}
        self.files = saved.files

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
        generation = self._saved.json("generation_config.json") or self._saved.config
        loaded = load_tokenizer(self._settings, adapter)
        spec = spec_from_hf(loaded, generation.get("eos_token_id"), self.spec.vocabulary)
        if spec is None:
            raise NotFused("the tokenizer needs Python code")
        return spec

    def tokenizer_files(self) -> Sequence[Path]:
        return tokenizer_files(self._saved.folder)

    def _upright(self, name: str, stored: Stored) -> Stored:
        """Qwen3-VL stacks its experts with their inputs first. Only the shape tells."""
        if stack := _STACK.fullmatch(name):
            experts, *sizes = stored.shape
            if sizes[-1 if stack[1] == "gate_up" else 0] != self.spec.embedding.inputs:
                self._transposed.add(name)
                return stored._replace(shape=(experts, *reversed(sizes)))
        return stored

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
