"""The Llama family as five kernel calls a layer, over paged keys and values."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from llmbus.backends.common.runner import StepResult
from llmbus.backends.transformers.leftovers import Leftovers
from llmbus.backends.transformers.lora import PARTS, Lora, LowRank
from llmbus.engine.batch import CacheSpec, Span, StepBatch
from llmbus.engine.jobs import Job
from llmbus.kernels.in_torch import TorchKernels
from llmbus.kernels.interface import (
    PAGE_TOKENS,
    Attention,
    Batch,
    Kernels,
    Layer,
    Linear,
    Piece,
    Projection,
    Update,
)
from llmbus.protocol import StartupError
from llmbus.settings import KernelName

log = logging.getLogger(__name__)

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")


def why_not_fused(model: Any, context: int) -> str | None:
    config = model.config
    if config.model_type not in MODEL_TYPES or model.is_remote_code():
        return f"{type(model).__name__} is not of the Llama family"
    if getattr(model, "hf_quantizer", None):
        return "its weights are quantized"
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        return "its weights are offloaded or spread over devices"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if (rope := config.rope_parameters["rope_type"]) not in _FIXED_ROPES:
        return f"its rope type is {rope}"
    if len(model.model.rotary_emb.inv_freq) * 2 != model.model.layers[0].self_attn.head_dim:
        return "its rope covers only part of a head"
    if (getattr(config, "sliding_window", None) or context) < context:
        return "its sliding window is shorter than the context"
    return None


def choose_kernels(name: KernelName, device: torch.device, dtype: torch.dtype) -> Kernels[Any, Any]:
    fits_c = device.type == "cpu" and dtype in (torch.float32, torch.bfloat16)
    if name == "torch" or (name == "auto" and not fits_c):
        return TorchKernels(dtype)
    if not fits_c:
        raise StartupError(f"--kernels {name} needs --device cpu and --torch-dtype bf16 or fp32")
    try:
        from llmbus.kernels.in_c import CKernels, instruction_sets
    except ImportError:
        problem = "the C kernels were not built (install gcc, then reinstall llmbus)"
        if name != "auto":
            raise StartupError(f"--kernels {name}: {problem}") from None
        log.warning("%s, so this is the slower path, in torch", problem)
        return TorchKernels(dtype)
    usable = instruction_sets()
    if name != "auto" and name not in usable:
        raise StartupError(f"this CPU lacks --kernels {name}; it has {', '.join(usable)}")
    return CKernels(usable[0] if name == "auto" else name, dtype)


def attention_of(layer: Any, config: Any) -> Attention:
    module = layer.self_attn
    norms = (getattr(module, name, None) for name in ("q_norm", "k_norm"))
    query_norm, key_norm = (None if norm is None else norm.weight.data.float() for norm in norms)
    heads = config.num_attention_heads, config.num_key_value_heads
    return Attention(
        *heads, module.head_dim, module.scaling, query_norm, key_norm, config.rms_norm_eps
    )


@dataclass(frozen=True, eq=False)
class PreparedLora:
    digest: str
    updates: Mapping[tuple[int, Projection], tuple[Any, Any]]


class FusedRunner:
    def __init__(
        self, model: Any, kernels: Kernels[Any, Any], pages: int, merged: Lora | None = None
    ) -> None:
        """Takes the model's weights from it. `merged` is added to them, so it costs no time."""
        self.cache = CacheSpec(pages, PAGE_TOKENS, shares_prefix=True, rolls_back=True, forks=True)
        self._kernels = kernels
        self._merged = merged.updates if merged else {}
        self._epsilon = model.config.rms_norm_eps
        self._norms: dict[tuple[int, Projection], Tensor] = {}
        self._device = model.device
        body = model.model
        self._frequencies = body.rotary_emb.inv_freq.to(self._device, torch.float32)
        self._rope_scale = float(body.rotary_emb.attention_scaling)

        head = model.lm_head.weight.data
        final_norm = body.norm.weight.data.float()
        self._head = kernels.prepare_linear(Linear(head, None, final_norm, self._epsilon))
        embedding = body.embed_tokens.weight.data
        tied = embedding.data_ptr() == head.data_ptr()
        self._embedding = self._head if tied else kernels.prepare_linear(Linear(embedding))
        self._layers: list[Layer[Any, Any]] = []
        leftovers = Leftovers()
        for index, layer in enumerate(body.layers):
            attention = kernels.prepare_attention(attention_of(layer, model.config), pages)
            qkv, out, gate_up, down = (self._fuse(layer, index, p) for p in Projection)
            self._layers.append((qkv, attention, out, gate_up, down))
            # So that two copies of the weights never exist.
            leftovers.release(weight for weight in layer.parameters() if weight.ndim == 2)
            layer.to("meta")
            leftovers.trim_heap()

    def prepare_lora(self, lora: Lora | None) -> PreparedLora:
        """None is the bare model. Whatever was merged into the weights is taken out again."""
        wanted = lora.updates if lora else {}
        updates = {}
        for place in wanted.keys() | self._merged.keys():
            terms = [wanted[place]] if place in wanted else []
            if undone := self._merged.get(place):
                terms.append(LowRank(undone.reduce, -undone.expand))
            reduce = torch.cat([term.reduce for term in terms]).to(self._device)
            expand = torch.cat([term.expand for term in terms], dim=1).to(self._device)
            prepare = self._kernels.prepare_linear
            updates[place] = prepare(self._linear(place, reduce)), prepare(Linear(expand))
        return PreparedLora(lora.digest if lora else "base", updates)

    def admit(self, job: Job) -> None:
        pass

    def release(self, sequence: int) -> None:
        """All of its state is in pages."""

    def forward(self, batch: StepBatch) -> StepResult:
        for source, target in batch.copies:
            for _, attention, *_ in self._layers:
                self._kernels.copy_page(attention, source, target)
        spans = batch.spans
        ordered = sorted(spans, key=lambda span: span.cache_key or "")
        pieces = Batch([Piece(s.start, s.end, s.pages) for s in ordered])
        tokens: list[int] = []
        ends: dict[Span, int] = {}
        updates: list[Update[Any]] = []
        for adapter, group in groupby(ordered, key=lambda span: span.adapter):
            first = len(tokens)
            for span in group:
                tokens += span.tokens
                ends[span] = len(tokens)
            if isinstance(adapter, PreparedLora):
                rows = first, len(tokens) - first
                updates += [(*place, *rows, *pair) for place, pair in adapter.updates.items()]

        positions = torch.from_numpy(pieces.positions).to(self._device, non_blocking=True)
        angles = positions[:, None] * self._frequencies
        rotation = angles.cos() * self._rope_scale, angles.sin() * self._rope_scale
        hidden = self._kernels.weight_rows(self._embedding, tokens)
        hidden = self._kernels.decode(self._layers, updates, pieces, rotation, hidden)

        wanted = [row for span in spans for row in range(ends[span] - span.logits, ends[span])]
        if not wanted:
            return StepResult(torch.empty(0, 0))
        if wanted != list(range(len(tokens))):
            hidden = hidden[torch.tensor(wanted).to(self._device, non_blocking=True)]
        return StepResult(self._kernels.linear(self._head, hidden))

    def _fuse(self, layer: Any, index: int, projection: Projection) -> Any:
        place = index, projection
        parts = [layer.get_submodule(name) for name in PARTS[projection]]
        weight = torch.cat([part.weight.data for part in parts])
        if update := self._merged.get(place):
            weight = weight.float().addmm_(*(m.to(self._device) for m in update[::-1]))
        bias = None if parts[0].bias is None else torch.cat([part.bias.data for part in parts])
        if projection == Projection.QKV:
            self._norms[place] = layer.input_layernorm.weight.data.float().clone()
        elif projection == Projection.GATE_UP:
            self._norms[place] = layer.post_attention_layernorm.weight.data.float().clone()
        return self._kernels.prepare_linear(self._linear(place, weight, bias))

    def _linear(
        self, place: tuple[int, Projection], weight: Tensor, bias: Tensor | None = None
    ) -> Linear:
        gated = place[1] == Projection.DOWN
        return Linear(weight, bias, self._norms.get(place), self._epsilon, gated)
