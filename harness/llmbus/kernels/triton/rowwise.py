"""The Triton kernels that map each row by itself: norms, gates, routing and the sum of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmbus.kernels.operations import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Router
from llmbus.kernels.triton.batch_metadata import BatchMetadata

_SEGMENT = 1024  # One program takes this many columns of a row, unless a norm sets the number.
_GELU, _SIGMOID = tl.constexpr(int(Activation.GELU)), tl.constexpr(int(Activation.SIGMOID))
_SQUARED_RELU = tl.constexpr(int(Activation.SQUARED_RELU))
_CLAMPED_SILU = tl.constexpr(int(Activation.CLAMPED_SILU))
_LIMIT, _ALPHA = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_ALPHA)


def norm_and_gate(
    values: Tensor,
    dtype: torch.dtype = torch.float32,
    *,
    norm: Tensor | None = None,
    groups: int = 1,
    epsilon: float = 0.0,
    scale: float = 1.0,
    gates: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """Returns `scale * rms_norm(values) * activation(gates)`, as [rows, width].

    The norm and the gates are each optional. One column of gates serves a whole row. Without
    gates, an activation applies to the values. With `groups`, `norm` covers a whole row, whose
    equal parts are each normalised by themselves.
    """
    rows, width = values.shape
    segment = min(width, _SEGMENT) if norm is None else len(norm) // groups
    block = triton.next_power_of_2(segment)
    gate_stride, gate_per_column = (
        (0, 0) if gates is None else (gates.stride(0), gates.shape[1] > 1)
    )
    out = values.new_empty(rows, width, dtype=dtype)
    _norm_and_gate[rows, triton.cdiv(width, segment)](
        values,
        values.stride(0),
        norm,
        gates,
        gate_stride,
        out,
        width,
        segment,
        float(epsilon),
        float(scale),
        GROUPED=groups > 1,
        GATE_PER_COLUMN=int(gate_per_column),
        ACTIVATION=int(activation or 0),
        BLOCK=block,
        num_warps=8 if block > 2048 else 4,
    )
    return out


@triton.jit
def _norm_and_gate(
    values: tl.tensor,
    stride: tl.tensor,
    norm: tl.tensor | None,
    gates: tl.tensor | None,
    gate_stride: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    GROUPED: tl.constexpr,
    GATE_PER_COLUMN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    columns = tl.program_id(1) * segment + lanes
    inside = (lanes < segment) & (columns < width)
    x = tl.load(values + row * stride + columns, inside, 0).to(tl.float32)
    if norm is not None:
        weights = tl.load(norm + (columns if GROUPED else lanes), inside, 0)
        x *= tl.rsqrt(tl.sum(x * x) / segment + epsilon) * weights
    if gates is not None:
        gate = tl.load(gates + row * gate_stride + columns * GATE_PER_COLUMN, inside, 0).to(
            tl.float32
        )
        if ACTIVATION == _CLAMPED_SILU:
            x = tl.where(x > _LIMIT, _LIMIT, tl.where(x < -_LIMIT, -_LIMIT, x)) + 1
        x *= _activate(gate, ACTIVATION)
    elif ACTIVATION:
        x = _activate(x, ACTIVATION)
    tl.store(out + row * width + columns, x * scale, inside)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Applies an activation. It clamps with `where`, since a minimum or maximum drops a NaN."""
    if ACTIVATION == _SIGMOID:
        x = tl.sigmoid(x)
    elif ACTIVATION == _GELU:  # (1 + tanh(a)) / 2 is sigmoid(2a)
        x *= tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == _SQUARED_RELU:
        x = tl.where(x < 0, 0, x * x)
    elif ACTIVATION == _CLAMPED_SILU:
        x = tl.where(x > _LIMIT, _LIMIT, x)
        x *= tl.sigmoid(x * _ALPHA)
    else:
        x *= tl.sigmoid(x)
    return x


