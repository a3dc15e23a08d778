"""Paged attention in three launches: RoPE and the KV write, split-KV flash attention, and a merge.

Scores never leave a Triton program, so memory does not grow with the context.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmbus.kernels.interface import PAGE_TOKENS
from llmbus.kernels.operations import Attention
from llmbus.kernels.paged_attention import PagedCache
from llmbus.kernels.triton.batch_metadata import BatchMetadata

_PAGE = tl.constexpr(PAGE_TOKENS)
_MAX_KV_SPLITS = 16
# This bounds a tile of queries, of keys or of values. The smaller GPUs have 99 KiB of shared memory
# for all three.
_TILE_BYTES = 16 << 10
_NO_WINDOW = 1 << 30


def attend(
    op: Attention,
    cache: PagedCache,
    metadata: BatchMetadata,
    x: Tensor,
    rotation: Tensor | None,
    sm_count: int,
) -> Tensor:
    """Runs an `Attention` operation on `x`, and returns [rows, heads * head_dim]."""
    rows, dtype = len(x), op.format.dtype
    # A tile's sides are powers of two.
    height, width = triton.next_power_of_2(op.heads), max(16, triton.next_power_of_2(op.head_dim))
    sizes = {"HEADS": op.heads, "DIM": op.head_dim, "WIDTH": width}
    tables = metadata.window_tables if op.window else metadata.tables
    where = metadata.positions, metadata.chunks, tables, metadata.pages

    query = x.new_empty(rows, op.heads, op.head_dim, dtype=dtype)
    _rope_and_store[rows,](
        x,
        rotation,
        op.query_norm,
        op.key_norm,
        query,
        cache.keys,
        cache.values,
        *where,
        float(op.epsilon),
        HALF=0 if rotation is None else rotation.shape[1] // 2,
        KV_HEADS=op.kv_heads,
        KV_INPUTS=op.kv_inputs,
        VALUE_NORM=op.value_norm,
        GATED=op.gated,
        HEIGHT=height,
        KV_HEIGHT=triton.next_power_of_2(op.kv_heads),
        **sizes,
        num_warps=8,
    )

    # Few rows cannot keep a GPU busy, unless each one's keys are divided among programs.
    splits = max(1, min(_MAX_KV_SPLITS, 4 * sm_count // (rows * op.kv_heads)))
    partial_out = x.new_empty(rows, splits, op.heads, op.head_dim, dtype=torch.float32)
    lse = x.new_empty(rows, splits, op.heads, dtype=torch.float32)
    fitting = max(16, min(64, _TILE_BYTES // (width * dtype.itemsize)))
    group = triton.next_power_of_2(op.heads // op.kv_heads)
    _attend[rows, op.kv_heads, splits](
        query,
        cache.keys,
        cache.values,
        *where,
        metadata.starts,
        metadata.last_seen if op.bidirectional else metadata.positions,
        partial_out,
        lse,
        float(op.scale),
        op.window or _NO_WINDOW,
        KV_HEADS=op.kv_heads,
        QUERIES=max(group, fitting if metadata.long_chunks else 16),
        KEYS=fitting,
        **sizes,
        num_stages=2,
    )

    out = x.new_empty(rows, op.heads * op.head_dim, dtype=dtype)
    gates = x if op.gated else None
    _merge[rows,](
        partial_out,
        lse,
        op.sinks,
        gates,
        x.stride(0),
        out,
        splits,
        HEIGHT=height,
        **sizes,
        num_warps=8,
    )
    return out


@triton.jit
def _rope_and_store(
    x: tl.tensor,
    rotation: tl.tensor | None,
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    chunks: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    epsilon: tl.tensor,
    HALF: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_INPUTS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    GATED: tl.constexpr,
    HEIGHT: tl.constexpr,
    KV_HEIGHT: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Normalises and rotates one row. Its queries go to `query`, and the rest to the KV cache."""
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.load(chunks + row)
    if chunk < 0:
        return
    HEAD_STRIDE: tl.constexpr = (1 + GATED) * DIM
    x += row * (HEADS * HEAD_STRIDE + KV_INPUTS * KV_HEADS * DIM)
    heads, lanes, inside = _heads(HEADS, HEIGHT, DIM, WIDTH)
    out = _norm_and_rope(
        x + heads * HEAD_STRIDE, lanes, inside, query_norm, rotation, row, epsilon, HALF, DIM
    )
    if rotation is not None:
        out *= tl.load(rotation + row * (2 * HALF + 1) + 2 * HALF)
    tl.store(query + (row * HEADS + heads) * DIM + lanes, _overflow_as_nan(out, query), inside)

    if KV_INPUTS:
        heads, lanes, inside = _heads(KV_HEADS, KV_HEIGHT, DIM, WIDTH)
        slot = _slots(pages + tl.load(tables + chunk), tl.load(positions + row), True)
        places = (slot * KV_HEADS + heads) * DIM + lanes
        raw = x + HEADS * HEAD_STRIDE + heads * DIM
        key = _norm_and_rope(raw, lanes, inside, key_norm, rotation, row, epsilon, HALF, DIM)
        tl.store(keys + places, _overflow_as_nan(key, keys), inside)
        value = tl.load(raw + (KV_INPUTS - 1) * KV_HEADS * DIM + lanes, inside, 0).to(tl.float32)
        if VALUE_NORM:
            value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / DIM + epsilon)
        tl.store(values + places, value, inside)


