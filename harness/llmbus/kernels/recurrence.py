"""The torch reference for layers whose cache is a state of fixed size. `torch_kernels.py` uses it.

A slot is an index into `states`. A chunk starts from the state in one slot, and may save states in
others.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from llmbus.kernels.interface import ForwardBatch, SequenceChunk
from llmbus.kernels.operations import Convolution, DeltaRule, Recurrent, SelectiveScan

_SCAN_ROWS = 64  # The delta rule and the selective scan take this many rows at once.


def state_shape(op: Recurrent) -> tuple[int, ...]:
    """Returns the shape of one slot of the operation's `states`."""
    if isinstance(op, DeltaRule):
        return op.heads, op.key_dim, op.value_dim
    if isinstance(op, SelectiveScan):
        return op.heads, op.state_dim, op.head_dim
    channels, taps = op.weight.shape
    return taps - 1, channels


def convolve(op: Convolution, states: Tensor, batch: ForwardBatch, x: Tensor) -> Tensor:
    """Runs a causal convolution. `states` is [slots, taps - 1, channels], the latest inputs."""
    channels, taps = op.weight.shape
    x = x[:, op.first :]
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
    out = _in_blocks(_advance_delta_rule, states, batch, by_head)
    out = functional.rms_norm(out, (op.value_dim,), op.norm, op.epsilon)
    return out.flatten(1) * functional.silu(gates)


def selective_scan(
    op: SelectiveScan, states: Tensor, batch: ForwardBatch, x: Tensor, other: Tensor
) -> Tensor:
    """Runs Mamba-2's scan and its norm. `states` is [slots, heads, state_dim, head_dim]."""
    width = op.heads * op.head_dim
    inputs = torch.unflatten(x[:, :width], 1, (op.heads, -1))
    groups = torch.unflatten(x[:, width:], 1, (2, op.groups, -1))
    writes, reads = groups.repeat_interleave(op.heads // op.groups, 2).unbind(1)
    steps = functional.softplus(other[:, -op.heads :] + op.time_bias)[..., None]
    by_row = reads, writes, inputs * steps, -op.rates[:, None] * steps
    out = _in_blocks(_advance_scan, states, batch, [each.transpose(0, 1) for each in by_row])
    gated = (out + op.skip[:, None] * inputs).flatten(1) * functional.silu(other[:, :width])
    grouped = torch.unflatten(gated, 1, (op.groups, -1))
    return functional.rms_norm(grouped, grouped.shape[2:], None, op.epsilon).flatten(1) * op.norm


def _in_blocks(
    advance: Callable[..., tuple[Tensor, Tensor]],
    states: Tensor,
    batch: ForwardBatch,
    by_head: Sequence[Tensor],
) -> Tensor:
    """Runs each chunk in blocks that end wherever a state is saved, and gives [rows, heads, dim].

    `advance` takes a state and a block of each of `by_head`, which are [heads, rows, ...].
    """
    results = []
    for chunk, rows in _chunk_rows(batch):
        state = states.new_zeros(states.shape[1:]) if chunk.state is None else states[chunk.state]
        saves, first = dict(chunk.saves), rows.start
        for end in sorted(
            {*range(chunk.start + _SCAN_ROWS, chunk.end, _SCAN_ROWS), *saves, chunk.end}
        ):
            block = slice(first, first := rows.start + end - chunk.start)
            out, state = advance(state, *(each[:, block] for each in by_head))
            results.append(out)
            if end in saves:
                states[saves[end]] = state
    return torch.cat(results, dim=1).transpose(0, 1)


def _advance_scan(
    state: Tensor, reads: Tensor, writes: Tensor, gains: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs a block of rows, and returns their outputs, [heads, rows, dim], and the new state.

    For each row, the state decays, gains the outer product of `writes` and `gains`, and is read.
    """
    since_start, between = _decays(log_decay)
    out = since_start * reads @ state + (reads @ writes.mT * between) @ gains
    return out, since_start[:, -1:] * state + (writes.mT * between[:, -1:]) @ gains


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the decay up to each row, [heads, rows, 1], and between, [heads, later, earlier].

    Each pair of rows has a sum of its own, since a difference of two long sums would lose digits.
    """
    log_decay = log_decay.clamp(min=-30)
    pairs = log_decay.expand(-1, -1, log_decay.shape[1]).tril(-1)
    return log_decay.cumsum(1).exp(), pairs.cumsum(1).exp().tril()


def _advance_delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs a block of rows as a scan whose gains are `beta * (value - key @ state)`.

    Each row's gain depends on those before it, which makes them one triangular system.
    """
    since_start, between = _decays(log_decay)
    surprises = beta * (value - since_start * key @ state)
    overlaps = beta * key @ key.mT * between
    gains = torch.linalg.solve_triangular(overlaps, surprises, upper=False, unitriangular=True)
    return _advance_scan(state, query, key, gains, log_decay)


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
