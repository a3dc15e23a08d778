"""A GGUF file, presented as the checkpoint that it was converted from."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from llmbus.backends.common.adapter_files import SavedAdapter
from llmbus.backends.common.hf_tokenizer import spec_from_hf
from llmbus.backends.common.tokenizer_spec import TokenizerSpec
from llmbus.backends.common.vocabulary import read_tokenizer
from llmbus.backends.interface import NotFused
from llmbus.backends.native.families import family_of, spec_of
from llmbus.backends.native.gguf_blocks import read_blocks
from llmbus.backends.native.gguf_file import GgufTensor, read_gguf
from llmbus.backends.native.gguf_tokenizer import spec_from_gguf
from llmbus.backends.native.source import Stored, check_tensors
from llmbus.kernels.formats import FORMATS, Floats, Quantized
from llmbus.protocol.values import shorten

# The keys under a file's architecture, and their names in a config and in its rope's parameters.
_CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_ROPE_DIVISORS = "rope_freqs.weight"


class GgufSource:
    def __init__(self, path: Path) -> None:
        self._file = file = read_gguf(path)
        self.files = file.paths
        architecture = file.metadata.get("general.architecture")
        family = family_of(architecture)
        for name, tensor in file.tensors.items():
            if tensor.type not in FORMATS or (len(tensor.shape) != 2 and "Q" in tensor.type):
                raise NotFused(f"it lacks the type {tensor.type}, which {shorten(name)} has")
        self.spec = spec_of(self._config(str(architecture)))

        self._own: dict[str, GgufTensor] = {}
        unused = dict(file.tensors)
        for name in self.spec.shapes():
            module, _, kind = name.rpartition(".")
            layer = re.findall(r"\d+", module)
            in_file = family.GGUF_NAMES[re.sub(r"\d+", "{}", module)].format(*layer)
            if found := unused.pop(f"{in_file}.{kind}", None):
                self._own[name] = found
        if extra := unused.keys() - {_ROPE_DIVISORS}:
            raise NotFused(f"it does not know the tensor {shorten(min(extra))}")
        self.tensors = {name: Stored(FORMATS[t.type], t.shape) for name, t in self._own.items()}
        check_tensors(self.spec, self.tensors)

        self._interleaved = {  # module -> the size of its heads
            module: layer.mixer.head_dim
            for layer in (self.spec.layers if family.GGUF_INTERLEAVES else ())
            for module, _ in layer.mixer.qkv.modules[:2]
        }

    def read(self, name: str, rows: slice = slice(None)) -> Tensor | Quantized:
        tensor = self._own[name]
        order = np.arange(tensor.shape[0])
        if head_dim := self._interleaved.get(name.rpartition(".")[0]):
            order = order.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).flatten()
        return _read(tensor, order[rows])

    def tokenizer(self, adapter: SavedAdapter | None) -> TokenizerSpec:
        """The ids are always the file's. An adapter decides how a chat is written and ended."""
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

    def _config(self, architecture: str) -> dict[str, Any]:
        tensors, prefix = self._file.tensors, f"{architecture}."
        about = self._file.metadata.items()
        keys = {k.removeprefix(prefix): v for k, v in about if k.startswith(prefix)}
        config = {name: keys.pop(key) for key, name in _CONFIG_KEYS.items() if key in keys}
        rope = {name: keys.pop(key) for key, name in _ROPE_KEYS.items() if key in keys}

        heads, width = config.get("num_attention_heads"), config.get("hidden_size")
        if not (isinstance(heads, int) and isinstance(width, int) and heads > 0):
            raise NotFused("it finds no head count and width")
        config.setdefault("num_key_value_heads", heads)
        head_dim = config.setdefault("head_dim", width // heads)
        # These may only say what holds anyway.
        usual = dict.fromkeys(("attention.value_length", "rope.dimension_count"), head_dim)
        usual |= {"expert_count": 0, "expert_used_count": 0}
        keys.pop("rope.scaling.finetuned", None)
        for key, value in keys.items():
            if value != usual.get(key):
                raise NotFused(f"it does not know {shorten(prefix + key)}")

        # A file that names no kind of scaling has a linear one, and a factor of 0 is none.
        if rope.setdefault("rope_type", "linear") == "none" or not rope.get("factor"):
            rope |= {"rope_type": "default", "factor": 1}
        if divisors := tensors.get(_ROPE_DIVISORS):
            if (divisors.type, divisors.shape) != ("F32", (head_dim // 2,)):
                raise NotFused(f"it cannot follow {_ROPE_DIVISORS}")
            rope["divisors"] = _raw_rows(divisors, slice(None)).view(torch.float32)[:, 0].tolist()

        if embedding := tensors.get("token_embd.weight"):
            config["vocab_size"] = embedding.shape[0]
        config |= {"model_type": architecture, "rope_parameters": rope}
        config["tie_word_embeddings"] = "output.weight" not in tensors
        biases = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_up.bias"}
        return config | {field: True for field, name in biases.items() if name in tensors}


def _raw_rows(tensor: GgufTensor, rows: Any) -> Tensor:
    count = tensor.shape[0]
    mapped = np.memmap(tensor.path, np.uint8, "r", tensor.offset, (count, tensor.size // count))
    return torch.from_numpy(np.array(mapped[rows]))


def _read(tensor: GgufTensor, rows: Any) -> Tensor | Quantized:
    format, raw = FORMATS[tensor.type], _raw_rows(tensor, rows)
    if isinstance(format, Floats):
        return raw.view(format.dtype).reshape(-1, *tensor.shape[1:])
    return read_blocks(format, raw, tensor.shape[1])
