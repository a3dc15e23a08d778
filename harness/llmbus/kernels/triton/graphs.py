"""Replays a decode batch as one CUDA graph, where Python would launch hundreds of kernels.

A graph reads fixed addresses and has a fixed size, so each batch is copied into buffers and padded.
"""

import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from llmbus.kernels.formats import round_up
from llmbus.kernels.interface import ForwardBatch, LoraUpdate
from llmbus.kernels.torch_kernels import TorchOperation
from llmbus.kernels.triton.batch_metadata import BatchMetadata, encode, has_long_chunks

log = logging.getLogger(__name__)

MOST_ROWS = 256
_MOST_PAGES = 1 << 20  # This bounds the entries of all the block tables of a batch.
_MOST_GRAPHS = 64  # There are 20 batch sizes, for each adapter that runs alone.

Updates = Sequence[LoraUpdate[TorchOperation]]
Forward = Callable[[BatchMetadata, Sequence[Tensor], Updates], Tensor]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    result: Tensor


def can_replay(batch: ForwardBatch, updates: Updates) -> bool:
    """Says whether a batch fits a graph: it is small, with short chunks and one adapter."""
    rows, pages = len(batch.positions), len(batch.pages) + len(batch.windowed.pages)
    one_adapter = all(update.rows == rows for update in updates)
    return rows <= MOST_ROWS and pages <= _MOST_PAGES and one_adapter and not has_long_chunks(batch)


class CudaGraphs:
    """The CUDA graphs of one program, by padded batch size and adapter.

    Each is made on first use.
    """

    def __init__(self, forward: Forward, widths: Sequence[int], device: torch.device) -> None:
        self._forward = forward
        self._given = [torch.zeros(MOST_ROWS, width, device=device) for width in widths]
        size = len(encode(ForwardBatch([]), MOST_ROWS)) + _MOST_PAGES
        self._encoded = torch.zeros(size, dtype=torch.int32, device=device)
        self._graphs: OrderedDict[object, _Captured | None] = OrderedDict()

    def run(self, batch: ForwardBatch, given: Sequence[Tensor], updates: Updates) -> Tensor:
        """Runs the program on a batch. The result is valid until the next call."""
        used = len(batch.positions)
        rows = round_up(used, 16) if used > 16 else 1 << (used - 1).bit_length()
        encoded = encode(batch, rows).pin_memory()  # A large copy from other memory would wait.
        self._encoded[: len(encoded)].copy_(encoded, non_blocking=True)
        for buffer, values in zip(self._given, given, strict=True):
            buffer[:used] = values
        # The reference is weak, so that a dropped adapter leaves the GPU. An adapter's updates
        # always come together, so the first identifies them all.
        key = rows, weakref.ref(updates[0].shrink) if updates else None
        if captured := self._graphs.get(key):
            self._graphs.move_to_end(key)
            captured.graph.replay()
            return captured.result[:used]

        metadata = BatchMetadata.over(self._encoded, rows, chunk_count=rows, long_chunks=False)
        padded = [replace(update, rows=rows) for update in updates]
        forward = partial(
            self._forward, metadata, [buffer[:rows] for buffer in self._given], padded
        )
        result = forward()  # A capture computes nothing, and must find every kernel loaded.
        if key not in self._graphs:
            self._graphs[key] = self._capture(forward)
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        return result[:used]

    def _capture(self, forward: Callable[[], Tensor]) -> _Captured | None:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._encoded.device)
        # The graphs run one at a time, and so can share their memory.
        pool = next((each.graph.pool() for each in self._graphs.values() if each), None)
        try:
            # The error mode is thread-local, since another thread may be loading an adapter.
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                return _Captured(graph, forward())
        except RuntimeError as error:
            log.warning("steps of one size will run without a CUDA graph: %.200s", error)
            # A capture that cannot end leaves its own stream as the current one.
            torch.cuda.set_stream(stream)
            return None
