"""The GPU form of the draws in `sampling.py`: all rows at once, with no wait for the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NO_TOKEN = -1
_LOGITS_AT_ONCE = 1 << 22  # a draw takes some 50 bytes for each logit

# [rows, 4]: each row's temperature, top-p and min-p, and a random number in [0, 1).
Draws = NDArray[np.float64]


def choose(logits: Tensor, k: int, draws: Draws) -> Tensor:
    """Draws a token among the `k` best of each row: [rows, vocabulary] -> [rows]."""
    if k == 1:
        best, best_ids = logits.max(1)
        return best_ids.where(best.isfinite(), NO_TOKEN)
    values, ids = logits.topk(k) if k < logits.shape[1] else (logits, None)
    rows_at_once = max(1, _LOGITS_AT_ONCE // k)
    firsts = range(0, len(draws), rows_at_once)
    choices = torch.cat(
        [_draw(values[i : i + rows_at_once], draws[i : i + rows_at_once]) for i in firsts]
    )
    tokens = choices if ids is None else ids.gather(1, choices)
    return tokens[:, 0].where(values.amax(1).isfinite(), NO_TOKEN)


def _draw(logits: Tensor, draws: Draws) -> Tensor:
    """Applies temperature, top-p and min-p, and draws an index: [rows, k] -> [rows, 1]."""
    table = torch.from_numpy(draws.copy()).to(logits.device, non_blocking=True)
    temperature, top_p, floor, uniform = table.split(1, dim=1)
    weights = ((logits - logits.amax(1, keepdim=True)) / temperature).exp()
    if (draws[:, 1] < 1).any():
        descending = weights.sort(descending=True).values
        smallest = descending.gather(1, _index_at_share(descending, top_p, side="left"))
        floor = floor.maximum(smallest.where(top_p < 1, 0))
    return _index_at_share(weights.where(weights >= floor, 0), uniform, side="right")


def _index_at_share(weights: Tensor, share: Tensor, side: str) -> Tensor:
    """Returns the index at which each row's running sum reaches `share` of its total."""
    running = weights.cumsum(1)
    found = torch.searchsorted(running, share * running[:, -1:], side=side)
    return found.clamp(max=weights.shape[1] - 1)  # a NaN puts it out of range
