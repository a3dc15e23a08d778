"""Paged attention in plain torch, on any device and without a host sync.

The torch kernels and the transformers back end use it, and the Triton kernels share its cache. A
slot here is one token's place in the cache: `page * PAGE_TOKENS + offset`.
"""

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

WORKING_BYTES = 512 << 20  # One call takes at most this, however torch computes it.
# At worst, torch keeps three fp32 copies of each score, and two of each key and value.
SCORE_BYTES = 16
# A call may also hold this many copies of one sequence's keys and values, which are never split.
GATHERED_COPIES = 5


@dataclass(frozen=True)
class _Group:
    """Sequences with equally many queries and similar lengths, padded to as many keys."""

    rows: Tensor  # [sequences, queries]
    slots: Tensor  # [sequences, keys]
    own_keys: Tensor  # [sequences, queries]: the index of each query's own key
    last_keys: Tensor  # [sequences, queries]: the index of the last key that each query sees
    ahead: int  # No query sees further than this past its own key.
    window: int | None

    def visible(self, sequences: slice, queries: slice, keys: int) -> Tensor:
        """Returns the attention mask, [sequences, 1, queries, keys]."""
        if self.rows.shape[1] == 1:
            return self._for_decoding[sequences]
        return self._mask(sequences, queries, keys)

    @cached_property
    def _for_decoding(self) -> Tensor:
        """The mask for one query a sequence, which is small enough to keep for all the layers."""
        return self._mask(slice(None), slice(None), self.slots.shape[1])

    def _mask(self, sequences: slice, queries: slice, keys: int) -> Tensor:
        own, last = (
            each[sequences, None, queries, None] for each in (self.own_keys, self.last_keys)
        )
        indices = torch.arange(keys, device=own.device)
        return (indices <= last) & (indices > own - self.window) if self.window else indices <= last


