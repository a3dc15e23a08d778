"""The matmuls that cuBLAS lacks: with quantized weights, and grouped by expert.

A tile of weights is dequantized to the activations' dtype as it is read, so activations are not
rounded to 8 bits as they are on a CPU.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmbus.kernels.formats import Matrix
from llmbus.kernels.triton.dequantize import dequantize, format_arguments

FEW_ROWS = 32
# The tile for few rows is narrow, so that every SM reads weights.
_FEW = {"ROWS": 16, "COLUMNS": 32, "DEPTH": 128}
_MANY = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 64}


class ExpertGroups(NamedTuple):
    """The rows that each expert serves. A pair is a row and one of its top-k choices."""

    members: Tensor  # [experts, pairs]: each expert's line starts with the indices of its pairs
    counts: Tensor  # [experts]
    top_k: int


def group(routing: Tensor, experts: int) -> ExpertGroups:
    """Sorts the pairs of a routing by expert, without a host sync."""
    top_k = routing.shape[1] // 2
    pairs = len(routing) * top_k
    members = routing.new_empty(experts, pairs, dtype=torch.int32)
    counts = routing.new_empty(experts, dtype=torch.int32)
    _group[experts,](routing, members, counts, pairs, TOP_K=top_k, BLOCK=512)
    return ExpertGroups(members, counts, top_k)


@triton.jit(do_not_specialize=["pairs"])
def _group(
    routing: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = tl.load(routing + pair + pair // TOP_K * TOP_K, pair < pairs, -1) == expert
        before = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(members + expert * pairs + before, pair, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, count)


def multiply(x: Tensor, weight: Tensor | Matrix, groups: ExpertGroups | None = None) -> Tensor:
    """Returns `x @ weight.T` as fp32 [rows, outputs].

    With `groups`, `weight` has a first dimension of experts, and the result has a row for each
    pair. `x` then has a row for each pair too, or one for all the pairs of a token.
    """
    stored = weight.panels if isinstance(weight, Matrix) else weight
    outputs = weight.outputs if isinstance(weight, Matrix) else weight.shape[-2]
    members, counts, top_k = groups or (None, None, 1)
    rows = len(x) if members is None else members.shape[1]
    tile = _FEW if rows <= FEW_ROWS * top_k else _MANY
    out = x.new_empty(rows, outputs, dtype=torch.float32)
    blocks = triton.cdiv(rows, tile["ROWS"]) if counts is None else len(counts)
    _multiply[triton.cdiv(outputs, tile["COLUMNS"]), blocks](
        x,
        stored,
        stored.stride(0),
        members,
        counts,
        out,
        rows,
        rows // len(x),
        outputs,
        INPUTS=x.shape[1],
        **format_arguments(weight),
        **tile,
        num_stages=2,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    expert_stride: tl.tensor,
    members: tl.tensor | None,
    counts: tl.tensor | None,
    out: tl.tensor,
    rows: tl.tensor,
    repeats: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    table: tl.tensor | None,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    block = tl.program_id(1)  # It numbers a block of rows or, with groups, an expert.
    if counts is None:
        begin, end = block * ROWS, tl.minimum(rows, (block + 1) * ROWS)
    else:
        begin, end = 0, tl.load(counts + block)
        weight += block.to(tl.int64) * expert_stride
    for first in range(begin, end, ROWS):
        own = first + tl.arange(0, ROWS)
        live = own < end
        if members is not None:
            own = tl.load(members + block * rows + own, live, 0)
        own_rows = own.to(tl.int64)[:, None]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, INPUTS, DEPTH):
            lanes = depth + tl.arange(0, DEPTH)
            left = x + own_rows // repeats * INPUTS + lanes[None, :]
            left = tl.load(left, live[:, None] & (lanes[None, :] < INPUTS), 0)
            if LAYOUT is not None:
                right = dequantize(weight, columns, outputs, depth, table, LAYOUT, DEPTH)
            else:
                inside = (lanes[:, None] < INPUTS) & (columns[None, :] < outputs)
                right = tl.load(weight + columns[None, :] * INPUTS + lanes[:, None], inside, 0)
            total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
        wanted = live[:, None] & (columns[None, :] < outputs)
        tl.store(out + own_rows * outputs + columns[None, :], total, wanted)


def look_up(weight: Matrix, ids: Tensor) -> Tensor:
    """Dequantizes the rows `ids` of a quantized embedding, to fp32 [ids, inputs]."""
    out = ids.new_empty(len(ids), weight.inputs, dtype=torch.float32)
    _look_up[len(ids), triton.cdiv(weight.inputs, 512)](
        weight.panels,
        ids,
        out,
        weight.outputs,
        INPUTS=weight.inputs,
        **format_arguments(weight),
        DEPTH=512,
    )
    return out


@triton.jit
def _look_up(
    panels: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    table: tl.tensor | None,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, depth = tl.program_id(0), tl.program_id(1) * DEPTH
    column = tl.load(ids + row + tl.arange(0, 1))
    values = dequantize(panels, column, outputs, depth, table, LAYOUT, DEPTH)
    lanes = depth + tl.arange(0, DEPTH)[:, None]
    tl.store(out + row * INPUTS + lanes, values, lanes < INPUTS)
