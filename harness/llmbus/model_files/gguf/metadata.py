"""Hands a GGUF file's architecture keys and tensors to a model family of the native back end.

The family takes each key that it understands. Anything left over might change what the model
computes, so the file is then refused.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from llmbus.model_files.gguf.file import Gguf
from llmbus.model_files.gguf.tensors import read_rows
from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import shorten

_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.dimension_sections": "mrope_section",
}


class GgufMetadata:
    """The keys and tensors that no family has taken yet. Keys lack the architecture's prefix."""

    def __init__(self, file: Gguf) -> None:
        self.architecture = str(file.metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        about = file.metadata.items()
        self._keys = {k.removeprefix(prefix): v for k, v in about if k.startswith(prefix)}
        self.tensors = dict(file.tensors)

    def has(self, key: str) -> bool:
        return key in self._keys

    def has_in_a_layer(self, tensor: str) -> bool:
        return any(name.endswith(f".{tensor}") for name in self.tensors)

    def take(self, key: str, default: Any = None) -> Any:
        return self._keys.pop(key, default)

    def take_all(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Takes those keys of `names` that the file has, and returns them under their new names."""
        return {name: self.take(key) for key, name in names.items() if key in self._keys}

    def allow(self, key: str, value: object) -> None:
        """Takes the key only if it has `value`, which is what the family does anyway."""
        if self._keys.get(key) == value:
            self.take(key)

    def drop_layers(self, first: int, count: int) -> None:
        layers = tuple(f"blk.{index}." for index in range(first, first + min(count, 64)))
        self.tensors = {name: t for name, t in self.tensors.items() if not name.startswith(layers)}

    def take_floats(self, name: str) -> list[float] | None:
        """Takes a one-dimensional tensor as a list, or returns None if the file lacks it."""
        if (tensor := self.tensors.pop(name, None)) is None:
            return None
        if len(tensor.shape) != 1 or not isinstance(values := read_rows(tensor, [0]), Tensor):
            raise NotFused(f"it cannot follow {name}")
        return values[0].tolist()

    def take_rope(self) -> dict[str, Any]:
        """Takes the RoPE keys, and returns them under transformers' names."""
        rope = self.take_all(_ROPE_KEYS)
        # A file that names no kind of scaling has a linear one, and a factor of 0 is none.
        if rope.setdefault("rope_type", "linear") == "none" or not rope.get("factor"):
            rope |= {"rope_type": "default", "factor": 1}
        return rope | {"divisors": self.take_floats("rope_freqs.weight") or ()}

    def refuse_the_rest(self, used: Collection[str]) -> None:
        """Raises NotFused if a key was not taken, or a tensor is not among `used`."""
        if self._keys:
            raise NotFused(f"it does not know {shorten(f'{self.architecture}.{min(self._keys)}')}")
        if extra := self.tensors.keys() - used:
            raise NotFused(f"it does not know the tensor {shorten(min(extra))}")
