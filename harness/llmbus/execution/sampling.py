"""The arithmetic of sampling: temperature, top-k, top-p, min-p and log-probabilities.

A draw depends only on the logits, the seed and the position. A job therefore gives the same tokens
in any batch, and after it has been resumed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmbus.engine.jobs import Sampling, TokenScore
from llmbus.execution import gpu_sampling
from llmbus.execution.gpu_sampling import NO_TOKEN, Draws

# An operator's function: (all tokens so far, one row of logits) -> logits, or None if in place.
LogitsProcessor = Callable[[Sequence[int], Tensor], Tensor | None]

_MASK_64 = (1 << 64) - 1
_GREEDY_BELOW = 1e-5
_BLOCK = 512
_ONE = np.float32(1).view(np.int32)  # the largest weight
_ALMOST_ALL = 1 - 1e-15


def sample_tokens(
    logits: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]
) -> Tensor:
    """Samples a token for each row, on the logits' device: [rows, vocabulary] -> [rows].

    A row that has a NaN, or in which every token is ruled out, gets NO_TOKEN.
    """
    width = logits.shape[1]
    rows_by_k: dict[int, list[int]] = defaultdict(list)
    for row, sampling in enumerate(samplings):
        k = 1 if sampling.temperature < _GREEDY_BELOW else sampling.top_k
        rows_by_k[k if 0 < k < width else width].append(row)

    choose = _choose_on_cpu if logits.is_cpu else gpu_sampling.choose
    tokens = logits.new_empty(len(logits), dtype=torch.long)
    for k, rows in rows_by_k.items():
        own = slice(None) if len(rows) == len(logits) else on_device_of(logits, rows)
        drawn = rows if k > 1 else []
        draws = _draws([samplings[row] for row in drawn], [positions[row] for row in drawn])
        tokens[own] = choose(logits[own], k, draws)
    return tokens


class Scores:
    """The log-probability of `tokens[i]` in row i of `logprobs`, with each row's best tokens.

    They are copied from a GPU in the background, so call `read` only after waiting for the GPU.
    """

    def __init__(self, logprobs: Tensor, tokens: Tensor, alternatives: int) -> None:
        chosen = logprobs.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
        best = logprobs.topk(min(alternatives, logprobs.shape[1])) if alternatives else ()
        self._parts = [part.to("cpu", non_blocking=True) for part in (chosen, *best)]

    def read(self) -> list[TokenScore]:
        chosen, *best = (part.tolist() for part in self._parts)
        if not best:
            return [TokenScore(logprob) for logprob in chosen]
        return [
            TokenScore(logprob, [(i, v) for i, v in zip(ids, values, strict=True) if v > -math.inf])
            for logprob, values, ids in zip(chosen, *best, strict=True)
        ]


def on_device_of(like: Tensor, values: Any) -> Tensor:
    return torch.as_tensor(values).to(like.device, non_blocking=True)


def _draws(samplings: Sequence[Sampling], positions: Sequence[int]) -> Draws:
    draws = np.empty((4, len(samplings)))
    if samplings:
        draws[0] = [each.temperature for each in samplings]
        draws[1] = [each.top_p for each in samplings]
        draws[2] = [each.min_p for each in samplings]
        draws[3] = _uniforms([each.seed for each in samplings], positions)
    return draws.T


def _choose_on_cpu(logits: Tensor, k: int, draws: Draws) -> Tensor:
    """The CPU form of `gpu_sampling.choose`."""
    values, ids = _top_k(logits, k)
    is_sound, chosen = np.isfinite(values.max(1)), np.zeros(len(values), np.int64)
    if k > _BLOCK:
        for row in np.flatnonzero(is_sound):
            chosen[row] = _draw_among_many(values[row], *draws[row].tolist())
    elif k > 1:
        chosen[is_sound] = _draw_among_few(values[is_sound], draws[is_sound])
    return torch.from_numpy(np.where(is_sound, ids[np.arange(len(ids)), chosen], NO_TOKEN))


def _top_k(logits: Tensor, k: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Returns the `k` largest logits of each row, and their token ids: both [rows, k]."""
    rows, width = logits.shape
    if k == width:
        return logits.numpy(), np.broadcast_to(np.arange(width), (rows, width))
    if k == 1:
        host = logits.numpy()
        ids = host.argmax(1)
        return host[np.arange(rows), ids, None], ids[:, None]
    if width <= _BLOCK:  # numpy sorts a short row faster than torch searches it.
        ids = logits.numpy().argsort()[:, : -k - 1 : -1]
        return np.take_along_axis(logits.numpy(), ids, 1), ids
    block = math.gcd(width, 64)
    if block < 16 or k * block * 4 > width:
        values, found = logits.topk(k)
        return values.numpy(), found.numpy()
    # `topk` is scalar code and `amax` is vectorised. The k best lie in the k best blocks.
    blocks = logits.view(rows, -1, block)
    best_blocks = blocks.amax(2).topk(k).indices
    values, within = blocks[torch.arange(rows)[:, None], best_blocks].flatten(1).topk(k)
    found = best_blocks.gather(1, within // block) * block + within % block
    return values.numpy(), found.numpy()


def _draw_among_few(logits: NDArray[np.float32], draws: Draws) -> NDArray[np.int64]:
    """Applies temperature, top-p and min-p to all rows at once, and returns the drawn indexes."""
    temperature, top_p, min_p, uniform = draws.T[..., None]
    weights = _weights(logits, temperature.astype(np.float32))
    descending = np.sort(weights)[:, ::-1]
    too_little = descending.cumsum(1, np.float64) < top_p * weights.sum(1, keepdims=True)
    smallest = descending[np.arange(len(weights)), too_little[:, :-1].sum(1), None]
    weights *= weights >= np.maximum(min_p.astype(np.float32), smallest * (top_p < 1))
    running = weights.cumsum(1, np.float64)
    return np.asarray((running <= np.minimum(uniform, _ALMOST_ALL) * running[:, -1:]).sum(1))


def _weights(logits: NDArray[np.float32], temperature: Any) -> NDArray[np.float32]:
    weights: NDArray[np.float32] = logits - logits.max(-1, keepdims=True)
    with np.errstate(over="ignore"):  # a banned token's logit overflows to minus infinity
        weights /= temperature
    return np.exp(weights, out=weights)


def _draw_among_many(
    logits: NDArray[np.float32], temperature: float, top_p: float, min_p: float, uniform: float
) -> int:
    """Does what `_draw_among_few` does for one long row, without sorting or summing all of it."""
    weights = _weights(logits, temperature)
    if floor := max(min_p, _nucleus_floor(weights, top_p)):
        weights *= weights >= floor
    # A running sum is scalar code and a plain sum is vectorised, so this draws a block first, and
    # then a token within it.
    block, within = _index_at_share(
        np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), uniform
    )
    return block * _BLOCK + _index_at_share(weights[block * _BLOCK :][:_BLOCK], within)[0]


