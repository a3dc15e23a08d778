"""Attention over paged keys and values in torch, on any device and without a host sync."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from llmbus.kernels.interface import PAGE_TOKENS, Batch


@dataclass(frozen=True)
class _Group:
    """Sequences with equally many queries and similar lengths: one padded attention call."""

    rows: Tensor  # [sequences, queries]
    slots: Tensor  # [sequences, keys]
    visible: Tensor  # [sequences, 1, queries, keys]


class Plan:
    """Where a step's rows go in the cache and what they see. Made once, used by every layer."""

    def __init__(self, batch: Batch) -> None:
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
            for start, end, *_ in self._batch.pieces:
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
        distance = queries[:, None, :, None] - keys[:, None, None, :]
        visible = (distance >= 0) & (distance < reach)
        # Padding repeats the sequence's own last slot: an unwritten one could hold a NaN.
        slots = self._slots(self._batch.tables[rows[:, :1]], np.minimum(keys, last))
        arrays = (rows, slots, visible)
        return _Group(*(torch.from_numpy(a).to(device, non_blocking=True) for a in arrays))


class PagedCache:
    """One layer's keys and values. It grows as higher pages come into use."""

    def __init__(self, pages: int) -> None:
        self._most_slots = pages * PAGE_TOKENS
        self._keys = self._values = torch.empty(0)

    def write(self, plan: Plan, key: Tensor, value: Tensor) -> None:
        """Each is [rows, KV heads, dim]."""
        self._keys = self._write(self._keys, plan, key)
        self._values = self._write(self._values, plan, value)

    def attend(
        self,
        plan: Plan,
        query: Tensor,  # [rows, heads, dim]
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        out = query.new_empty(*query.shape[:2], self._values.shape[-1])
        for group in plan.groups(query.device, window):
            q = query[group.rows].transpose(1, 2)
            k = self._keys[group.slots].transpose(1, 2)
            v = self._values[group.slots].transpose(1, 2)
            if softcap:
                mixed = _capped_attention(q, k, v, group.visible, scale, softcap)
            else:
                mixed = scaled_dot_product_attention(
                    q, k, v, group.visible, scale=scale, enable_gqa=True
                )
            out[group.rows] = mixed.transpose(1, 2)
        return out

    def copy_page(self, source: int, target: int) -> None:
        slots = (target + 1) * PAGE_TOKENS
        self._keys = self._grown(self._keys, slots, like=self._keys)
        self._values = self._grown(self._values, slots, like=self._values)
        for store in self._keys, self._values:
            pages = store.unflatten(0, (-1, PAGE_TOKENS))
            pages[target] = pages[source]

    def _write(self, store: Tensor, plan: Plan, new: Tensor) -> Tensor:
        store = self._grown(store, plan.slots_needed, like=new)
        return store.index_copy_(0, plan.new_slots(new.device), new)

    def _grown(self, store: Tensor, slots: int, like: Tensor) -> Tensor:
        if len(store) >= slots:
            return store
        grown = like.new_empty(min(2 * slots, self._most_slots), *like.shape[1:])
        if len(store):
            grown[: len(store)] = store
        return grown


def _capped_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, softcap: float
) -> Tensor:
    group = q.shape[1] // k.shape[1]
    scores = q @ k.repeat_interleave(group, 1).transpose(2, 3) * scale
    scores = (softcap * torch.tanh(scores / softcap)).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1, torch.float32).to(q.dtype) @ v.repeat_interleave(group, 1)
