"""A model as plain data. Tensors go by their names in a Hugging Face checkpoint, as PEFT's do."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import TypeVar

from llmbus.backends.native.rope import Rope
from llmbus.kernels.operations import Activation

Shapes = Mapping[str, tuple[int, ...]]
T = TypeVar("T")


@dataclass(frozen=True)
class Vector:
    """A small tensor that stays in fp32. It stands for `(stored + offset) * factor`."""

    name: str
    shape: tuple[int, ...]
    offset: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True)
class LinearSpec:
    modules: tuple[tuple[str, int], ...]  # the name and outputs of each; their weights are stacked
    inputs: int
    bias: bool = False
    norm: Vector | None = None  # the RMS norm in front
    gate: Activation | None = None
    activation: Activation | None = None
    is_router: bool = False  # among experts, where rounding would change the choice

    @property
    def biases(self) -> list[Vector]:
        return [Vector(f"{name}.bias", (size,)) for name, size in self.modules if self.bias]


@dataclass(frozen=True)
class AttentionSpec:
    qkv: LinearSpec
    out: LinearSpec
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    value_norm: bool = False
    gated: bool = False
    keys_are_values: bool = False
    kv_source_layer: int | None = (
        None  # the layer whose keys and values it reads, having none of its own
    )


@dataclass(frozen=True)
class ConvolutionSpec:
    in_proj: LinearSpec
    out: LinearSpec
    weight: Vector
    bias: Vector | None = None


@dataclass(frozen=True)
class DeltaRuleSpec:
    in_proj: LinearSpec  # queries, keys and values; the norm's gates; betas; time steps
    out: LinearSpec
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    convolution: Vector
    log_rates: Vector
    time_bias: Vector
    norm: Vector
    tiled: bool = False  # its heads are in a GGUF file's order: the first of each group, and so on


@dataclass(frozen=True)
class MlpSpec:
    gate_up: LinearSpec
    down: LinearSpec


@dataclass(frozen=True)
class RouterSpec:
    logits: LinearSpec
    top_k: int
    sigmoid: bool = False
    normalises: bool = True
    epsilon: float = 0.0
    scale: float = 1.0
    bias: Vector | None = None
    scales: Vector | None = None


@dataclass(frozen=True)
class ExpertsSpec:
    router: RouterSpec
    experts: tuple[MlpSpec, ...]
    norm: Vector | None = None  # of their sum
    shared: MlpSpec | None = None  # which every token takes
    shared_gate: LinearSpec | None = None  # whose sigmoid weighs that
    shared_norm: Vector | None = None


@dataclass(frozen=True)
class PerLayerSpec:
    """How a layer takes in its own slice of the per-layer embedding."""

    gate: LinearSpec
    out: LinearSpec
    norm: Vector


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | ConvolutionSpec | DeltaRuleSpec
    mlp: MlpSpec | ExpertsSpec
    # Of what each adds to the residual stream.
    mixer_norm: Vector | None = None
    mlp_norm: Vector | None = None
    residual_scale: float = 1.0
    per_layer: PerLayerSpec | None = None
    scale: Vector | None = None  # one number, for the stream as it leaves the layer


@dataclass(frozen=True)
class PerLayerEmbedding:
    """A slice for each layer: the token's row of `table`, mixed with a projection of its own."""

    table: LinearSpec
    projection: LinearSpec
    norm: Vector


class WeightsSpec:
    """What a spec of any kind says of its weights."""

    @cached_property
    def linears(self) -> list[LinearSpec]:
        return list(_each(LinearSpec, self))

    @cached_property
    def projections(self) -> list[LinearSpec]:
        """The linear operations of its layers."""
        return self.linears

    @cached_property
    def vectors(self) -> list[Vector]:
        biases = (bias for linear in self.linears for bias in linear.biases)
        return list(dict.fromkeys([*_each(Vector, self), *biases]))

    @cached_property
    def shapes(self) -> Shapes:
        """Of every tensor that the model needs."""
        matrices = {
            f"{module}.weight": (outputs, linear.inputs)
            for linear in self.linears
            for module, outputs in linear.modules
        }
        return matrices | {vector.name: vector.shape for vector in self.vectors}


@dataclass(frozen=True, kw_only=True)
class ModelSpec(WeightsSpec):
    embedding: LinearSpec
    per_layer: PerLayerEmbedding | None = None
    layers: tuple[LayerSpec, ...]
    head: LinearSpec  # of the embedding's module, if the two are tied
    epsilon: float
    context: int
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def vocabulary(self) -> int:
        return self.embedding.modules[0][1]

    @property
    def tied(self) -> bool:
        return self.head.modules == self.embedding.modules

    @cached_property
    def attentions(self) -> list[AttentionSpec]:
        return [each.mixer for each in self.layers if isinstance(each.mixer, AttentionSpec)]

    @cached_property
    def linears(self) -> list[LinearSpec]:
        """Those that have weights of their own, about in the order that a step reads them."""
        return list(_each(LinearSpec, self))[self.tied :]

    @cached_property
    def projections(self) -> list[LinearSpec]:
        """The linear operations between the tables and the head."""
        others = self.embedding, self.head, self.per_layer and self.per_layer.table
        return [linear for linear in self.linears if linear not in others]


def _each(kind: type[T], part: object) -> Iterator[T]:
    if isinstance(part, kind):
        yield part
    if is_dataclass(part):
        part = tuple(getattr(part, field.name) for field in fields(part))
    if isinstance(part, tuple):
        for inner in part:
            if isinstance(inner, tuple) or is_dataclass(inner):
                yield from _each(kind, inner)
