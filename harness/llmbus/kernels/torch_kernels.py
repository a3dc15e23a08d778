"""The kernels in plain torch: the reference for those in C and Triton, and their fallback."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from llmbus.kernels import recurrence
from llmbus.kernels.formats import FP8, GROUP, FloatFormat, Format, Matrix, QuantizedFormat
from llmbus.kernels.interface import PAGE_TOKENS, ForwardBatch, Instruction, LoraUpdate, Register
from llmbus.kernels.operations import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    Attention,
    Combine,
    Convolution,
    DeltaRule,
    EncoderAttention,
    Experts,
    Gate,
    LayerNorm,
    Linear,
    Operation,
    Recurrent,
    Router,
    ScaledNorm,
    SelectiveScan,
    Stateful,
)
from llmbus.kernels.paged_attention import AttentionPlan, PagedCache

_OUTPUTS_AT_ONCE = 1024  # This many outputs of a quantized matrix are dequantized at a time.
_ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU: partial(functional.gelu, approximate="tanh"),
    Activation.SIGMOID: torch.sigmoid,
    Activation.EXACT_GELU: functional.gelu,
    Activation.SQUARED_RELU: lambda x: x.relu().square(),
    Activation.CLAMPED_SILU: lambda x: (
        (c := x.clamp(max=SWIGLU_LIMIT)) * (SWIGLU_ALPHA * c).sigmoid()
    ),
}


@dataclass(frozen=True, eq=False)
class TorchOperation:
    """An operation with its weights and its cache on a device. The Triton kernels run it too."""

    op: Operation  # Its vectors are on the device, and its matrices are in `parts`.
    # Quantized matrices stay packed, or they would save no memory.
    parts: Sequence[Tensor | Matrix] = ()
    experts: Sequence[
        "TorchOperation"
    ] = ()  # These are views of `parts`, which then have a first dimension of experts.
    biases: Tensor | None = None  # [experts, outputs]
    cache: PagedCache | None = None
    states: Tensor = field(default_factory=Tensor)  # [slots, ...]

    @property
    def width(self) -> int:
        """The width of a linear operation's input."""
        assert isinstance(self.op, Linear)
        part = self.parts[0]
        inputs = part.inputs if isinstance(part, Matrix) else part.shape[-1]
        return inputs * (2 if self.op.gate else 1)


Perform = Callable[[TorchOperation, Tensor, Tensor | None], Tensor]


@dataclass
class TorchBatch:
    """A batch with its attention plans, which are made once and used by all the layers."""

    batch: ForwardBatch

    @cached_property
    def plan(self) -> AttentionPlan:
        return AttentionPlan(self.batch)

    @cached_property
    def window_plan(self) -> AttentionPlan:
        return AttentionPlan(self.batch.windowed)