@triton.jit
def _overflow_as_nan(heads: tl.tensor, destination: tl.tensor) -> tl.tensor:
    """Turns values that fp16 cannot hold into NaN, which fails the request.

    Infinity could give a score of minus infinity, and so hide a token without any error.
    """
    if destination.dtype.element_ty == tl.float16:
        heads = tl.where(tl.abs(heads) < 65520, heads, float("nan"))  # The rest round to infinity.
    return heads


@triton.jit
def _norm_and_rope(
    heads: tl.tensor,
    lanes: tl.tensor,
    inside: tl.tensor,
    norm: tl.tensor | None,
    rotation: tl.tensor | None,
    row: tl.tensor,
    epsilon: tl.tensor,
    HALF: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Loads heads, and applies any RMS norm and then RoPE. `heads` points at the start of each."""
    low, rotated = lanes < HALF, lanes < 2 * HALF
    partners = tl.where(low, lanes + HALF, lanes - HALF)
    own = tl.load(heads + lanes, inside, 0).to(tl.float32)
    other = tl.load(heads + partners, inside & rotated, 0).to(tl.float32)
    if norm is not None:
        size = tl.rsqrt(tl.sum(own * own, 1)[:, None] / DIM + epsilon)
        own *= size * tl.load(norm + lanes, lanes < DIM, 0)
        other *= size * tl.load(norm + partners, rotated, 0)
    if rotation is not None:
        cosines = rotation + row * (2 * HALF + 1) + tl.minimum(lanes, partners)
        cos, sin = tl.load(cosines, rotated, 1), tl.load(cosines + HALF, rotated, 0)
        own = own * cos + tl.where(low, -other, other) * sin
    return own


@triton.jit(do_not_specialize=["window"])
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    chunks: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    starts: tl.tensor,
    last_seen: tl.tensor,
    partial_out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Computes flash attention for one tile of queries, over one split of their keys.

    A tile has the query heads of one KV head, for as many rows of one chunk as it can hold. For
    each query, it stores the weighted mean of the values and the log-sum-exp of the scores.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    ROWS: tl.constexpr = QUERIES // GROUP
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    chunk = tl.load(chunks + row)
    if chunk < 0:
        return
    if (row - tl.load(starts + chunk)) % ROWS != 0:  # An earlier row's tile holds it.
        return
    count = tl.minimum(ROWS, tl.load(starts + chunk + 1) - row)
    position, table = tl.load(positions + row), pages + tl.load(tables + chunk)
    tile, lanes = tl.arange(0, QUERIES), tl.arange(0, WIDTH)[None, :]
    later, heads = tile // GROUP, kv_head * GROUP + tile % GROUP
    rows, live = (row + later).to(tl.int64), later < count
    inside = live[:, None] & (lanes < DIM)
    q = tl.load(query + (rows * HEADS + heads)[:, None] * DIM + lanes, inside, 0)

    last = tl.load(last_seen + rows, live, -1)
    tile_end = tl.load(last_seen + row + count - 1) + 1  # No row sees more than a later one.
    oldest, splits = tl.maximum(position + 1 - window, 0), tl.num_programs(2)
    split_keys = tl.cdiv(tile_end - oldest, splits * KEYS) * KEYS
    begin = oldest + split * split_keys
    end = tl.minimum(begin + split_keys, tile_end)
    row_max = tl.full(
        (QUERIES,), -1e30, tl.float32
    )  # It starts finite, since a row may see none of this split's keys.
    row_sum = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    for first in range(begin, end, KEYS):
        seen = first + tl.arange(0, KEYS)
        places = (_slots(table, seen, seen < end) * KV_HEADS + kv_head)[:, None] * DIM + lanes
        written = (seen < end)[:, None] & (lanes < DIM)
        k = tl.load(keys + places, written, 0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        distance = (position + later)[:, None] - seen[None, :]
        visible = (seen[None, :] <= last[:, None]) & (distance < window) & (seen < end)[None, :]
        scores = tl.where(visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        v = tl.load(values + places, written, 0)
        total = tl.dot(weights.to(v.dtype), v, total * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)

    row_sum = tl.where(row_sum == 0, 1, row_sum)
    results = (rows * splits + split) * HEADS + heads
    tl.store(partial_out + results[:, None] * DIM + lanes, total / row_sum[:, None], inside)
    tl.store(lse + results, row_max + tl.log(row_sum), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partial_out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor | None,
    gates: tl.tensor | None,
    stride: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEIGHT: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Combines the splits of one row by their log-sum-exps, and applies any output gates."""
    row = tl.program_id(0).to(tl.int64)
    heads, lanes, inside = _heads(HEADS, HEIGHT, DIM, WIDTH)
    row_max, row_sum = tl.full(heads.shape, -1e30, tl.float32), tl.zeros(heads.shape, tl.float32)
    total = tl.zeros(inside.shape, tl.float32)
    if sinks is not None:  # A sink is one more split, whose values are zeros.
        row_max, row_sum = tl.load(sinks + heads, heads < HEADS, 0), row_sum + 1
    for split in range(splits):
        results = (row * splits + split) * HEADS + heads
        own = tl.load(lse + results, heads < HEADS, 0)
        new_max = tl.maximum(row_max, own)
        weight, rescale = tl.exp(own - new_max), tl.exp(row_max - new_max)
        total = total * rescale + weight * tl.load(partial_out + results * DIM + lanes, inside, 0)
        row_max, row_sum = new_max, row_sum * rescale + weight
    total /= row_sum
    if gates is not None:
        gate = tl.load(gates + row * stride + (2 * heads + 1) * DIM + lanes, inside, 0)
        total *= tl.sigmoid(gate.to(tl.float32))
    tl.store(out + (row * HEADS + heads) * DIM + lanes, total, inside)


@triton.jit
def _heads(
    COUNT: tl.constexpr, HEIGHT: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns the head and lane indices of a tile of whole heads, and a mask of the real ones."""
    heads = tl.arange(0, HEIGHT)[:, None]
    lanes = tl.arange(0, WIDTH)[None, :]
    return heads, lanes, (heads < COUNT) & (lanes < DIM)


@triton.jit
def _slots(table: tl.tensor, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Maps positions to slots of the KV cache, through the block table that `table` points at."""
    return tl.load(table + positions // _PAGE, wanted, 0).to(tl.int64) * _PAGE + positions % _PAGE
