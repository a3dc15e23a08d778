"""Reads a GGUF file for the fused decoder."""

import math
import re
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace
from torch import Tensor

from llmbus.backends.native.families import spec_of_gguf
from llmbus.backends.native.source import TensorSource, locate_rows, place_tensors
from llmbus.backends.native.spec import WeightsSpec
from llmbus.kernels.formats import Quantized
from llmbus.model_files import generation_config
from llmbus.model_files.adapters.peft_files import PeftAdapter
from llmbus.model_files.file_watch import FileWatch
from llmbus.model_files.gguf.file import read_gguf
from llmbus.model_files.gguf.metadata import GgufMetadata
from llmbus.model_files.gguf.paths import part_names
from llmbus.model_files.gguf.tensors import FORMAT_OF_TYPE, read_rows
from llmbus.model_files.safetensors import TensorInfo
from llmbus.model_files.tokenizer.from_gguf import spec_from_gguf
from llmbus.model_files.tokenizer.from_transformers import spec_from_hf
from llmbus.model_files.tokenizer.loading import read_tokenizer
from llmbus.model_files.tokenizer.spec import TokenizerSpec
from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import shorten

_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_EXPERT = re.compile(r"(?<=experts)\.\d+")


class GgufSource:
    """A `DecoderSource` that presents a GGUF file as the checkpoint that it was converted from."""

    def __init__(self, path: Path) -> None:
        self._watch = FileWatch(map(path.with_name, {path.name, *part_names(path.name)}))
        self._file = file = read_gguf(path)
        self.files = file.paths
        for name, tensor in file.tensors.items():
            if tensor.type not in FORMAT_OF_TYPE:
                raise NotFused(f"it lacks the type {tensor.type}, which {shorten(name)} has")
        header = GgufMetadata(file)
        self.spec, self._kind = spec_of_gguf(header)
        self.family = header.architecture

        stored = {
            name: TensorInfo(FORMAT_OF_TYPE[t.type], t.shape) for name, t in header.tensors.items()
        }
        self._places = place_tensors(self.spec, stored, self._keys_of)
        header.refuse_the_rest(used={key for key, _ in self._places.values()})
        self.formats = {name: stored[key].format for name, (key, _) in self._places.items()}
        self._offsets = {vector.name: vector.offset for vector in self.spec.vectors}
        # the head size of each module whose rows the converter permuted for RoPE
        self._interleaved = {
            module: attention.head_dim
            for attention in (self.spec.attentions if self._kind.GGUF_INTERLEAVES else ())
            for module, _ in attention.qkv.modules[:2]
        }

    def read(self, name: str, rows: slice = slice(None)) -> Tensor | Quantized:
        (key, first), shape = self._places[name], self.spec.shapes[name]
        order, length = locate_rows(self.spec, self._places, name)
        if head_dim := self._interleaved.get(name.rpartition(".")[0]):
            order = order.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).flatten()
        tensor = self._file.tensors[key]
        whole = slice(first, first + length * math.prod(shape[1:]) // tensor.shape[-1])
        values = read_rows(tensor, whole if name in self._offsets else first + order[rows])
        self._watch.check(tensor.path)
        if name not in self._offsets:
            return values
        assert isinstance(values, Tensor)  # `place_tensors` refuses quantized vectors.
        values = values.float().reshape(length, *shape[1:])[order[rows]]
        # The converter has already applied -exp() to A_log and added a norm's offset. Undo that.
        return (-values).log() if name.endswith(".A_log") else values - self._offsets[name]

    def part(self, spec: WeightsSpec) -> TensorSource:
        tensors = self._file.tensors
        stored = {name: TensorInfo(FORMAT_OF_TYPE[t.type], t.shape) for name, t in tensors.items()}
        places = place_tensors(spec, stored, self._keys_of)
        part: Any = copy(self)
        part.spec, part._places = spec, places
        part.formats = {name: stored[key].format for name, (key, _) in places.items()}
        part._offsets = {vector.name: vector.offset for vector in spec.vectors}
        return cast(TensorSource, part)

    def tokenizer(self, adapter: PeftAdapter | None) -> TokenizerSpec:
        """Returns the file's tokenizer. An adapter may change its chat template and end tokens."""
        self._watch.check()
        spec = spec_from_gguf(self._file.metadata)
        brought = adapter and read_tokenizer(str(adapter.folder), trust_remote_code=False)
        if not (trained_with := brought and spec_from_hf(brought)):
            return spec
        return replace(
            spec,
            chat_templates=trained_with.chat_templates or spec.chat_templates,
            template_variables=spec.template_variables | trained_with.template_variables,
            eos_ids=sorted({*spec.eos_ids, *trained_with.eos_ids}),
        )

    def tokenizer_files(self) -> Sequence[Path]:
        return self.files

    def auto_tokenizer(self, adapter: PeftAdapter | None) -> None:
        """Returns None, because a GGUF file's token ids never come from AutoTokenizer."""

    def suppressed_ids(self, size: int) -> frozenset[int]:
        return generation_config.suppressed_in_metadata(self._file.metadata, size)

    def _keys_of(self, name: str) -> list[str]:
        """Returns the names that a GGUF file may have for the checkpoint's tensor `name`."""
        prefix = ""
        if layer := _IN_A_LAYER.fullmatch(name):
            prefix, name = f"blk.{layer[1]}.", _EXPERT.sub("", layer[2])
        module, _, kind = name.rpartition(".")
        names = self._kind.GGUF_NAMES
        if name in names:
            return [prefix + names[name]]
        return [f"{prefix}{each}.{kind}" for each in names.get(module, "").split()]
