"""What a GGUF file says of its architecture. A family takes what it knows; nothing may be left."""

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
    "rope.dimension_sections": "mrope_section",
}


class Header:
    def __init__(self, file: Gguf) -> None:
        self.architecture = str(file.metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        about = file.metadata.items()
        self._keys = {k.removeprefix(prefix): v for k, v in about if k.startswith(prefix)}
        self.tensors = dict(file.tensors)

    def take(self, key: str, default: Any = None) -> Any:
        return self._keys.pop(key, default)

    def take_all(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Those keys that it has, under their new names."""
        return {name: self.take(key) for key, name in names.items() if key in self._keys}

    def allow(self, key: str, value: object) -> None:
        """The key may say what holds anyway."""
        if self._keys.get(key) == value:
            self.take(key)

    def drop_layers(self, first: int, count: int) -> None:
        layers = tuple(f"blk.{index}." for index in range(first, first + min(count, 64)))
        self.tensors = {name: t for name, t in self.tensors.items() if not name.startswith(layers)}

    def take_floats(self, name: str) -> list[float] | None:
        if (tensor := self.tensors.pop(name, None)) is None:
            return None
        if len(tensor.shape) != 1 or not isinstance(values := read_rows(tensor, [0]), Tensor):
            raise NotFused(f"it cannot follow {name}")
        return values[0].tolist()

    def take_rope(self) -> dict[str, Any]:
        rope = self.take_all(_ROPE_KEYS)
        # A file that names no kind of scaling has a linear one, and a factor of 0 is none.
        if rope.setdefault("rope_type", "linear") == "none" or not rope.get("factor"):
            rope |= {"rope_type": "default", "factor": 1}
        return rope | {"divisors": self.take_floats("rope_freqs.weight") or ()}

    def refuse_the_rest(self, used: Collection[str]) -> None:
        if self._keys:
            raise NotFused(f"it does not know {shorten(f'{self.architecture}.{min(self._keys)}')}")
        if extra := self.tensors.keys() - used:
            raise NotFused(f"it does not know the tensor {shorten(min(extra))}")