class AttentionPlan:
    """Says where a batch's rows go in the KV cache, and which slots they attend to.

    It is made once for each forward pass, and every layer uses it.
    """

    def __init__(self, batch: ForwardBatch) -> None:
        self._batch = batch
        self.positions = batch.positions
        self.slots_needed = (int(batch.pages.max()) + 1) * PAGE_TOKENS
        self._new_slots: dict[torch.device, Tensor] = {}
        self._groups: dict[tuple[torch.device, int | None, bool], list[_Group]] = {}

    def new_slots(self, device: torch.device) -> Tensor:
        """Returns the slot mapping, [rows]: where each row's key and value are written."""
        if device not in self._new_slots:
            slots = self._slots(self._batch.tables, self._batch.positions)
            self._new_slots[device] = torch.from_numpy(slots).to(device, non_blocking=True)
        return self._new_slots[device]

    def groups(self, device: torch.device, window: int | None, bidirectional: bool) -> list[_Group]:
        """Sorts the sequences into groups, each of which can be one padded attention call."""
        key = device, window, bidirectional
        if key not in self._groups:
            alike: dict[tuple[int, int], list[range]] = defaultdict(list)
            row = 0
            for chunk in self._batch.chunks:
                length = chunk.end - chunk.start
                alike[length, chunk.end.bit_length()].append(range(row, row + length))
                row += length
            self._groups[key] = [self._group(np.array(rows), *key) for rows in alike.values()]
        return self._groups[key]

    def _slots(self, tables: NDArray[np.int32], positions: NDArray[np.int32]) -> NDArray[np.int64]:
        pages = self._batch.pages[tables + positions // PAGE_TOKENS]
        return np.asarray(pages * PAGE_TOKENS + positions % PAGE_TOKENS, np.int64)

    def _group(
        self, rows: NDArray[np.int64], device: torch.device, window: int | None, bidirectional: bool
    ) -> _Group:
        queries = self._batch.positions[rows]
        last = queries[:, -1:]
        reach = window or int(last.max()) + 1
        first = np.maximum(queries[:, :1] - reach + 1, 0)
        keys = first + np.arange(int((last - first).max()) + 1, dtype=np.int32)
        # Padding repeats the sequence's own last slot: an unwritten one could hold a NaN.
        slots = self._slots(self._batch.tables[rows[:, :1]], np.minimum(keys, last))
        arrays = (torch.from_numpy(each) for each in (rows, slots, queries - first))
        rows_there, slots_there, own_keys = (each.to(device, non_blocking=True) for each in arrays)
        last_seen, last_keys = self._batch.last_seen[rows] if bidirectional else queries, own_keys
        if ahead := int((last_seen - queries).max()):
            last_keys = torch.from_numpy(last_seen - first).to(device, non_blocking=True)
        return _Group(rows_there, slots_there, own_keys, last_keys, ahead, window)


class PagedCache:
    """One layer's KV cache. `keys` and `values` are each [slots, KV heads, dim].

    On a CPU it grows as higher pages come into use. On a GPU it is allocated whole, because there
    may be no room for a copy, and CUDA graphs need fixed addresses.
    """

    def __init__(self, pages: int, key: Tensor, value: Tensor) -> None:
        """Takes the shapes, dtypes and device from `key` and `value`, [rows, KV heads, dim]."""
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
        bidirectional: bool = False,
        sinks: Tensor | None = None,  # [heads]
    ) -> Tensor:
        """Returns [rows, heads, dim]. It works in slices, to stay within `WORKING_BYTES`."""
        query = _overflow_as_nan(query)
        out = query.new_empty(*query.shape[:2], self.values.shape[-1])
        gathered = GATHERED_COPIES * self.token_bytes
        for group in plan.groups(query.device, window, bidirectional):
            (sequences, queries), keys = group.rows.shape, group.slots.shape[1]
            a_query = keys * query.shape[1] * SCORE_BYTES
            for some in _slices(sequences, bytes_each=keys * gathered + queries * a_query):
                k = self.keys[group.slots[some]].transpose(1, 2)
                v = self.values[group.slots[some]].transpose(1, 2)
                for block in _slices(queries, bytes_each=a_query):
                    rows = group.rows[some, block]
                    seen = keys - max(0, queries - block.stop - group.ahead)
                    q, visible = query[rows].transpose(1, 2), group.visible(some, block, seen)
                    mixed = _attention(
                        q, k[:, :, :seen], v[:, :, :seen], visible, scale, softcap, sinks
                    )
                    out[rows] = mixed.transpose(1, 2)
                del k, v  # They are freed before the next are gathered.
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
    """Turns fp16 infinities into NaN, which fails the request.

    Infinity could give a score of minus infinity, and so hide a token without any error.
    """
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
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Computes grouped-query attention for `q` of the shape [sequences, heads, queries, dim].

    The heads that share keys are folded into further queries of one head. Given a mask and grouped
    heads, torch on a GPU would otherwise copy the keys for each head, in fp32.
    """
    sequences, heads, queries, dim = q.shape
    q = q.reshape(sequences, k.shape[1], -1, dim)
    if queries > 1:
        visible = visible.repeat(1, 1, heads // k.shape[1], 1)
    if softcap:
        scores = (q @ k.transpose(2, 3)).mul_(scale / softcap).tanh_().mul_(softcap)
        weights = scores.masked_fill_(~visible, -torch.inf).softmax(-1, torch.float32)
        mixed = weights.to(q.dtype) @ v
    elif sinks is not None:
        scores = (q.float() @ k.float().mT).mul_(scale).masked_fill_(~visible, -torch.inf)
        own_sinks = sinks.repeat_interleave(queries).view(k.shape[1], -1, 1)
        totals = torch.logaddexp(scores.logsumexp(-1, keepdim=True), own_sinks)
        mixed = scores.sub_(totals).exp_().to(q.dtype) @ v
    else:
        mixed = scaled_dot_product_attention(q, k, v, visible, scale=scale)
    return mixed.reshape(sequences, heads, queries, -1)
