"""The Triton kernels for causal convolutions, the gated delta rule and Mamba-2's scan.

A Triton program takes the rows of one chunk in turn, and keeps its part of the state in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llmbus.kernels.operations import Activation, Convolution, DeltaRule, SelectiveScan
from llmbus.kernels.triton.batch_metadata import BatchMetadata
from llmbus.kernels.triton.rowwise import norm_and_gate

_CHANNELS = 128
_STRIP = 32  # One program takes this many columns of a head's state.


def convolve(op: Convolution, states: Tensor, metadata: BatchMetadata, x: Tensor) -> Tensor:
    channels, taps = op.weight.shape
    out = x.new_empty(len(x), channels, dtype=torch.float32)
    _convolve[metadata.chunk_count, triton.cdiv(channels, _CHANNELS)](
        x[:, op.first :],
        x.stride(0),
        op.weight,
        op.bias,
        states,
        metadata.starts,
        metadata.state_reads,
        metadata.state_writes,
        out,
        channels,
        TAPS=taps,
        GATED=op.gated,
        RING=triton.next_power_of_2(taps),
        BLOCK=_CHANNELS,
    )
    return out


@triton.jit
def _convolve(
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    states: tl.tensor,
    starts: tl.tensor,
    state_reads: tl.tensor,
    state_writes: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Convolves one chunk. The latest inputs lie in a ring, since registers cannot be shifted."""
    chunk = tl.program_id(0)
    places = tl.arange(0, RING)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = columns < channels
    in_ring = inside & (places < TAPS)
    slot = tl.load(state_reads + chunk).to(tl.int64)
    ring = tl.zeros((RING, BLOCK), tl.float32)
    if slot >= 0:
        past = states + (slot * (TAPS - 1) + places) * channels + columns
        ring = tl.load(past, inside & (places < TAPS - 1), 0)
    tl.debug_barrier()  # Another thread may write what this one has just read.
    first = tl.load(starts + chunk)
    for row in range(first, tl.load(starts + chunk + 1)):
        taps = (places + TAPS - (row - first) % TAPS) % TAPS  # the tap of each place in the ring
        inputs = x + row * stride + columns
        latest = tl.load(inputs, inside, 0).to(tl.float32)
        if GATED:
            latest *= tl.load(inputs + 2 * channels, inside, 0).to(tl.float32)
        ring = tl.where(in_ring & (taps == TAPS - 1), latest, ring)
        result = tl.sum(ring * tl.load(weight + columns * TAPS + taps, in_ring, 0), 0)[None, :]
        if bias is not None:
            result += tl.load(bias + columns, inside, 0)
        if GATED:
            result *= tl.load(inputs + channels, inside, 0).to(tl.float32)
        else:
            result *= tl.sigmoid(result)
        tl.store(out + row * channels + columns, result, inside)
        target = tl.load(state_writes + row).to(tl.int64)
        if target >= 0:
            saved = states + (target * (TAPS - 1) + taps - 1) * channels + columns
            tl.store(saved, ring, in_ring & (taps > 0))


