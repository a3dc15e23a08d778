"""Applies one job's penalties, biases and suppressed tokens to its rows of logits.

Tokens are counted as they come, so that a step never reads the whole text.
"""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmbus.engine.jobs import Sampling
from llmbus.execution.sampling import on_device_of


class Penalties:
    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self._sampling = sampling
        self._seen = _TokenCounts(0 if sampling.repetition_in_prompt else prompt_length)
        self._written = _TokenCounts(prompt_length)

    def apply(self, row: Tensor, tokens: list[int], drafted: Sequence[int] = ()) -> None:
        """Edits the logits that follow `tokens` and `drafted`. `tokens` may only ever grow."""
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            seen = on_device_of(row, self._seen.of(tokens, drafted)[0])
            values = row[seen]
            row[seen] = torch.where(values < 0, values * penalty, values / penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            ids, counts = self._written.of(tokens, drafted)
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
            row[on_device_of(row, ids)] -= on_device_of(row, penalties.astype(np.float32))
        if bias := sampling.logit_bias:
            biases = np.array(list(bias.values()), np.float32)
            row[on_device_of(row, list(bias))] += on_device_of(row, biases)
        if sampling.suppressed_ids:
            row.index_fill_(0, on_device_of(row, list(sampling.suppressed_ids)), -torch.inf)


class _TokenCounts:
    """How often each token occurs in a growing text, from the position `first` on."""

    def __init__(self, first: int) -> None:
        self._counted = first
        self._places: dict[int, int] = {}
        self._ids, self._counts = array("q"), array("q")

    def of(
        self, tokens: list[int], drafted: Sequence[int]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the distinct tokens and their counts. A draft counts for this call alone."""
        self._add(tokens[self._counted :], 1)
        self._counted = len(tokens)
        self._add(drafted, 1)
        ids, counts = np.array(self._ids), np.array(self._counts)
        self._add(drafted, -1)
        return ids[counts > 0], counts[counts > 0]

    def _add(self, tokens: Sequence[int], count: int) -> None:
        for token in tokens:
            if (place := self._places.setdefault(token, len(self._ids))) == len(self._ids):
                self._ids.append(token)
                self._counts.append(0)
            self._counts[place] += count
