"""Where a model comes from. Opening a source reads its headers, and no weight."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor

from llmbus.backends.common.adapter_files import SavedAdapter
from llmbus.backends.common.tokenizer_spec import TokenizerSpec
from llmbus.backends.interface import NotFused
from llmbus.backends.native.spec import ModelSpec
from llmbus.kernels.formats import Format, Quantized


class Stored(NamedTuple):
    format: Format
    shape: tuple[int, ...]


class Source(Protocol):
    @property
    def spec(self) -> ModelSpec: ...

    @property
    def tensors(self) -> Mapping[str, Stored]: ...

    @property
    def files(self) -> Sequence[Path]:
        """All that the weights are made from."""

    def read(self, name: str, rows: slice = ...) -> Tensor | Quantized:
        """A copy, so that no more of a file is in memory than what is being packed."""

    def tokenizer(self, adapter: SavedAdapter | None) -> TokenizerSpec:
        """Slow. The default adapter may bring a tokenizer of its own."""

    def tokenizer_files(self) -> Sequence[Path]:
        """Those that are on disk by now. `tokenizer` may fetch more."""


def check_tensors(spec: ModelSpec, tensors: Mapping[str, Stored]) -> None:
    for name, shape in spec.shapes().items():
        if name not in tensors:
            raise NotFused(f"it finds no {name}")
        if tensors[name].shape != shape:
            raise NotFused(f"{name} has the shape {tensors[name].shape}, and not {shape}")


def read_vector(source: Source, name: str) -> Tensor:
    vector = source.read(name)
    assert isinstance(vector, Tensor)  # a source has integers only in matrices
    return vector.float()
