"""The interface to a model's files, which `safetensors_source.py` and `gguf_source.py` implement.

Opening a source reads its headers, and no weights.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, overload

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llmbus.backends.native.spec import ModelSpec, Vector, WeightsSpec
from llmbus.kernels.formats import FloatFormat, Format, Quantized
from llmbus.model_files.adapters.peft_files import PeftAdapter
from llmbus.model_files.safetensors import TensorInfo
from llmbus.model_files.tokenizer.spec import TokenizerSpec
from llmbus.protocol.errors import NotFused
from llmbus.text.codec import Tokenizer


class TensorRows(NamedTuple):
    """Says where one of a spec's tensors starts within a stored tensor."""

    key: str  # the stored tensor's name
    first: int  # the first row, where all but the last dimension count as rows


class TensorSource(Protocol):
    """The weights of any model, decoder or encoder, under the names in its spec."""

    @property
    def spec(self) -> WeightsSpec: ...

    @property
    def formats(self) -> Mapping[str, Format]:
        """The format that each of the spec's tensors is stored in."""

    @property
    def files(self) -> Sequence[Path]:
        """All the files that the weights are read from."""

    def read(self, name: str, rows: slice = ...) -> Tensor | Quantized:
        """Returns a copy of some rows of a tensor, so that only what is being packed is in memory.

        Raises FilesChanged if the file is no longer the one that was opened.
        """


class DecoderSource(TensorSource, Protocol):
    """The weights of a decoder, together with its tokenizer."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def family(self) -> str:
        """The config's `model_type`, or the GGUF file's architecture."""

    def part(self, spec: WeightsSpec) -> TensorSource:
        """Returns a source for other weights in the same files, or raises NotFused."""

    def tokenizer(self, adapter: PeftAdapter | None) -> TokenizerSpec:
        """Builds the tokenizer's spec, which is slow. The default adapter may bring its own."""

    def tokenizer_files(self) -> Sequence[Path]:
        """Returns the tokenizer's files that are on disk so far. `tokenizer` may fetch more."""

    def auto_tokenizer(self, adapter: PeftAdapter | None) -> Callable[[], Tokenizer] | None:
        """Returns a function that loads transformers' own tokenizer, for `Model.auto_tokenizer`."""

    def suppressed_ids(self, size: int) -> frozenset[int]:
        """Returns the tokens that must never be generated, in a vocabulary of that size."""


class LoadedVectors:
    """Reads each of a spec's vectors once. Calling it with a `Vector` gives the fp32 tensor."""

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
    """Finds each of the spec's tensors under the first of its keys that is stored.

    Tensors that share a key, such as a layer's experts, are consecutive rows of it, in the spec's
    order. If a joint module is stored whole, it is placed too, and its parts get its place. Raises
    NotFused if a tensor is missing or has the wrong shape.
    """
    places: dict[str, TensorRows] = {}
    rows = Counter[str]()

    def place(name: str, shape: tuple[int, ...]) -> TensorRows | None:
        key = next((key for key in keys_of(name) if key in stored), None)
        if key is None or name in places:
            return places.get(name)
        if shape == (math.prod(stored[key].shape),):  # GGUF folds some of Mamba-2's vectors.
            shape = stored[key].shape
        if stored[key].shape[-1:] != shape[-1:]:
            raise NotFused(f"{key} has the shape {stored[key].shape}, and not {shape}")
        places[name] = TensorRows(key, rows[key])
        rows[key] += math.prod(shape[:-1])
        return places[name]

    for name, shape in spec.shapes.items():
        part = spec.parts.get(name)
        if part and (whole := place(part.whole, (part.outputs, *shape[1:]))):
            places[name] = whole
        elif not place(name, shape):
            raise NotFused(f"it finds no {part.whole if part else name}")
    for key, count in rows.items():
        if math.prod(stored[key].shape[:-1]) != count:
            raise NotFused(f"{key} has the shape {stored[key].shape}, and not {count} rows")
    for vector in spec.vectors:
        if not isinstance(stored[places[vector.name].key].format, FloatFormat):
            raise NotFused(f"{vector.name} is quantized")
    return places


def locate_rows(
    spec: WeightsSpec, places: Mapping[str, TensorRows], name: str
) -> tuple[NDArray[np.int64], int]:
    """Returns the indices of a tensor's rows within what lies at its place, and the length of that.

    That is the tensor itself, unless it is a part of a joint module that is stored whole.
    """
    if (part := spec.parts.get(name)) and part.whole in places:
        return part.rows(), part.outputs
    return np.arange(length := spec.shapes[name][0]), length


def _read_floats(source: TensorSource, vector: Vector) -> Tensor:
    values = source.read(vector.name)
    assert isinstance(values, Tensor)  # `place_tensors` refuses quantized vectors.
    values = values.float().reshape(vector.shape)
    is_plain = (vector.offset, vector.factor) == (0, 1)  # A large table is then not copied.
    return values if is_plain else (values + vector.offset) * vector.factor
