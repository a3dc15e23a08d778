"""What maps each row by itself: norms, gates, routing, and the sum of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmbus.kernels.operations import Activation, Router
from llmbus.kernels.triton.batch_metadata import BatchMetadata

_STRETCH = 1024  # of a row, for one program, where no norm needs more
_GELU, _SIGMOID = tl.constexpr(int(Activation.GELU)), tl.constexpr(int(Activation.SIGMOID))


def blend(
    values: Tensor,
    dtype: torch.dtype = torch.float32,
    *,
    norm: Tensor | None = None,
    epsilon: float = 0.0,
    scale: float = 1.0,
    gates: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """`scale * normalise(values) * activation(gates)`. One column of gates serves a whole row."""
    rows, width = values.shape
    stretch = min(width, _STRETCH) if norm is None else len(norm)
    block = triton.next_power_of_2(stretch)
    gate_stride, gate_step = (0, 0) if gates is None else (gates.stride(0), gates.shape[1] > 1)
    out = values.new_empty(rows, width, dtype=dtype)
    _blend[rows, triton.cdiv(width, stretch)](
        values,
        values.stride(0),
        norm,
        gates,
        gate_stride,
        out,
        width,
        stretch,
        float(epsilon),
        float(scale),
        GATE_STEP=int(gate_step),
        ACTIVATION=int(activation or 0),
        BLOCK=block,
        num_warps=8 if block > 2048 else 4,
    )
    return out


@triton.jit
def _blend(
    values: tl.tensor,
    stride: tl.tensor,
    norm: tl.tensor | None,
    gates: tl.tensor | None,
    gate_stride: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    stretch: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    GATE_STEP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    columns = tl.program_id(1) * stretch + lanes
    inside = (lanes < stretch) & (columns < width)
    x = tl.load(values + row * stride + columns, inside, 0).to(tl.float32)
    if norm is not None:
        x *= tl.rsqrt(tl.sum(x * x) / stretch + epsilon) * tl.load(norm + lanes, inside, 0)
    if gates is not None:
        gate = tl.load(gates + row * gate_stride + columns * GATE_STEP, inside, 0).to(tl.float32)
        if ACTIVATION == _SIGMOID:
            x *= tl.sigmoid(gate)
        elif ACTIVATION == _GELU:  # (1 + tanh(a)) / 2 is sigmoid(2a)
            x *= gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
        else:
            x *= gate * tl.sigmoid(gate)
    tl.store(out + row * width + columns, x * scale, inside)


def route(op: Router, layout: BatchMetadata, logits: Tensor) -> Tensor:
    """A row of padding chooses expert -1, so that no weights are read for it."""
    out = logits.new_empty(len(logits), 2 * op.chosen, dtype=torch.float32)
    _route[len(logits),](
        logits,
        layout.pieces,
        op.bias,
        op.scales,
        out,
        float(op.epsilon),
        float(op.scale),
        EXPERTS=op.experts,
        CHOSEN=op.chosen,
        SIGMOID=op.sigmoid,
        NORMALISES=op.normalises,
        BLOCK=triton.next_power_of_2(op.experts),
    )
    return out


@triton.jit
def _route(
    logits: tl.tensor,
    pieces: tl.tensor,
    bias: tl.tensor | None,
    scales: tl.tensor | None,
    out: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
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
    merits = scores
    if bias is not None:
        merits += tl.load(bias + experts, inside, 0)
    merits = tl.where(merits == merits, merits, 0)
    ranks = tl.full((BLOCK,), CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        best = tl.argmax(tl.where(inside & (ranks == CHOSEN), merits, -float("inf")), 0)
        ranks = tl.where(experts == best, rank, ranks)
    chosen = ranks < CHOSEN
    if NORMALISES:
        scores /= tl.sum(tl.where(chosen, scores, 0)) + epsilon
    if scales is not None:
        scores *= tl.load(scales + experts, inside, 0)
    places = out + row * 2 * CHOSEN + ranks
    tl.store(places, tl.where(tl.load(pieces + row) < 0, -1, experts), chosen)
    tl.store(places + CHOSEN, scores * scale, chosen)


def combine(chosen: int, products: Tensor, routing: Tensor) -> Tensor:
    rows, width = len(products), products.shape[1] // chosen
    out = products.new_empty(rows, width, dtype=torch.float32)
    _combine[rows, triton.cdiv(width, _STRETCH)](
        products, routing, out, width, CHOSEN=chosen, BLOCK=_STRETCH
    )
    return out


@triton.jit
def _combine(
    products: tl.tensor,
    routing: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in range(CHOSEN):
        product = tl.load(products + (row * CHOSEN + choice) * width + columns, columns < width, 0)
        total += product * tl.load(routing + (2 * row + 1) * CHOSEN + choice)
    tl.store(out + row * width + columns, total, columns < width)