def delta_rule(
    op: DeltaRule,
    states: Tensor,
    metadata: BatchMetadata,
    x: Tensor,
    other: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    width = op.heads * op.value_dim
    _, gates, rest = other.split([x.shape[1], width, 2 * op.heads], dim=1)
    out = x.new_empty(len(x), width, dtype=torch.float32)
    _delta_rule[metadata.chunk_count, op.heads, triton.cdiv(op.value_dim, _STRIP)](
        x,
        rest,
        rest.stride(0),
        op.rates,
        op.time_bias,
        states,
        metadata.starts,
        metadata.state_reads,
        metadata.state_writes,
        out,
        op.key_dim**-0.5,
        HEADS=op.heads,
        KEY_HEADS=op.key_heads,
        KEY_DIM=op.key_dim,
        VALUE_DIM=op.value_dim,
        TILED=op.tiled,
        HEIGHT=triton.next_power_of_2(op.key_dim),
        STRIP=_STRIP,
    )
    silu = Activation.SILU
    return norm_and_gate(out, dtype, norm=op.norm, epsilon=op.epsilon, gates=gates, activation=silu)


@triton.jit
def _delta_rule(
    x: tl.tensor,
    betas_and_times: tl.tensor,
    stride: tl.tensor,
    rates: tl.tensor,
    time_bias: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    state_reads: tl.tensor,
    state_writes: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    HEIGHT: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    chunk, head = tl.program_id(0), tl.program_id(1)
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    lanes, columns = tl.arange(0, HEIGHT), tl.program_id(2) * STRIP + tl.arange(0, STRIP)
    is_lane, is_column = lanes < KEY_DIM, columns < VALUE_DIM
    inside = is_lane[:, None] & is_column[None, :]
    own = states + (head * KEY_DIM + lanes[:, None]) * VALUE_DIM + columns[None, :]
    slot = tl.load(state_reads + chunk).to(tl.int64)
    state = tl.zeros((HEIGHT, STRIP), tl.float32)
    if slot >= 0:
        state = tl.load(own + slot * SLOT, inside, 0)
    rate, bias = tl.load(rates + head), tl.load(time_bias + head)
    for row in range(tl.load(starts + chunk), tl.load(starts + chunk + 1)):
        inputs = x + row * (2 * KEYS + HEADS * VALUE_DIM)
        query = _unit(inputs + key_head * KEY_DIM + lanes, is_lane) * scale
        key = _unit(inputs + KEYS + key_head * KEY_DIM + lanes, is_lane)
        value = tl.load(inputs + 2 * KEYS + head * VALUE_DIM + columns, is_column, 0)
        beta = tl.sigmoid(tl.load(betas_and_times + row * stride + head).to(tl.float32))
        time = tl.load(betas_and_times + row * stride + HEADS + head).to(tl.float32) + bias

        state *= tl.exp(-rate * _softplus(time))
        state += key * (beta * (value - tl.sum(key * state, 0)))[None, :]
        results = out + (row * HEADS + head) * VALUE_DIM + columns
        tl.store(results, tl.sum(query * state, 0), is_column)
        target = tl.load(state_writes + row).to(tl.int64)
        if target >= 0:
            tl.store(own + target * SLOT, state, inside)


def selective_scan(
    op: SelectiveScan,
    states: Tensor,
    metadata: BatchMetadata,
    x: Tensor,
    other: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    out = x.new_empty(len(x), op.heads * op.head_dim, dtype=torch.float32)
    _selective_scan[metadata.chunk_count, op.heads, triton.cdiv(op.head_dim, _STRIP)](
        x,
        other,
        op.rates,
        op.time_bias,
        op.skip,
        states,
        metadata.starts,
        metadata.state_reads,
        metadata.state_writes,
        out,
        HEADS=op.heads,
        GROUPS=op.groups,
        STATE_DIM=op.state_dim,
        HEAD_DIM=op.head_dim,
        HEIGHT=triton.next_power_of_2(op.state_dim),
        STRIP=_STRIP,
    )
    return norm_and_gate(out, dtype, norm=op.norm, groups=op.groups, epsilon=op.epsilon)


@triton.jit
def _selective_scan(
    x: tl.tensor,
    other: tl.tensor,
    rates: tl.tensor,
    time_bias: tl.tensor,
    skips: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    state_reads: tl.tensor,
    state_writes: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """Scans one strip of one head over one chunk, and gates its results for the norm."""
    OUTPUTS: tl.constexpr = HEADS * HEAD_DIM
    INPUTS: tl.constexpr = OUTPUTS + 2 * GROUPS * STATE_DIM
    SLOT: tl.constexpr = OUTPUTS * STATE_DIM
    chunk, head = tl.program_id(0), tl.program_id(1)
    lanes, columns = tl.arange(0, HEIGHT), tl.program_id(2) * STRIP + tl.arange(0, STRIP)
    is_lane, is_column = lanes < STATE_DIM, columns < HEAD_DIM
    inside = is_lane[:, None] & is_column[None, :]
    own = states + (head * STATE_DIM + lanes[:, None]) * HEAD_DIM + columns[None, :]
    slot = tl.load(state_reads + chunk).to(tl.int64)
    state = tl.zeros((HEIGHT, STRIP), tl.float32)
    if slot >= 0:
        state = tl.load(own + slot * SLOT, inside, 0)
    rate, bias, skip = tl.load(rates + head), tl.load(time_bias + head), tl.load(skips + head)
    places, of_group = head * HEAD_DIM + columns, head // (HEADS // GROUPS) * STATE_DIM + lanes
    for row in range(tl.load(starts + chunk), tl.load(starts + chunk + 1)):
        inputs, gates = x + row * INPUTS, other + row * (OUTPUTS + INPUTS + HEADS)
        value = tl.load(inputs + places, is_column, 0)
        writes = tl.load(inputs + OUTPUTS + of_group, is_lane, 0)
        reads = tl.load(inputs + OUTPUTS + GROUPS * STATE_DIM + of_group, is_lane, 0)
        step = _softplus(tl.load(gates + OUTPUTS + INPUTS + head).to(tl.float32) + bias)
        gate = tl.load(gates + places, is_column, 0).to(tl.float32)

        state = state * tl.exp(-rate * step) + writes[:, None] * (value * step)[None, :]
        result = tl.sum(reads[:, None] * state, 0) + skip * value
        tl.store(out + row * OUTPUTS + places, result * gate * tl.sigmoid(gate), is_column)
        target = tl.load(state_writes + row).to(tl.int64)
        if target >= 0:
            tl.store(own + target * SLOT, state, inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def _unit(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Loads a vector, scales it to length 1, and returns it as a column."""
    x = tl.load(pointers, inside, 0).to(tl.float32)
    return (x * tl.rsqrt(tl.sum(x * x) + 1e-6))[:, None]
