"""Turns a model's spec into the instructions of one forward pass through all its layers.

The instructions hold no matrices and no caches yet. `decoder.py` adds those.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from llmbus.backends.native.rope import Rope
from llmbus.backends.native.source import LoadedVectors
from llmbus.backends.native.spec import (
    AttentionSpec,
    ConvolutionSpec,
    DeltaRuleSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    PerLayerSpec,
    SelectiveScanSpec,
)
from llmbus.kernels.formats import FloatFormat
from llmbus.kernels.interface import Instruction, Register
from llmbus.kernels.operations import (
    Activation,
    Attention,
    Combine,
    Convolution,
    DeltaRule,
    Gate,
    Router,
    ScaledNorm,
    SelectiveScan,
    Stateful,
)

WIDE, MIXED, RESULT, SPARE, ROUTING, HIDDEN = Register


@dataclass(frozen=True)
class Matmul:
    """Stands for one linear operation or, with `top_k`, for the experts of a routed one."""

    linears: tuple[LinearSpec, ...]
    top_k: int | None = None


@dataclass(frozen=True)
class CachedOperation:
    """Stands for an operation whose KV cache or state slots are allocated later."""

    op: Stateful
    layer: int  # It uses this layer's cache, which is not always its own.


Planned = Instruction[Matmul | CachedOperation | Router | Combine | ScaledNorm | Gate]


class DecoderProgram:
    """The instructions of a decoder, from the embeddings up to the final norm.

    Its given registers are the hidden states, any per-layer embeddings, and a rotation for each of
    `ropes`.
    """

    def __init__(
        self, spec: ModelSpec, vectors: LoadedVectors, floats: FloatFormat, context: int
    ) -> None:
        """`floats` is the format of the KV cache, and of LoRA weights."""
        self.spec = spec
        self.vector = vectors
        self.floats = floats
        self._context = context
        ropes = ((each.rope, each.head_dim) for each in spec.attentions if each.rope)
        self.ropes: list[tuple[Rope, int]] = list(dict.fromkeys(ropes))
        self.instructions = list(self._per_layer_inputs())
        self.layer_ends: list[int] = []  # the number of instructions up to the end of each layer
        for index, layer in enumerate(spec.layers):
            self.instructions += self._layer(index, layer)
            self.layer_ends.append(len(self.instructions))

    def _layer(self, index: int, layer: LayerSpec) -> Iterator[Planned]:
        """Yields a layer's blocks, and adds the result of each to the residual stream.

        A block ends by writing `RESULT`. If no norm or scale follows, its last instruction is
        changed to add straight into `HIDDEN`.
        """
        blocks = [(self._mixer(index, layer.mixer), layer.mixer_norm)] if layer.mixer else []
        if mlp := layer.mlp:
            block = self._experts(mlp) if isinstance(mlp, ExpertsSpec) else _mlp(mlp)
            blocks.append((block, layer.mlp_norm))
        if layer.per_layer:
            blocks.append((_per_layer(index, layer.per_layer), layer.per_layer.norm))
        for number, ((*instructions, last), norm) in enumerate(blocks, 1):
            ends_layer = number == len(blocks)
            after = self.vector(layer.scale).item() if layer.scale and ends_layer else 1.0
            yield from instructions
            if norm or last.add or (layer.residual_scale, after) != (1, 1):
                scaled_norm = ScaledNorm(
                    self.vector(norm), self.spec.epsilon, layer.residual_scale, after
                )
                yield last
                yield Instruction(scaled_norm, RESULT, HIDDEN, add=True)
            else:
                yield replace(last, out=HIDDEN, add=True)

    def _mixer(self, index: int, mixer: MixerSpec) -> Iterator[Planned]:
        """Yields the block that mixes tokens: attention, a convolution or a recurrence."""
        yield _matmul(
            mixer.qkv if isinstance(mixer, AttentionSpec) else mixer.in_proj, HIDDEN, WIDE
        )
        if isinstance(mixer, AttentionSpec):
            yield self._attention(index, mixer)
        elif isinstance(mixer, ConvolutionSpec):
            gated = Convolution(self.vector(mixer.weight), self.vector(mixer.bias), gated=True)
            yield Instruction(CachedOperation(gated, index), WIDE, MIXED)
        else:
            convolution, recurrence = (
                self._delta_rule(mixer) if isinstance(mixer, DeltaRuleSpec) else self._scan(mixer)
            )
            yield Instruction(CachedOperation(convolution, index), WIDE, SPARE)
            yield Instruction(CachedOperation(recurrence, index), SPARE, MIXED, other=WIDE)
        yield _matmul(mixer.out, MIXED, RESULT)

    def _attention(self, index: int, mixer: AttentionSpec) -> Planned:
        op = Attention(
            mixer.heads,
            mixer.kv_heads,
            mixer.head_dim,
            mixer.scale,
            self.floats,
            query_norm=self.vector(mixer.query_norm),
            key_norm=self.vector(mixer.key_norm),
            epsilon=self.spec.epsilon,
            window=mixer.window if mixer.window and mixer.window < self._context else None,
            kv_inputs=0 if mixer.kv_source_layer is not None else 1 if mixer.keys_are_values else 2,
            value_norm=mixer.value_norm,
            gated=mixer.gated,
            bidirectional=mixer.bidirectional,
            sinks=self.vector(mixer.sinks),
        )
        first = HIDDEN + 1 + bool(self.spec.per_layer)
        rotation = first + self.ropes.index((mixer.rope, mixer.head_dim)) if mixer.rope else None
        owner = index if mixer.kv_source_layer is None else mixer.kv_source_layer
        return Instruction(CachedOperation(op, owner), WIDE, MIXED, other=rotation)

    def _delta_rule(self, mixer: DeltaRuleSpec) -> tuple[Convolution, DeltaRule]:
        return Convolution(self.vector(mixer.convolution)), DeltaRule(
            mixer.heads,
            mixer.key_heads,
            mixer.key_dim,
            mixer.value_dim,
            rates=self.vector(mixer.log_rates).exp(),
            time_bias=self.vector(mixer.time_bias),
            norm=self.vector(mixer.norm),
            epsilon=self.spec.epsilon,
            tiled=mixer.tiled,
        )

    def _scan(self, mixer: SelectiveScanSpec) -> tuple[Convolution, SelectiveScan]:
        weight, bias = self.vector(mixer.convolution), self.vector(mixer.convolution_bias)
        return Convolution(weight, bias, first=mixer.out.inputs), SelectiveScan(
            mixer.heads,
            mixer.groups,
            mixer.state_dim,
            mixer.head_dim,
            rates=self.vector(mixer.log_rates).exp(),
            time_bias=self.vector(mixer.time_bias),
            skip=self.vector(mixer.skip),
            norm=self.vector(mixer.norm),
            epsilon=self.spec.epsilon,
        )

    def _experts(self, mlp: ExpertsSpec) -> Iterator[Planned]:
        router, top_k, epsilon = mlp.router, mlp.router.top_k, self.spec.epsilon
        options = router.sigmoid, router.normalises, router.epsilon, router.scale
        vectors = self.vector(router.bias), self.vector(router.scales)
        yield _matmul(router.logits, HIDDEN, WIDE)
        groups = router.groups, router.top_groups
        op = Router(len(mlp.experts), top_k, *options, *vectors, *groups)
        yield Instruction(op, WIDE, ROUTING)
        if mlp.latent:
            yield _matmul(mlp.latent.into, HIDDEN, SPARE)
        gate_up = Matmul(tuple(e.gate_up for e in mlp.experts), top_k)
        yield Instruction(gate_up, SPARE if mlp.latent else HIDDEN, WIDE, ROUTING)
        yield Instruction(Matmul(tuple(e.down for e in mlp.experts), top_k), WIDE, MIXED, ROUTING)
        yield Instruction(
            Combine(top_k), MIXED, SPARE if mlp.norm or mlp.latent else RESULT, ROUTING
        )
        if mlp.latent:
            yield _matmul(mlp.latent.out, SPARE, RESULT)
        elif mlp.norm:
            yield Instruction(ScaledNorm(self.vector(mlp.norm), epsilon), SPARE, RESULT)
        if mlp.shared:
            yield from _mlp(mlp.shared, out=MIXED)
            if mlp.shared_gate:
                yield _matmul(mlp.shared_gate, HIDDEN, WIDE)
                gate = Gate(Activation.SIGMOID, 0, self.spec.embedding.inputs)
                yield Instruction(gate, WIDE, RESULT, other=MIXED, add=True)
            else:
                yield Instruction(
                    ScaledNorm(self.vector(mlp.shared_norm), epsilon), MIXED, RESULT, add=True
                )

    def _per_layer_inputs(self) -> Iterator[Planned]:
        if inputs := self.spec.per_layer:
            yield _matmul(inputs.projection, HIDDEN, WIDE)
            # The model divides the projection by the square root of its input width before the
            # norm. Scaling the norm's epsilon has the same effect.
            epsilon = self.spec.epsilon * inputs.projection.inputs
            scaled_norm = ScaledNorm(self.vector(inputs.norm), epsilon, after=0.5**0.5)
            yield Instruction(scaled_norm, WIDE, HIDDEN + 1, add=True)


def _matmul(linear: LinearSpec, x: int, out: int) -> Planned:
    return Instruction(Matmul((linear,)), x, out)


def _mlp(mlp: MlpSpec, out: int = RESULT) -> Iterator[Planned]:
    yield _matmul(mlp.gate_up, HIDDEN, WIDE)
    yield _matmul(mlp.down, WIDE, out)


def _per_layer(index: int, block: PerLayerSpec) -> Iterator[Planned]:
    width = block.out.inputs
    yield _matmul(block.gate, HIDDEN, WIDE)
    yield Instruction(Gate(Activation.GELU, index * width, width), WIDE, MIXED, other=HIDDEN + 1)
    yield _matmul(block.out, MIXED, RESULT)
