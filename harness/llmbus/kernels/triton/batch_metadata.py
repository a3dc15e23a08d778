"""A batch as the kernels read it: one array of int32, and so one copy to the GPU."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from llmbus.kernels.formats import round_up
from llmbus.kernels.interface import ForwardBatch

SHORT_PIECE = 16  # rows: a token and its draft
_SECTIONS = 7


@dataclass(frozen=True)
class BatchMetadata:
    """Rows and pieces may end in padding, which reads and writes no cache. -1 stands for none."""

    positions: Tensor  # by row
    pieces: Tensor  # by row
    writes: Tensor  # by row: the slot for the state after it
    starts: Tensor  # by piece: its first row
    reads: Tensor  # by piece: the slot of its state
    tables: Tensor  # by piece: where in `pages` its own begin
    window_tables: Tensor
    pages: Tensor
    piece_count: int
    long_pieces: bool

    @classmethod
    def over(
        cls, numbers: Tensor, rows: int, piece_count: int, *, long_pieces: bool
    ) -> "BatchMetadata":
        """Views of what `encode` gave for as many rows."""
        size = _section(rows)
        parts = numbers.split([size] * _SECTIONS + [len(numbers) - size * _SECTIONS])
        return cls(*parts, piece_count, long_pieces)  # type: ignore[call-arg]

    @classmethod
    def of(cls, batch: ForwardBatch, device: torch.device) -> "BatchMetadata":
        rows = len(batch.positions)
        numbers = encode(batch, rows).to(device, non_blocking=True)
        return cls.over(numbers, rows, len(batch.pieces), long_pieces=has_long_pieces(batch))


def has_long_pieces(batch: ForwardBatch) -> bool:
    return any(piece.end - piece.start > SHORT_PIECE for piece in batch.pieces)


def encode(batch: ForwardBatch, rows: int) -> Tensor:
    """Padded to `rows` rows, and to as many pieces."""
    sections = np.full((_SECTIONS, _section(rows)), -1, np.int32)
    positions, pieces, writes, starts, reads, tables, window_tables = sections
    used, count, firsts = len(batch.positions), len(batch.pieces), batch.starts[:-1]
    positions[:used] = batch.positions
    pieces[:used] = np.repeat(np.arange(count), np.diff(batch.starts))
    writes[:used] = batch.writes
    starts[:count], starts[count:] = firsts, used
    reads[:count] = batch.reads
    tables[:count] = batch.tables[firsts]
    window_tables[:count] = len(batch.pages) + batch.windowed.tables[firsts]
    return torch.from_numpy(np.concatenate([sections.ravel(), batch.pages, batch.windowed.pages]))


def _section(rows: int) -> int:
    return round_up(rows + 1, 4)  # Triton compiles anew for an address off a multiple of 16