def _nucleus_floor(weights: NDArray[np.float32], top_p: float) -> float:
    """Returns the smallest weight that top-p keeps, or 0 if it keeps all."""
    if top_p >= 1:
        return 0.0
    total = float(weights.sum())
    # The weights below this bound add up to less than 1 - top_p of the total, so none of them is in
    # the nucleus. They are most of a vocabulary.
    wanted, weights = top_p * total, weights[weights >= (1 - top_p) * total / len(weights) / 2]
    if len(weights) > _BLOCK:
        # Sorting a vocabulary takes longer than a small model's step. A float's high bits put it in
        # a bucket, largest first, and only the bucket where the nucleus ends needs sorting.
        buckets = (_ONE - weights.view(np.int32)) >> 17
        masses = np.bincount(buckets, weights).cumsum()
        last = min(int(masses.searchsorted(wanted)), len(masses) - 1)
        weights, wanted = weights[buckets == last], wanted - (masses[last - 1] if last else 0)
    descending = np.sort(weights)[::-1]
    count = int(descending.cumsum(dtype=np.float64).searchsorted(wanted))
    return float(descending[min(count, len(descending) - 1)])


def _index_at_share(weights: NDArray[np.float32], share: float) -> tuple[int, float]:
    """Returns the index at `share` of the weights' sum, and how far into its weight that lies."""
    running = weights.cumsum(dtype=np.float64)
    point = min(share, _ALMOST_ALL) * running[-1]
    index = int(running.searchsorted(point, side="right"))
    before = running[index - 1] if index else 0.0
    return index, float((point - before) / weights[index])


def _uniforms(seeds: Sequence[int], positions: Sequence[int]) -> NDArray[np.float64]:
    """Returns pseudo-random numbers in [0, 1), each of which depends on a seed and a position."""
    mixed = _mix(np.array([seed & _MASK_64 for seed in seeds], np.uint64))
    return np.asarray((_mix(mixed + np.array(positions, np.uint64)) >> 11) / (1 << 53))


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64."""
    values = values + 0x9E3779B97F4A7C15
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return np.asarray(values ^ values >> 31, np.uint64)
