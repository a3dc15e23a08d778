"""A spec's operations, prepared for one set of kernels: five of them a layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llmbus.backends.native.lora import Lora, LowRank, stacked
from llmbus.backends.native.source import Source, read_vector
from llmbus.backends.native.spec import AttentionSpec, LinearSpec
from llmbus.backends.native.store import Matrices
from llmbus.kernels.formats import Floats, Matrix
from llmbus.kernels.interface import Attention, Kernels, Linear, Projection


@dataclass(frozen=True, eq=False)
class PreparedLora:
    digest: str
    updates: Mapping[tuple[int, Projection], tuple[Any, Any]]


class FusedDecoder:
    def __init__(
        self,
        source: Source,
        matrices: Matrices,
        kernels: Kernels[Any, Any],
        device: torch.device,
        floats: Floats,
    ) -> None:
        """`floats` is the format of the cache and of adapters."""
        self.kernels = kernels
        self.device = device
        self._spec = spec = source.spec
        self._floats = floats
        vectors = [name for name, shape in spec.shapes().items() if len(shape) == 1]
        self._vectors = {name: read_vector(source, name) for name in vectors}

        prepared = {
            linear: self._prepare(linear, matrices(linear), self._bias(linear))
            for linear in spec.linears()
        }
        self.head = prepared[spec.head]
        self.embedding = prepared.get(spec.embedding, self.head)
        self.linears = [[prepared[p] for p in layer.projections.values()] for layer in spec.layers]
        self.attentions = [self._attention(layer.mixer) for layer in spec.layers]
        self.page_bytes = sum(map(kernels.page_bytes, self.attentions))

        mixer = spec.layers[0].mixer  # no family has two ropes yet
        self._frequencies = mixer.rope.frequencies(mixer.head_dim).to(device)
        self._amplitude = mixer.rope.amplitude

    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions.to(self.device, non_blocking=True)[:, None] * self._frequencies
        return angles.cos() * self._amplitude, angles.sin() * self._amplitude

    def prepare_lora(self, lora: Lora | None, merged: Lora | None) -> PreparedLora:
        """None is the bare model. Whatever was merged into the weights is taken out again."""
        updates = {}
        for index, layer in enumerate(self._spec.layers):
            for projection, linear in layer.projections.items():
                terms = [term] if (term := stacked(lora, linear)) else []
                if undone := stacked(merged, linear):
                    terms.append(LowRank(undone.reduce, -undone.expand))
                if terms:
                    updates[index, projection] = self._prepare_terms(linear, terms)
        return PreparedLora(lora.digest if lora else "base", updates)

    def _prepare_terms(self, linear: LinearSpec, terms: Sequence[LowRank]) -> tuple[Any, Any]:
        reduce = torch.cat([term.reduce for term in terms]).to(self._floats.dtype)
        expand = torch.cat([term.expand for term in terms], dim=1).to(self._floats.dtype)
        return (
            self._prepare(linear, [Matrix.of(reduce)], None),
            self.kernels.prepare_linear(Linear([Matrix.of(expand)])),
        )

    def _prepare(self, linear: LinearSpec, weight: Sequence[Matrix], bias: Tensor | None) -> Any:
        op = Linear(weight, bias, self._norm(linear.norm), self._spec.epsilon, linear.gated)
        return self.kernels.prepare_linear(op)

    def _attention(self, mixer: AttentionSpec) -> Attention:
        return Attention(
            mixer.heads,
            mixer.kv_heads,
            mixer.head_dim,
            scale=mixer.head_dim**-0.5,
            format=self._floats,
            query_norm=self._norm(mixer.query_norm),
            key_norm=self._norm(mixer.key_norm),
            epsilon=self._spec.epsilon,
        )

    def _bias(self, linear: LinearSpec) -> Tensor | None:
        if not linear.bias:
            return None
        return torch.cat([self._vectors[f"{module}.bias"] for module, _ in linear.modules])

    def _norm(self, module: str | None) -> Tensor | None:
        return None if module is None else self._vectors[f"{module}.weight"]
