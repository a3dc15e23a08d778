"""A decoder's architecture as plain data. A family makes a spec, and `program.py` reads it.

Tensors go by their names in a Hugging Face checkpoint, as they do in PEFT's adapters.
`kernels/operations.py` explains the options that are passed on to an operation.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from llmbus.backends.native.rope import Rope
from llmbus.kernels.operations import Activation

Shapes = Mapping[str, tuple[int, ...]]
T = TypeVar("T")


@dataclass(frozen=True)
class Vector:
    """Names a tensor that is not packed and stays in fp32, such as a norm's weights.

    Its value is `(stored + offset) * factor`.
    """

    name: str
    shape: tuple[int, ...]
    offset: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True)
class JointModule:
    """A checkpoint's module that holds the rows of several modules of a `LinearSpec`.

    They are kept apart where a GGUF file splits the module, or the kernels need another order.
    """

    name: str
    parts: int  # It holds this many of the spec's modules, after those of earlier joint modules.
    turns: int = 1  # The parts take this many turns, each with an equal share of its rows.


@dataclass(frozen=True)
class JointPart:
    """Says which rows of a joint module, or of its weight or its bias, belong to one part."""

    whole: str
    outputs: int  # of the whole
    turns: int
    within_turn: range

    def rows(self) -> NDArray[np.int64]:
        return np.arange(self.outputs).reshape(self.turns, -1)[:, self.within_turn].flatten()


@dataclass(frozen=True)
class LinearSpec:
    """One matmul.

    It fuses the checkpoint's modules that read the same input, such as Q, K and V.
    """

    # Each module has a name and a number of outputs. Their weights are stacked.
    modules: tuple[tuple[str, int], ...]
    inputs: int
    bias: bool = False
    norm: Vector | None = None  # the weights of an RMS norm of the input
    gate: Activation | None = None
    activation: Activation | None = None
    is_router: bool = False  # A router stays in fp32, since rounding would change its choices.
    joints: tuple[JointModule, ...] = ()  # If there are any, they hold all of `modules`.

    @property
    def parts(self) -> dict[str, JointPart]:
        """The place of each of `modules` that lies within a joint module."""
        parts, modules = {}, iter(self.modules)
        for joint in self.joints:
            own = dict(islice(modules, joint.parts))
            outputs, end = sum(own.values()), 0
            for name, size in own.items():
                within_turn = range(end, end := end + size // joint.turns)
                parts[name] = JointPart(joint.name, outputs, joint.turns, within_turn)
        return parts

    @property
    def whole_modules(self) -> dict[str, int]:
        """The modules as a checkpoint and its adapters have them, with their outputs."""
        return {part.whole: part.outputs for part in self.parts.values()} or dict(self.modules)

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
    bidirectional: bool = False  # The rows of an image attend to each other.
    keys_are_values: bool = False
    sinks: Vector | None = None
    kv_source_layer: int | None = (
        # If this is set, the layer has no keys and values of its own, and reads that layer's KV
        # cache.
        None
    )


@dataclass(frozen=True)
class ConvolutionSpec:
    in_proj: LinearSpec
    out: LinearSpec
    weight: Vector
    bias: Vector | None = None


@dataclass(frozen=True)
class DeltaRuleSpec:
    in_proj: LinearSpec  # gives [queries | keys | values | the norm's gates | betas | time steps]
    out: LinearSpec
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    convolution: Vector
    log_rates: Vector
    time_bias: Vector
    norm: Vector
    # If this is set, value heads are in a GGUF file's order: the first of each group, and so on.
    tiled: bool = False


@dataclass(frozen=True)
class SelectiveScanSpec:
    """A Mamba-2 block."""

    in_proj: LinearSpec  # gives [the norm's gates | inputs | B | C | time steps]
    out: LinearSpec
    heads: int
    groups: int
    state_dim: int
    head_dim: int
    convolution: Vector
    convolution_bias: Vector | None
    log_rates: Vector
    time_bias: Vector
    skip: Vector
    norm: Vector


MixerSpec = AttentionSpec | ConvolutionSpec | DeltaRuleSpec | SelectiveScanSpec


@dataclass(frozen=True)
class MlpSpec:
    gate_up: LinearSpec  # It has no gate's module if `down` has a plain activation.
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
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class LatentSpec:
    """The projections into and out of a narrower space, in which a layer's experts work."""

    into: LinearSpec
    out: LinearSpec


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts, which takes the place of a layer's MLP."""

    router: RouterSpec
    experts: tuple[MlpSpec, ...]
    norm: Vector | None = None  # an RMS norm of the experts' sum
    shared: MlpSpec | None = None  # a shared expert, which every token goes through
    shared_gate: LinearSpec | None = None  # Its sigmoid scales the shared expert's output.
    shared_norm: Vector | None = None
    latent: LatentSpec | None = None


