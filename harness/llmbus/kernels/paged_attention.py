"""Attention over paged keys and values in torch, on any device and without a host sync."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from llmbus.kernels.interface import PAGE_TOKENS, ForwardBatch

WORKING_BYTES = 512 << 20  # of one call, however torch computes it
# At worst it keeps a score in fp32 three times over, and of a key or a value two fp32 copies.
SCORE_BYTES = 16
GATHERED_COPIES = 5  # of one sequence's keys and values in one layer, which are never split


@dataclass(frozen=True)
class _Group:
    """Sequences with equally many queries and similar lengths, padded to as many keys."""

    rows: Tensor  # [sequences, queries]
    slots: Tensor  # [sequences, keys]
    own_keys: Tensor  # [sequences, queries]: the index of each query's own
    window: int | None

    def visible(self, sequences: slice, queries: slice, keys: int) -> Tensor:
        """[sequences, 1, queries, keys]."""
        if self.rows.shape[1] == 1:
            return self._for_decoding[sequences]
        return self._mask(self.own_keys[sequences, queries], keys)

    @cached_property
    def _for_decoding(self) -> Tensor:
        """Small enough to keep for all the layers."""
        return self._mask(self.own_keys, self.slots.shape[1])

    def _mask(self, own_keys: Tensor, keys: int) -> Tensor:
        own, indices = own_keys[:, None, :, None], torch.arange(keys, device=own_keys.device)
        return (indices <= own) & (indices > own - self.window) if self.window else indices <= own


class AttentionPlan:
    """Where a step's rows go in the cache and what they see. Made once, used by every layer."""

    def __init__(self, batch: ForwardBatch) -> None:
        self._batch = batch
        self.positions = batch.positions
        self.slots_needed = (int(batch.pages.max()) + 1) * PAGE_TOKENS
        self._new_slots: dict[torch.device, Tensor] = {}
        self._groups: dict[tuple[torch.device, int | None], list[_Group]] = {}

    def new_slots(self, device: torch.device) -> Tensor:
        if device not in self._new_slots:
            slots = self._slots(self._batch.tables, self._batch.positions)
            self._new_slots[device] = torch.from_numpy(slots).to(device, non_blocking=True)
        return self._new_slots[device]

    def groups(self, device: torch.device, window: int | None) -> list[_Group]:
        if (device, window) not in self._groups:
            alike: dict[tuple[int, int], list[range]] = defaultdict(list)
            row = 0
            for start, end, *_ in self._batch.chunks:
                alike[end - start, end.bit_length()].append(range(row, row + end - start))
                row += end - start
            self._groups[device, window] = [
                self._group(np.array(rows), device, window) for rows in alike.values()
            ]
        return self._groups[device, window]

    def _slots(self, tables: NDArray[np.int32], positions: NDArray[np.int32]) -> NDArray[np.int64]:
        pages = self._batch.pages[tables + positions // PAGE_TOKENS]
        return np.asarray(pages * PAGE_TOKENS + positions % PAGE_TOKENS, np.int64)

    def _group(self, rows: NDArray[np.int64], device: torch.device, window: int | None) -> _Group:
        queries = self._batch.positions[rows]
        last = queries[:, -1:]
        reach = window or int(last.max()) + 1
        first = np.maximum(queries[:, :1] - reach + 1, 0)
        keys = first + np.arange(int((last - first).max()) + 1, dtype=np.int32)
        # Padding repeats the sequence's own last slot: an unwritten one could hold a NaN.
        slots = self._slots(self._batch.tables[rows[:, :1]], np.minimum(keys, last))
        arrays = (torch.from_numpy(each) for each in (rows, slots, queries - first))
        rows_there, slots_there, own_keys = (each.to(device, non_blocking=True) for each in arrays)
        return _Group(rows_there, slots_there, own_keys, window)


class PagedCache:
    """One layer's keys and values, each [slots, KV heads, dim].

    On a CPU it grows as higher pages come into use. A GPU may have no room for the copy, and its
    graphs need fixed addresses.
    """

    def __init__(self, pages: int, key: Tensor, value: Tensor) -> None:
        """For rows like those of `key` and `value`."""
        self.token_bytes = sum(math.prod(each.shape[1:]) * each.itemsize for each in (key, value))
        self._most_slots = pages * PAGE_TOKENS
        slots = 0 if key.is_cpu else self._most_slots
        self.keys, self.values = (each.new_empty(slots, *each.shape[1:]) for each in (key, value))

    def write(self, plan: AttentionPlan, key: Tensor, value: Tensor) -> None:
        self._grow(plan.slots_needed)
        self.keys.index_copy_(0, plan.new_slots(key.device), _overflow_as_nan(key))
        self.values.index_copy_(0, plan.new_slots(key.device), value)

    def attend(
        self,
        plan: AttentionPlan,
        query: Tensor,  # [rows, heads, dim]
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        query = _overflow_as_nan(query)
        out = query.new_empty(*query.shape[:2], self.values.shape[-1])
        gathered = GATHERED_COPIES * self.token_bytes
        for group in plan.groups(query.device, window):
            (sequences, queries), keys = group.rows.shape, group.slots.shape[1]
            a_query = keys * query.shape[1] * SCORE_BYTES
            for some in _slices(sequences, bytes_each=keys * gathered + queries * a_query):
                k = self.keys[group.slots[some]].transpose(1, 2)
                v = self.values[group.slots[some]].transpose(1, 2)
                for block in _slices(queries, bytes_each=a_query):
                    rows, seen = group.rows[some, block], keys - (queries - block.stop)
                    q, visible = query[rows].transpose(1, 2), group.visible(some, block, seen)
                    mixed = _attention(q, k[:, :, :seen], v[:, :, :seen], visible, scale, softcap)
                    out[rows] = mixed.transpose(1, 2)
                del k, v  # before the next are gathered
        return out

    def copy_page(self, source: int, target: int) -> None:
        self._grow((target + 1) * PAGE_TOKENS)
        for store in self.keys, self.values:
            pages = store.unflatten(0, (-1, PAGE_TOKENS))
            pages[target] = pages[source]

    def _grow(self, slots: int) -> None:
        if len(self.keys) < slots:
            size = min(2 * slots, self._most_slots)
            self.keys, self.values = _grown(self.keys, size), _grown(self.values, size)


def _overflow_as_nan(heads: Tensor) -> Tensor:
    """Infinity can give a score of minus infinity, which hides a token. A NaN fails the request."""
    if heads.dtype != torch.float16:
        return heads
    return heads.nan_to_num(torch.nan, torch.nan, torch.nan)


def _grown(store: Tensor, slots: int) -> Tensor:
    grown = store.new_empty(slots, *store.shape[1:])
    grown[: len(store)] = store
    return grown


def _slices(count: int, bytes_each: int) -> Iterator[slice]:
    stride = max(1, WORKING_BYTES // bytes_each)
    return (slice(first, min(first + stride, count)) for first in range(0, count, stride))


def _attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, softcap: float | None
) -> Tensor:
    """The heads that share keys become further queries of one head.

    Given a mask and grouped heads, torch on a GPU would copy the keys for each, in fp32.
    """
    sequences, heads, queries, dim = q.shape
    q = q.reshape(sequences, k.shape[1], -1, dim)
    if queries > 1:
        visible = visible.repeat(1, 1, heads // k.shape[1], 1)
    if softcap:
        scores = (q @ k.transpose(2, 3)).mul_(scale / softcap).tanh_().mul_(softcap)
        weights = scores.masked_fill_(~visible, -torch.inf).softmax(-1, torch.float32)
        mixed = weights.to(q.dtype) @ v
    else:
        mixed = scaled_dot_product_attention(q, k, v, visible, scale=scale)
    return mixed.reshape(sequences, heads, queries, -1)
