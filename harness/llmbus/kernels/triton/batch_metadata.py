"""A batch's metadata as the Triton kernels read it: one array of int32, so one copy to the GPU."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from llmbus.kernels.formats import round_up
from llmbus.kernels.interface import ForwardBatch

SHORT_CHUNK = 16  # A chunk of up to this many rows counts as decode: a token and its draft.
_SECTIONS = 8


@dataclass(frozen=True)
class BatchMetadata:
    """The arrays of a `ForwardBatch` on the GPU. In each of them, -1 stands for none.

    Rows and chunks may end in padding, which reads and writes no cache.
    """

    positions: Tensor  # [rows]
    last_seen: Tensor  # [rows]: the last position that it sees, in a bidirectional attention
    chunks: Tensor  # [rows]: the index of the row's chunk
    state_writes: Tensor  # [rows]: the slot that saves the recurrent state after the row
    starts: Tensor  # [chunks + 1]: the chunk's first row
    state_reads: Tensor  # [chunks]: the slot of the state that the chunk starts from
    tables: Tensor  # [chunks]: where the chunk's block table starts in `pages`
    window_tables: Tensor
    pages: Tensor
    chunk_count: int
    long_chunks: bool

    @classmethod
    def over(
        cls, encoded: Tensor, rows: int, chunk_count: int, *, long_chunks: bool
    ) -> "BatchMetadata":
        """Makes views into `encoded`, which holds what `encode` gave for that many rows."""
        size = _section(rows)
        parts = encoded.split([size] * _SECTIONS + [len(encoded) - size * _SECTIONS])
        return cls(*parts, chunk_count, long_chunks)  # type: ignore[call-arg]

    @classmethod
    def of(cls, batch: ForwardBatch, device: torch.device) -> "BatchMetadata":
        rows = len(batch.positions)
        encoded = encode(batch, rows).to(device, non_blocking=True)
        return cls.over(encoded, rows, len(batch.chunks), long_chunks=has_long_chunks(batch))


def has_long_chunks(batch: ForwardBatch) -> bool:
    return any(chunk.end - chunk.start > SHORT_CHUNK for chunk in batch.chunks)


def encode(batch: ForwardBatch, rows: int) -> Tensor:
    """Lays the batch out as one int32 tensor, padded to `rows` rows and to as many chunks."""
    sections = np.full((_SECTIONS, _section(rows)), -1, np.int32)
    positions, last_seen, chunks, state_writes, starts, state_reads, tables, window_tables = (
        sections
    )
    used, count, firsts = len(batch.positions), len(batch.chunks), batch.starts[:-1]
    positions[:used], last_seen[:used] = batch.positions, batch.last_seen
    chunks[:used] = np.repeat(np.arange(count), np.diff(batch.starts))
    state_writes[:used] = batch.state_writes
    starts[:count], starts[count:] = firsts, used
    state_reads[:count] = batch.state_reads
    tables[:count] = batch.tables[firsts]
    window_tables[:count] = len(batch.pages) + batch.windowed.tables[firsts]
    return torch.from_numpy(np.concatenate([sections.ravel(), batch.pages, batch.windowed.pages]))


def _section(rows: int) -> int:
    """Returns the length of each array.

    Triton recompiles for an address not aligned to 16 bytes.
    """
    return round_up(rows + 1, 4)