@dataclass(frozen=True)
class PerLayerSpec:
    """The block with which a Gemma 4 layer takes in its slice of the per-layer embedding."""

    gate: LinearSpec
    out: LinearSpec
    norm: Vector


@dataclass(frozen=True)
class LayerSpec:
    """One layer: a block that mixes tokens (usually attention), an MLP, or both in that order."""

    mixer: MixerSpec | None
    mlp: MlpSpec | ExpertsSpec | None
    # These norms apply to a block's output, before it is added to the residual stream. The norm of
    # its input belongs to its first `LinearSpec`.
    mixer_norm: Vector | None = None
    mlp_norm: Vector | None = None
    residual_scale: float = 1.0
    per_layer: PerLayerSpec | None = None
    scale: Vector | None = None  # One number that scales the residual stream after the layer.


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Gemma 4's extra embedding, which has a slice for each layer.

    It is the token's row of `table`, mixed with a projection of the token's main embedding.
    """

    table: LinearSpec
    projection: LinearSpec
    norm: Vector


class WeightsSpec:
    """The base of decoder and encoder specs, which lists the weights in their fields."""

    @cached_property
    def linears(self) -> list[LinearSpec]:
        return list(_each(LinearSpec, self))

    @cached_property
    def projections(self) -> list[LinearSpec]:
        """The linear operations within the model's layers."""
        return self.linears

    @cached_property
    def vectors(self) -> list[Vector]:
        biases = (bias for linear in self.linears for bias in linear.biases)
        return list(dict.fromkeys([*_each(Vector, self), *biases]))

    @cached_property
    def parts(self) -> Mapping[str, JointPart]:
        """The weights and biases that a checkpoint has within those of a joint module, by name."""
        return {
            f"{module}.{kind}": replace(part, whole=f"{part.whole}.{kind}")
            for linear in self.linears
            for module, part in linear.parts.items()
            for kind in ("weight", "bias")[: 1 + linear.bias]
        }

    @cached_property
    def shapes(self) -> Shapes:
        """The shape of every tensor that the model needs, by name."""
        matrices = {
            f"{module}.weight": (outputs, linear.inputs)
            for linear in self.linears
            for module, outputs in linear.modules
        }
        return matrices | {vector.name: vector.shape for vector in self.vectors}


@dataclass(frozen=True, kw_only=True)
class ModelSpec(WeightsSpec):
    """A whole decoder."""

    embedding: LinearSpec
    per_layer: PerLayerEmbedding | None = None
    layers: tuple[LayerSpec, ...]
    head: LinearSpec  # If the two are tied, it names the embedding's module.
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
        """The linear operations with weights of their own, about in the order that they run."""
        return list(_each(LinearSpec, self))[self.tied :]

    @cached_property
    def projections(self) -> list[LinearSpec]:
        """The linear operations except the embedding tables and the head."""
        others = self.embedding, self.head, self.per_layer and self.per_layer.table
        return [linear for linear in self.linears if linear not in others]


def _each(kind: type[T], part: object) -> Iterator[T]:
    """Yields every instance of `kind` within nested dataclasses and tuples."""
    if isinstance(part, kind):
        yield part
    if is_dataclass(part):
        part = tuple(getattr(part, field.name) for field in fields(part))
    if isinstance(part, tuple):
        for inner in part:
            if isinstance(inner, tuple) or is_dataclass(inner):
                yield from _each(kind, inner)
