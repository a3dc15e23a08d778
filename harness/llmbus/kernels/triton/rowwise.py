"""The Triton kernels that map each row by itself: norms, gates, routing and the sum of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmbus.kernels.operations import Activation, Router
from llmbus.kernels.triton.batch_metadata import BatchMetadata

_SEGMENT = 1024  # One program takes this many columns of a row, unless a norm sets the number.
_GELU, _SIGMOID = tl.constexpr(int(Activation.GELU)), tl.constexpr(int(Activation.SIGMOID))


def norm_and_gate(
    values: Tensor,
    dtype: torch.dtype = torch.float32,
    *,
    norm: Tensor | None = None,
    epsilon: float = 0.0,
    scale: float = 1.0,
    gates: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """Returns `scale * rms_norm(values) * activation(gates)`, as [rows, width].

    The norm and the gates are each optional. One column of gates serves a whole row.
    """
    rows, width = values.shape
    segment = min(width, _SEGMENT) if norm is None else len(norm)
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
        x *= tl.rsqrt(tl.sum(x * x) / segment + epsilon) * tl.load(norm + lanes, inside, 0)
    if gates is not None:
        gate = tl.load(gates + row * gate_stride + columns * GATE_PER_COLUMN, inside, 0).to(
            tl.float32
        )
        if ACTIVATION == _SIGMOID:
            x *= tl.sigmoid(gate)
        elif ACTIVATION == _GELU:  # (1 + tanh(a)) / 2 is sigmoid(2a)
            x *= gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
        else:
            x *= gate * tl.sigmoid(gate)
    tl.store(out + row * width + columns, x * scale, inside)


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
    ranks = tl.full((BLOCK,), TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = tl.argmax(tl.where(inside & (ranks == TOP_K), priorities, -float("inf")), 0)
        ranks = tl.where(experts == best, rank, ranks)
    selected = ranks < TOP_K
    if NORMALISES:
        scores /= tl.sum(tl.where(selected, scores, 0)) + epsilon
    if scales is not None:
        scores *= tl.load(scales + experts, inside, 0)
    places = out + row * 2 * TOP_K + ranks
    tl.store(places, tl.where(tl.load(chunks + row) < 0, -1, experts), selected)
    tl.store(places + TOP_K, scores * scale, selected)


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