class TorchKernels:
    """Implements `Kernels` in torch, on any device."""

    name = "torch"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def prepare(
        self, op: Operation, capacity: int = 0, shared: TorchOperation | None = None
    ) -> TorchOperation:
        device = self._device
        vectors = {name: each for name, each in vars(op).items() if isinstance(each, Tensor)}
        moved = {name: each.float().contiguous().to(device) for name, each in vectors.items()}
        op = replace(op, **moved)  # type: ignore[arg-type]
        if isinstance(op, Linear):
            on_device = (replace(m, panels=m.panels.to(device)) for m in op.weight)
            parts = [
                m.values().contiguous() if isinstance(m.format, FloatFormat) else m
                for m in on_device
            ]
            return TorchOperation(replace(op, weight=()), parts)
        if isinstance(op, Experts):
            return _stacked(op, [self.prepare(linear) for linear in op.linears])
        if isinstance(op, Attention):
            like = torch.empty(0, op.kv_heads, op.head_dim, dtype=op.format.dtype, device=device)
            return TorchOperation(
                op, cache=shared.cache if shared else PagedCache(capacity, like, like)
            )
        if isinstance(op, Recurrent):
            shape = recurrence.state_shape(op)
            return TorchOperation(op, states=torch.empty(capacity, *shape, device=device))
        return TorchOperation(op)

    def page_or_slot_bytes(self, op: Stateful) -> int:
        if isinstance(op, Recurrent):
            return 4 * math.prod(recurrence.state_shape(op))
        return 2 * PAGE_TOKENS * op.kv_heads * op.head_dim * op.format.dtype.itemsize

    def copy_page(self, attention: TorchOperation, source: int, target: int) -> None:
        assert attention.cache
        attention.cache.copy_page(source, target)

    def weight_rows(self, linear: TorchOperation, ids: Sequence[int] | Tensor) -> Tensor:
        [weight] = linear.parts
        if isinstance(weight, Matrix):
            rows = torch.as_tensor(ids).tolist()
            return torch.stack([weight.values(slice(i - i % GROUP, i + 1))[-1] for i in rows])
        return weight[torch.as_tensor(ids).to(self._device, non_blocking=True)].float()

    def linear(self, linear: TorchOperation, x: Tensor) -> Tensor:
        return _linear(linear, x)

    def link(
        self, instructions: Sequence[Instruction[TorchOperation]], widths: Sequence[int]
    ) -> Sequence[Instruction[TorchOperation]]:
        return instructions

    def run(
        self,
        program: Sequence[Instruction[TorchOperation]],
        batch: ForwardBatch,
        given: Sequence[Tensor],
        updates: Sequence[LoraUpdate[TorchOperation]] = (),
    ) -> Tensor:
        return execute(program, given, updates, partial(perform, TorchBatch(batch)))


def execute(
    instructions: Sequence[Instruction[TorchOperation]],
    given: Sequence[Tensor],
    updates: Sequence[LoraUpdate[TorchOperation]],
    perform: Perform,
) -> Tensor:
    """Interprets a program, with `perform` to compute each operation.

    `given` is not overwritten.
    """
    registers = dict(enumerate(given, Register.GIVEN))
    updates_of = defaultdict(list)
    for update in updates:
        updates_of[update.instruction].append(update)
    for index, instruction in enumerate(instructions):
        x, other = (
            registers[instruction.x],
            None if instruction.other is None else registers[instruction.other],
        )
        out = perform(instruction.op, x, other)
        for update in updates_of.get(index, ()):
            own = slice(update.first_row, update.first_row + update.rows)
            routing = None if other is None else other[own]
            narrow = perform(update.shrink, x[own], routing)
            out[own].add_(perform(update.expand, narrow, routing))
        if instruction.add:
            out = registers[instruction.out] + out
        if isinstance(op := instruction.op.op, ScaledNorm) and op.after != 1:
            out = out * op.after
        registers[instruction.out] = out
    return registers[Register.GIVEN]


def perform(
    metadata: TorchBatch, prepared: TorchOperation, x: Tensor, other: Tensor | None
) -> Tensor:
    """Computes one operation in torch."""
    match prepared.op, other:
        case Linear(), _:
            return _linear(prepared, x)
        case Experts(top_k=top_k), Tensor() as routing:
            return _experts(prepared.experts, routing[:, :top_k], x)
        case Router() as router, _:
            return _route(router, x)
        case Combine(top_k=top_k), Tensor() as routing:
            return (torch.unflatten(x, 1, (top_k, -1)) * routing[:, top_k:, None]).sum(1)
        case Attention() as attention, rotation if prepared.cache:
            plan = metadata.window_plan if attention.window else metadata.plan
            return _attend(attention, prepared.cache, plan, x, rotation)
        case Convolution() as convolution, _:
            return recurrence.convolve(convolution, prepared.states, metadata.batch, x)
        case DeltaRule() as rule, Tensor() as gates:
            return recurrence.delta_rule(rule, prepared.states, metadata.batch, x, gates)
        case SelectiveScan() as scan, Tensor() as gates:
            return recurrence.selective_scan(scan, prepared.states, metadata.batch, x, gates)
        case ScaledNorm(norm=norm, epsilon=epsilon, scale=scale), _:
            stretches = x.view(len(x), -1, x.shape[1] if norm is None else len(norm))
            return _normalise(stretches, norm, epsilon).flatten(1) * scale
        case Gate(activation=activation, first=first, width=width), Tensor() as values:
            return _gated_unit(activation, x, values[:, first : first + width])
        case LayerNorm(weight=weight, bias=bias, epsilon=epsilon), _:
            return functional.layer_norm(x, weight.shape, weight, bias, epsilon)
        case EncoderAttention() as full, rotation:
            return _encoder_attention(full, metadata.batch, x, rotation)
    raise ValueError(f"{type(prepared.op).__name__} needs a second input")


