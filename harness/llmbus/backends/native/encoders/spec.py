"""An encoder's architecture as plain data, which `families.py` makes and `encoder.py` runs.

Tensors go by their names in a checkpoint of the bare encoder.
"""

from dataclasses import dataclass
from typing import Literal

from llmbus.backends.native.rope import Rope
from llmbus.backends.native.spec import LinearSpec, Vector, WeightsSpec


@dataclass(frozen=True)
class NormSpec:
    weight: Vector
    bias: Vector | None

    @classmethod
    def named(cls, name: str, width: int) -> "NormSpec":
        """Returns the usual LayerNorm, whose weight and bias stand under `name`."""
        return cls(Vector(f"{name}.weight", (width,)), Vector(f"{name}.bias", (width,)))


@dataclass(frozen=True)
class DenseSpec:
    """A small linear layer of a classification head, which runs in torch."""

    weight: Vector
    bias: Vector | None
    activation: str = "identity"


@dataclass(frozen=True)
class EncoderLayer:
    qkv: LinearSpec
    out: LinearSpec
    attention_norm: NormSpec | None
    up: LinearSpec
    down: LinearSpec
    mlp_norm: NormSpec
    rope: Rope | None = None
    reach: int | None = None  # Local attention sees this many positions on either side.


@dataclass(frozen=True)
class ClassifierSpec:
    pooling: Literal["cls", "mean"]
    layers: tuple[DenseSpec | NormSpec, ...]


@dataclass(frozen=True, kw_only=True)
class EncoderSpec(WeightsSpec):
    words: Vector
    positions: Vector | None = None
    first_position: int = 0
    token_types: Vector | None = None
    embedding_norm: NormSpec
    distance_buckets: Vector | None = None  # [buckets, heads]: what a distance adds to a score
    layers: tuple[EncoderLayer, ...]
    final_norm: NormSpec | None = None  # With one, norms come before their blocks, not after.
    classifier: ClassifierSpec | None = None
    heads: int
    epsilon: float
    context: int

    @property
    def width(self) -> int:
        return self.words.shape[1]
