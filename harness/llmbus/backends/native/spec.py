"""A model as plain data. Tensors go by their names in a Hugging Face checkpoint, as PEFT's do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from llmbus.backends.native.rope import Rope
from llmbus.kernels.interface import Projection

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class LinearSpec:
    modules: tuple[tuple[str, int], ...]  # the name and outputs of each; their weights are stacked
    inputs: int
    bias: bool = False
    norm: str | None = None  # the RMS norm in front
    gated: bool = False


@dataclass(frozen=True)
class AttentionSpec:
    qkv: LinearSpec
    out: LinearSpec
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None = None
    query_norm: str | None = None
    key_norm: str | None = None


@dataclass(frozen=True)
class MlpSpec:
    gate_up: LinearSpec
    down: LinearSpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec
    mlp: MlpSpec

    @property
    def projections(self) -> dict[Projection, LinearSpec]:
        linears = self.mixer.qkv, self.mixer.out, self.mlp.gate_up, self.mlp.down
        return dict(zip(Projection, linears, strict=True))


@dataclass(frozen=True)
class ModelSpec:
    embedding: LinearSpec
    layers: Sequence[LayerSpec]
    head: LinearSpec  # of the embedding's module, if the two are tied
    epsilon: float
    context: int

    @property
    def vocabulary(self) -> int:
        return self.embedding.modules[0][1]

    @property
    def tied(self) -> bool:
        return self.head.modules == self.embedding.modules

    def linears(self) -> Iterator[LinearSpec]:
        """Those that have weights of their own, in the order that a step reads them."""
        if not self.tied:
            yield self.embedding
        for layer in self.layers:
            yield from layer.projections.values()
        yield self.head

    def shapes(self) -> Shapes:
        """Of every tensor that the model needs."""
        shapes: dict[str, tuple[int, ...]] = {}
        for linear in self.linears():
            for module, outputs in linear.modules:
                shapes[f"{module}.weight"] = outputs, linear.inputs
                if linear.bias:
                    shapes[f"{module}.bias"] = (outputs,)
            if linear.norm:
                shapes[f"{linear.norm}.weight"] = (linear.inputs,)
        for mixer in (layer.mixer for layer in self.layers):
            for norm in filter(None, (mixer.query_norm, mixer.key_norm)):
                shapes[f"{norm}.weight"] = (mixer.head_dim,)
        return shapes