def _stacked(op: Experts, experts: Sequence[TorchOperation]) -> TorchOperation:
    """Stacks each matrix of all the experts in one tensor, so one kernel can reach them all."""
    stacks: list[Tensor | Matrix] = []
    for parts in zip(*(expert.parts for expert in experts), strict=True):
        stack = torch.stack([each.panels if isinstance(each, Matrix) else each for each in parts])
        stacks.append(replace(parts[0], panels=stack) if isinstance(parts[0], Matrix) else stack)

    def views(index: int) -> list[Tensor | Matrix]:
        return [
            replace(each, panels=each.panels[index]) if isinstance(each, Matrix) else each[index]
            for each in stacks
        ]

    own = [replace(expert, parts=views(index)) for index, expert in enumerate(experts)]
    biases = [e.op.bias for e in experts if isinstance(e.op, Linear) and e.op.bias is not None]
    stacked_biases = torch.stack(biases) if biases else None
    return TorchOperation(replace(op, linears=()), stacks, own, stacked_biases)


def _gated_unit(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if activation == Activation.CLAMPED_SILU:
        up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
    return _ACTIVATIONS[activation](gate) * up


def _linear(linear: TorchOperation, x: Tensor) -> Tensor:
    op = linear.op
    assert isinstance(op, Linear)
    x = _normalise(x, op.norm, op.epsilon)
    if op.gate:
        x = _gated_unit(op.gate, *x.chunk(2, dim=-1))
    if op.activation:
        x = _ACTIVATIONS[op.activation](x)
    results = [_multiply(x, part) for part in linear.parts]
    out = results[0] if len(results) == 1 else torch.cat(results, dim=1)
    return out if op.bias is None else out + op.bias


def _multiply(x: Tensor, weight: Tensor | Matrix) -> Tensor:
    if isinstance(weight, Tensor):
        return functional.linear(x.to(weight.dtype), weight).float()
    x = _round_activations(x, weight.format) if x.is_cpu and weight.format != FP8 else x
    firsts = range(0, weight.outputs, _OUTPUTS_AT_ONCE)
    return torch.cat([x @ weight.values(slice(i, i + _OUTPUTS_AT_ONCE)).T for i in firsts], dim=1)


def _round_activations(x: Tensor, format: Format) -> Tensor:
    """Rounds activations to 8 bits as the C kernels do, and returns them as floats.

    A group's scale comes from that group alone, so no row depends on another.
    """
    groups: Tensor = functional.pad(x, (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    if isinstance(format, QuantizedFormat) and format.narrow:
        pairs = groups.abs().view(*peaks.shape[:2], -1, 2, 2).sum(-1)  # [row, group, quad, side]
        bounds = torch.maximum(pairs.amax(2), pairs.sum(2) * (127 / 247))
        peaks = torch.maximum(peaks, bounds.amax(-1, keepdim=True))
    codes = (groups * (127 / peaks)).round()
    return (codes * (peaks / 127)).flatten(1)[:, : x.shape[1]]


def _experts(experts: Sequence[TorchOperation], choices: Tensor, x: Tensor) -> Tensor:
    width = experts[0].width
    inputs = x.reshape(len(x), -1, width).expand(*choices.shape, width).flatten(0, 1)
    ordered, order = choices.flatten().long().sort()
    counts = ordered.cpu().bincount(minlength=len(experts)).tolist()  # This waits for a GPU.
    groups = zip(experts, inputs[order].split(counts), strict=True)
    results = torch.cat([_linear(expert, rows) for expert, rows in groups if len(rows)])
    return results[order.argsort()].view(len(x), -1)


def _route(op: Router, logits: Tensor) -> Tensor:
    scores = logits.sigmoid() if op.sigmoid else logits.softmax(1)
    ranks = scores if op.bias is None else scores + op.bias
    if dropped := op.groups - op.top_groups:
        groups = torch.unflatten(ranks, 1, (op.groups, -1))
        worse = groups.topk(2).values.sum(2).topk(dropped, largest=False).indices
        ranks = groups.scatter(1, worse[..., None].expand(-1, -1, groups.shape[2]), -math.inf)
    experts = ranks.flatten(1).topk(op.top_k).indices
    weights = scores.gather(1, experts)
    if op.normalises:
        weights = weights / (weights.sum(1, keepdim=True) + op.epsilon)
    if op.scales is not None:
        weights = weights * op.scales[experts]
    return torch.cat([experts.float(), weights * op.scale], dim=1)


def _attend(
    op: Attention, cache: PagedCache, plan: AttentionPlan, x: Tensor, rotation: Tensor | None
) -> Tensor:
    heads = x.view(len(x), -1, op.head_dim)
    queries, rest = heads.tensor_split([op.heads * (1 + op.gated)], dim=1)
    if op.kv_inputs:
        key, value = rest[:, : op.kv_heads], rest[:, -op.kv_heads :]
        key = _rotate(_normalise(key, op.key_norm, op.epsilon), rotation)
        if op.value_norm:
            value = functional.rms_norm(value, (op.head_dim,), None, op.epsilon)
        cache.write(plan, key.to(op.format.dtype), value.to(op.format.dtype))
    query = _rotate(_normalise(queries[:, :: 1 + op.gated], op.query_norm, op.epsilon), rotation)
    if rotation is not None:
        query = query * rotation[:, None, -1:]
    query = query.to(op.format.dtype)
    out = cache.attend(
        plan, query, op.scale, op.window, bidirectional=op.bidirectional, sinks=op.sinks
    ).float()
    return (out * queries[:, 1::2].sigmoid() if op.gated else out).flatten(1)


def _encoder_attention(
    op: EncoderAttention, batch: ForwardBatch, x: Tensor, rotation: Tensor | None
) -> Tensor:
    queries, keys, values = x.view(len(x), -1, op.head_dim).chunk(3, dim=1)
    heads = torch.stack([_rotate(queries, rotation), _rotate(keys, rotation), values])
    results = []
    for chunk in heads.transpose(1, 2).split([each.end for each in batch.chunks], dim=2):
        mask = _mask(op, torch.arange(chunk.shape[2], device=x.device))
        query, key, value = chunk[:, None]
        out = functional.scaled_dot_product_attention(query, key, value, mask, scale=op.scale)
        results.append(out[0].transpose(0, 1).flatten(1))
    return torch.cat(results)


def _mask(op: EncoderAttention, positions: Tensor) -> Tensor | None:
    if op.bias is None and op.reach is None:
        return None
    distances = positions - positions[:, None]
    seen = distances.abs() <= (len(positions) if op.reach is None else op.reach)
    if op.bias is None:
        return seen
    return op.bias[:, distances + op.bias.shape[1] // 2].masked_fill(~seen, -math.inf)


def _normalise(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x if weight is None else functional.rms_norm(x, x.shape[-1:], None, epsilon) * weight


def _rotate(heads: Tensor, rotation: Tensor | None) -> Tensor:
    if rotation is None:
        return heads
    half = rotation.shape[1] // 2
    cos, sin, _ = rotation[:, None].tensor_split([half, 2 * half], dim=-1)
    low, high, unrotated = heads.tensor_split([half, 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, unrotated], dim=-1)
