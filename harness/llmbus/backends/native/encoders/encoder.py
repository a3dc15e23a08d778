"""Runs an encoder on our own kernels. A batch is whole texts, laid end to end without padding."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llmbus.backends.native.encoders.spec import DenseSpec, EncoderLayer, EncoderSpec, NormSpec
from llmbus.backends.native.packed_cache import Matrices
from llmbus.backends.native.rope import Rotation
from llmbus.backends.native.source import LoadedVectors
from llmbus.backends.native.spec import LinearSpec
from llmbus.backends.pooling.heads import ACTIVATIONS, Head, Layer
from llmbus.engine.jobs import Pooling
from llmbus.engine.step_batch import CacheSpec, StepBatch
from llmbus.kernels.interface import ForwardBatch, Instruction, Kernels, Register, SequenceChunk
from llmbus.kernels.operations import EncoderAttention, LayerNorm, Linear, Operation

WIDE, MIXED, RESULT, SPARE, _, HIDDEN = Register
_FARTHEST_BUCKET = 128  # Distances of this many tokens or more share the last bucket.


class FusedEncoder:
    """An encoder's program with its weights.

    The program's given registers are the hidden states, and then a rotation for each kind of RoPE.
    """

    def __init__(
        self,
        spec: EncoderSpec,
        vectors: LoadedVectors,
        matrices: Matrices,
        kernels: Kernels[Any],
        device: torch.device,
        cache: CacheSpec,
    ) -> None:
        self.cache = cache
        self._spec = spec
        self._vector = vectors
        self._matrices = matrices
        self._kernels = kernels
        self._device = device
        self._head_dim = spec.width // spec.heads
        self._ropes = list(dict.fromkeys(layer.rope for layer in spec.layers if layer.rope))
        positions = torch.arange(spec.context)[:, None]
        self._rotations = [
            Rotation(rope, self._head_dim, positions.device).at(positions, None).numpy()
            for rope in self._ropes
        ]
        buckets = vectors(spec.distance_buckets)
        self._bias = None if buckets is None else _by_distance(buckets, spec.context)
        instructions = [
            Instruction(kernels.prepare(i.op), i.x, i.out, i.other, i.add)
            for i in self._instructions()
        ]
        self._program = kernels.link(
            instructions, [spec.width, *(r.shape[1] for r in self._rotations)]
        )

    def read(self, batch: StepBatch, poolings: Sequence[Pooling]) -> Sequence[Tensor]:
        """Returns the final hidden states of each text, [tokens, hidden]."""
        # This uses numpy, because torch would wake its threads for each of these small copies.
        spec, lengths = self._spec, [length for each in poolings for length in each.lengths]
        forward_batch = ForwardBatch([SequenceChunk(0, length) for length in lengths])
        tokens = np.fromiter(chain.from_iterable(span.tokens for span in batch.spans), np.intp)
        hidden = self._vector(spec.words).numpy()[tokens]
        if spec.token_types:
            types = np.fromiter(chain.from_iterable(each.token_types for each in poolings), np.intp)
            hidden += self._vector(spec.token_types).numpy().take(types, axis=0, mode="clip")
        if spec.positions:
            hidden += self._vector(spec.positions).numpy()[
                forward_batch.positions + spec.first_position
            ]
        given = [hidden, *(rotation[forward_batch.positions] for rotation in self._rotations)]
        on_device = [torch.from_numpy(each).to(self._device) for each in given]
        return (
            self._kernels.run(self._program, forward_batch, on_device)
            .cpu()
            .split_with_sizes(lengths)
        )

    def head(self) -> Head | None:
        """Returns the model's classification head, if it has one."""
        classifier = self._spec.classifier
        if classifier is None:
            return None
        return Head([classifier.pooling], list(chain(*map(self._head_layers, classifier.layers))))

    def _head_layers(self, part: DenseSpec | NormSpec) -> Iterator[Layer]:
        weight, bias = self._vector(part.weight), self._vector(part.bias)
        if isinstance(part, NormSpec):
            yield lambda x: torch.layer_norm(x, weight.shape, weight, bias, self._spec.epsilon)
        else:
            yield partial(functional.linear, weight=weight, bias=bias)
            yield ACTIVATIONS[part.activation]

    def _instructions(self) -> Iterator[Instruction[Operation]]:
        """Yields the program, with pre-norm layers if there is a final norm, and else post-norm.

        No instruction can overwrite its input, so the hidden states change registers at each norm.
        """
        spec = self._spec
        yield self._norm(spec.embedding_norm, HIDDEN, RESULT)
        for number, layer in enumerate(spec.layers, 1):
            if spec.final_norm:
                if layer.attention_norm:
                    yield self._norm(layer.attention_norm, RESULT, SPARE)
                yield from self._attention(layer, SPARE if layer.attention_norm else RESULT)
                yield self._norm(layer.mlp_norm, RESULT, SPARE)
                yield from self._mlp(layer, onto=RESULT)
            else:
                assert layer.attention_norm
                yield from self._attention(layer, RESULT)
                yield self._norm(layer.attention_norm, RESULT, SPARE)
                yield from self._mlp(layer, onto=SPARE)
                is_last = number == len(spec.layers)
                yield self._norm(layer.mlp_norm, SPARE, HIDDEN if is_last else RESULT)
        if spec.final_norm:
            yield self._norm(spec.final_norm, RESULT, HIDDEN)

    def _attention(self, layer: EncoderLayer, x: int) -> Iterator[Instruction[Operation]]:
        dim = self._head_dim
        op = EncoderAttention(self._spec.heads, dim, dim**-0.5, layer.reach, self._bias)
        rotation = HIDDEN + 1 + self._ropes.index(layer.rope) if layer.rope else None
        yield Instruction(self._linear(layer.qkv), x, WIDE)
        yield Instruction(op, WIDE, MIXED, other=rotation)
        yield Instruction(self._linear(layer.out), MIXED, RESULT, add=True)

    def _mlp(self, layer: EncoderLayer, onto: int) -> Iterator[Instruction[Operation]]:
        yield Instruction(self._linear(layer.up), SPARE, WIDE)
        yield Instruction(self._linear(layer.down), WIDE, onto, add=True)

    def _norm(self, norm: NormSpec, x: int, out: int) -> Instruction[Operation]:
        op = LayerNorm(self._vector(norm.weight), self._vector(norm.bias), self._spec.epsilon)
        return Instruction(op, x, out)

    def _linear(self, linear: LinearSpec) -> Linear:
        bias = torch.cat([self._vector(each) for each in linear.biases]) if linear.bias else None
        return Linear(self._matrices(linear), bias, gate=linear.gate, activation=linear.activation)


def _by_distance(buckets: Tensor, longest: int) -> Tensor:
    """Expands T5-style relative position buckets to a bias of the shape [heads, 2 * longest - 1].

    Each direction has half of the buckets. Half of those are exact distances, and the rest widen.
    """
    side = len(buckets) // 2
    exact, distances = side // 2, torch.arange(1 - longest, longest)
    sizes = distances.abs()
    widening = (sizes.clamp(min=exact) / exact).log() / math.log(_FARTHEST_BUCKET / exact)
    far = (exact + (widening * (side - exact)).long()).clamp(max=side - 1)
    return buckets[torch.where(sizes < exact, sizes, far) + side * (distances > 0)].T.contiguous()
