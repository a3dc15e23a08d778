"""The arithmetic of sampling: penalties, temperature, top-k, top-p, min-p and log-probabilities.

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
from llmbus.execution.gpu_sampling import NO_TOKEN, Draw

# An operator's function: (all tokens so far, one row of logits) -> logits, or None if in place.
LogitsProcessor = Callable[[Sequence[int], Tensor], Tensor | None]

_MASK_64 = (1 << 64) - 1
_GREEDY_BELOW = 1e-5
_BLOCK = 512
_ONE = np.float32(1).view(np.int32)  # the largest weight
_ALMOST_ALL = 1 - 1e-15


def apply_penalties(
    row: Tensor, sampling: Sampling, tokens: Sequence[int], prompt_length: int
) -> None:
    """Applies penalties, biases and suppressed tokens to one row of logits, in place."""
    first = 0 if sampling.repetition_in_prompt else prompt_length
    if sampling.repetition_penalty != 1 and len(tokens) > first:
        seen = on_device_of(row, list(set(tokens[first:])))
        values, penalty = row[seen], sampling.repetition_penalty
        row[seen] = torch.where(values < 0, values * penalty, values / penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and len(tokens) > prompt_length:
        ids, counts = np.unique(tokens[prompt_length:], return_counts=True)
        penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
        row[on_device_of(row, ids)] -= on_device_of(row, penalties.astype(np.float32))
    if bias := sampling.logit_bias:
        biases = np.array(list(bias.values()), np.float32)
        row[on_device_of(row, list(bias))] += on_device_of(row, biases)
    if sampling.suppressed_ids:
        row.index_fill_(0, on_device_of(row, list(sampling.suppressed_ids)), -torch.inf)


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
        draws = [Draw(samplings[r], _uniform(samplings[r].seed, positions[r])) for r in rows]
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


def _choose_on_cpu(logits: Tensor, k: int, draws: Sequence[Draw]) -> Tensor:
    """The CPU form of `gpu_sampling.choose`."""
    tokens = []
    for values, ids, (sampling, uniform) in zip(*_top_k(logits, k), draws, strict=True):
        if math.isfinite(values.max()):
            tokens.append(int(ids[0 if k == 1 else _draw(values, sampling, uniform)]))
        else:
            tokens.append(NO_TOKEN)
    return torch.tensor(tokens)


def _top_k(logits: Tensor, k: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Returns the `k` largest logits of each row, and their token ids: both [rows, k]."""
    rows, width = logits.shape
    if k == width:
        return logits.numpy(), np.broadcast_to(np.arange(width), (rows, width))
    if k == 1:
        host = logits.numpy()
        ids = host.argmax(1)
        return host[np.arange(rows), ids, None], ids[:, None]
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


def _draw(logits: NDArray[np.float32], sampling: Sampling, uniform: float) -> int:
    """Applies temperature, top-p and min-p to one row, and returns the index that is drawn."""
    weights = logits - logits.max()
    with np.errstate(over="ignore"):  # a banned token's logit overflows to minus infinity
        weights /= sampling.temperature
    np.exp(weights, out=weights)
    if floor := max(sampling.min_p, _nucleus_floor(weights, sampling.top_p)):
        weights *= weights >= floor
    if len(weights) <= _BLOCK:
        return _index_at_share(weights, uniform)[0]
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


def _uniform(seed: int, position: int) -> float:
    """Returns a pseudo-random number in [0, 1) that depends only on its arguments."""
    return (_mix(_mix(seed) + position) >> 11) / (1 << 53)


def _mix(value: int) -> int:
    """The output function of SplitMix64."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK_64
    value = ((value ^ value >> 30) * 0xBF58476D1CE4E5B9) & _MASK_64
    value = ((value ^ value >> 27) * 0x94D049BB133111EB) & _MASK_64
    return value ^ value >> 31
