"""The torch reference for layers whose cache is a state of fixed size. `torch_kernels.py` uses it.

A slot is an index into `states`. A chunk starts from the state in one slot, and may save states in
others.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from llmbus.kernels.interface import ForwardBatch, SequenceChunk
from llmbus.kernels.operations import Convolution, DeltaRule

_SCAN_ROWS = 64  # The delta rule takes this many rows at once.


def convolve(op: Convolution, states: Tensor, batch: ForwardBatch, x: Tensor) -> Tensor:
    """Runs a causal convolution. `states` is [slots, taps - 1, channels], the latest inputs."""
    channels, taps = op.weight.shape
    inputs = x[:, :channels] * x[:, 2 * channels :] if op.gated else x[:, :channels]
    results = []
    for chunk, rows in _chunk_rows(batch):
        past = x.new_zeros(taps - 1, channels) if chunk.state is None else states[chunk.state]
        line = torch.cat([past, inputs[rows]])
        results.append((line.unfold(0, taps, 1) * op.weight).sum(2))
        for position, slot in chunk.saves:
            states[slot] = line[position - chunk.start :][: taps - 1]
    out = torch.cat(results) if op.bias is None else torch.cat(results) + op.bias
    return out * x[:, channels : 2 * channels] if op.gated else functional.silu(out)


def delta_rule(
    op: DeltaRule, states: Tensor, batch: ForwardBatch, x: Tensor, other: Tensor
) -> Tensor:
    """Runs the gated delta rule and its norm. `states` is [slots, heads, key_dim, value_dim]."""
    keys_width, values_width = op.key_heads * op.key_dim, op.heads * op.value_dim
    query, key, value = x.split([keys_width, keys_width, values_width], dim=1)
    _, gates, beta, time = other.split([x.shape[1], values_width, op.heads, op.heads], dim=1)
    by_head = [  # each [heads, rows, ...]
        _unit_heads(op, query) * op.key_dim**-0.5,
        _unit_heads(op, key),
        value.unflatten(1, (op.heads, -1)).transpose(0, 1),
        beta.sigmoid().T[..., None],
        (-op.rates * functional.softplus(time + op.time_bias)).T[..., None],
    ]
    results = []
    for chunk, rows in _chunk_rows(batch):
        shape = op.heads, op.key_dim, op.value_dim
        state = x.new_zeros(shape) if chunk.state is None else states[chunk.state]
        saves, first = dict(chunk.saves), rows.start
        for end in sorted(
            {*range(chunk.start + _SCAN_ROWS, chunk.end, _SCAN_ROWS), *saves, chunk.end}
        ):
            block = slice(first, first := rows.start + end - chunk.start)
            out, state = _advance(state, *(each[:, block] for each in by_head))
            results.append(out)
            if end in saves:
                states[saves[end]] = state
    out = torch.cat(results, dim=1).transpose(0, 1)
    out = functional.rms_norm(out, (op.value_dim,), op.norm, op.epsilon)
    return out.flatten(1) * functional.silu(gates)


def _advance(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs a block of rows, and returns their outputs, [heads, rows, value_dim], and the new state.

    For each row, the state decays, gains the outer product of the key and `beta * (value - key @
    state)`, and is then read with the query. Each row's gain depends on those before it, which
    makes them one triangular system.
    """
    since_start = log_decay.clamp(min=-30).cumsum(1)
    between = (since_start - since_start.mT).tril().exp().tril()  # [heads, later, earlier]
    surprises = beta * (value - since_start.exp() * key @ state)
    overlaps = beta * key @ key.mT * between
    gains = torch.linalg.solve_triangular(overlaps, surprises, upper=False, unitriangular=True)
    out = since_start.exp() * query @ state + (query @ key.mT * between) @ gains
    return out, since_start[:, -1:].exp() * state + (key.mT * between[:, -1:]) @ gains


def _unit_heads(op: DeltaRule, x: Tensor) -> Tensor:
    """Scales queries or keys to length 1, and repeats them to [heads, rows, key_dim]."""
    heads = x.unflatten(1, (op.key_heads, -1)).transpose(0, 1)
    heads = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    times = op.heads // op.key_heads
    unit: Tensor = heads.repeat(times, 1, 1) if op.tiled else heads.repeat_interleave(times, 0)
    return unit


def _chunk_rows(batch: ForwardBatch) -> Iterator[tuple[SequenceChunk, slice]]:
    starts = batch.starts.tolist()
    return zip(batch.chunks, map(slice, starts, starts[1:]), strict=True)