def route(op: Router, metadata: BatchMetadata, logits: Tensor) -> Tensor:
    """Runs a `Router`. A row of padding chooses expert -1, so that no weights are read for it."""
    out = logits.new_empty(len(logits), 2 * op.top_k, dtype=torch.float32)
    _route[len(logits),](
        logits,
        metadata.chunks,
        op.bias,
        op.scales,
        out,
        float(op.epsilon),
        float(op.scale),
        EXPERTS=op.experts,
        TOP_K=op.top_k,
        GROUPS=op.groups,
        TOP_GROUPS=op.top_groups,
        SIGMOID=op.sigmoid,
        NORMALISES=op.normalises,
        BLOCK=triton.next_power_of_2(op.experts),
    )
    return out


@triton.jit
def _route(
    logits: tl.tensor,
    chunks: tl.tensor,
    bias: tl.tensor | None,
    scales: tl.tensor | None,
    out: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, experts = tl.program_id(0), tl.arange(0, BLOCK)
    inside = experts < EXPERTS
    scores = tl.load(logits + row * EXPERTS + experts, inside, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    priorities = scores
    if bias is not None:
        priorities += tl.load(bias + experts, inside, 0)
    priorities = tl.where(priorities == priorities, priorities, 0)
    eligible = inside
    if TOP_GROUPS < GROUPS:
        eligible = _in_best_groups(priorities, experts, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    ranks = tl.full((BLOCK,), TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = tl.argmax(tl.where(eligible & (ranks == TOP_K), priorities, -float("inf")), 0)
        ranks = tl.where(experts == best, rank, ranks)
    selected = ranks < TOP_K
    if NORMALISES:
        scores /= tl.sum(tl.where(selected, scores, 0)) + epsilon
    if scales is not None:
        scores *= tl.load(scales + experts, inside, 0)
    places = out + row * 2 * TOP_K + ranks
    tl.store(places, tl.where(tl.load(chunks + row) < 0, -1, experts), selected)
    tl.store(places + TOP_K, scores * scale, selected)


@triton.jit
def _in_best_groups(
    priorities: tl.tensor,
    experts: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Marks the experts of the groups whose best two have the highest sums."""
    groups, sums = experts // SIZE, tl.full(experts.shape, -float("inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(groups == group, priorities, -float("inf"))
        second = tl.max(tl.where(experts == tl.argmax(own, 0), -float("inf"), own))
        sums = tl.where(groups == group, tl.max(own) + second, sums)
    chosen = experts < 0
    for _ in range(TOP_GROUPS):
        chosen |= groups == tl.argmax(tl.where(chosen, -float("inf"), sums), 0) // SIZE
    return chosen


def add_biases(expert_outputs: Tensor, biases: Tensor, routing: Tensor) -> None:
    """Adds to each of [rows * top_k, width] the bias of its expert, from [experts, width]."""
    pairs, width = expert_outputs.shape
    _add_biases[pairs, triton.cdiv(width, _SEGMENT)](
        expert_outputs, biases, routing, width, TOP_K=routing.shape[1] // 2, BLOCK=_SEGMENT
    )


@triton.jit
def _add_biases(
    expert_outputs: tl.tensor,
    biases: tl.tensor,
    routing: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(routing + pair + pair // TOP_K * TOP_K).to(tl.int32)
    if expert < 0:  # The row is padding.
        return
    inside = columns < width
    outputs = expert_outputs + pair * width + columns
    bias = tl.load(biases + expert * width + columns, inside, 0)
    tl.store(outputs, tl.load(outputs, inside, 0) + bias, inside)


def combine(top_k: int, expert_outputs: Tensor, routing: Tensor) -> Tensor:
    """Sums [rows, top_k * width] to [rows, width], weighted by the routing."""
    rows, width = len(expert_outputs), expert_outputs.shape[1] // top_k
    out = expert_outputs.new_empty(rows, width, dtype=torch.float32)
    _combine[rows, triton.cdiv(width, _SEGMENT)](
        expert_outputs, routing, out, width, TOP_K=top_k, BLOCK=_SEGMENT
    )
    return out


@triton.jit
def _combine(
    expert_outputs: tl.tensor,
    routing: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in range(TOP_K):
        output = tl.load(
            expert_outputs + (row * TOP_K + choice) * width + columns, columns < width, 0
        )
        total += output * tl.load(routing + (2 * row + 1) * TOP_K + choice)
    tl.store(out + row * width + columns, total, columns < width)
