"""Where a model comes from. Opening a source reads its headers, and no weight."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, overload

from torch import Tensor

from llmbus.backends.native.spec import ModelSpec, Vector, WeightsSpec
from llmbus.kernels.formats import Floats, Format, Quantized
from llmbus.model_files.adapters.peft_files import PeftAdapter
from llmbus.model_files.safetensors import TensorInfo
from llmbus.model_files.tokenizer.spec import TokenizerSpec
from llmbus.protocol.errors import NotFused
from llmbus.text.codec import Tokenizer


class TensorRows(NamedTuple):
    key: str  # of a stored tensor
    first: int  # row of it, where all but its last dimension count as rows


class TensorSource(Protocol):
    @property
    def spec(self) -> WeightsSpec: ...

    @property
    def formats(self) -> Mapping[str, Format]:
        """That each of the spec's tensors is stored in."""

    @property
    def files(self) -> Sequence[Path]:
        """All that the weights are made from."""

    def read(self, name: str, rows: slice = ...) -> Tensor | Quantized:
        """A copy, so that no more of a file is in memory than what is being packed.

        Raises FilesChanged if the file is no longer the one that was opened.
        """


class DecoderSource(TensorSource, Protocol):
    """Of a decoder."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def family(self) -> str:
        """Its model type, or its GGUF architecture."""

    def tokenizer(self, adapter: PeftAdapter | None) -> TokenizerSpec:
        """Slow. The default adapter may bring a tokenizer of its own."""

    def tokenizer_files(self) -> Sequence[Path]:
        """Those that are on disk by now. `tokenizer` may fetch more."""

    def auto_tokenizer(self, adapter: PeftAdapter | None) -> Callable[[], Tokenizer] | None:
        """What `Model` has under this name."""

    def suppressed_ids(self, size: int) -> frozenset[int]:
        """What `Model` has under this name, for a vocabulary of that size."""


class LoadedVectors:
    """Reads each of a spec's vectors once."""

    def __init__(self, source: TensorSource) -> None:
        self._values = {vector: _read_floats(source, vector) for vector in source.spec.vectors}

    @overload
    def __call__(self, vector: Vector) -> Tensor: ...
    @overload
    def __call__(self, vector: Vector | None) -> Tensor | None: ...
    def __call__(self, vector: Vector | None) -> Tensor | None:
        return None if vector is None else self._values[vector]


def place_tensors(
    spec: WeightsSpec, stored: Mapping[str, TensorInfo], keys_of: Callable[[str], Iterable[str]]
) -> dict[str, TensorRows]:
    """Finds each tensor under the first of its keys that is stored.

    Those that have the same key, such as a layer's experts, are its rows in the spec's order.
    """
    places: dict[str, TensorRows] = {}
    rows = Counter[str]()
    for name, shape in spec.shapes.items():
        key = next((key for key in keys_of(name) if key in stored), None)
        if key is None:
            raise NotFused(f"it finds no {name}")
        if stored[key].shape[-1:] != shape[-1:]:
            raise NotFused(f"{key} has the shape {stored[key].shape}, and not {shape}")
        places[name] = TensorRows(key, rows[key])
        rows[key] += math.prod(shape[:-1])
    for key, count in rows.items():
        if math.prod(stored[key].shape[:-1]) != count:
            raise NotFused(f"{key} has the shape {stored[key].shape}, and not {count} rows")
    for vector in spec.vectors:
        if not isinstance(stored[places[vector.name].key].format, Floats):
            raise NotFused(f"{vector.name} is quantized")
    return places


def _read_floats(source: TensorSource, vector: Vector) -> Tensor:
    values = source.read(vector.name)
    assert isinstance(values, Tensor)  # `place_tensors` has seen to that
    values = values.float().reshape(vector.shape)
    is_plain = (vector.offset, vector.factor) == (0, 1)  # and may be a large table
    return values if is_plain else (values + vector.offset) * vector.factor
