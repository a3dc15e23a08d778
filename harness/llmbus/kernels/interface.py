"""What a fused decoder is made of, and what a set of kernels must offer to run one."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llmbus.kernels.formats import Floats, Matrix

PAGE_TOKENS = 16

L = TypeVar("L")
A = TypeVar("A")


@dataclass(frozen=True)
class Linear:
    """`activate(x) @ weight.T + bias`, where the activation is an RMS norm, gating or nothing.

    Where weights are integers, the activated `x` is rounded to 8 bits, in groups of 32 of one row.
    """

    weight: Sequence[Matrix]  # stacked: the outputs of the first, then those of the next
    bias: Tensor | None = None
    norm: Tensor | None = None
    epsilon: float = 0.0
    gated: bool = False  # x is [gate | up] and stands for silu(gate) * up


@dataclass(frozen=True)
class Attention:
    """Causal, grouped-query attention with a rotary embedding."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    format: Floats  # of the cache
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0


class Projection(IntEnum):
    QKV = 0
    OUT = 1
    GATE_UP = 2
    DOWN = 3


class Piece(NamedTuple):
    """Positions `start` to `end` of one sequence, whose keys and values live in `pages`."""

    start: int
    end: int
    pages: Sequence[int]


class Batch:
    """The pieces of one step, laid end to end as rows."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        positions: list[int] = []
        tables: list[int] = []
        pages: list[int] = []
        for piece in pieces:
            positions += range(piece.start, piece.end)
            tables += [len(pages)] * (piece.end - piece.start)
            pages += piece.pages
        self.positions: NDArray[np.int32] = np.array(positions, np.int32)
        self.tables: NDArray[np.int32] = np.array(tables, np.int32)  # row -> index into `pages`
        self.pages: NDArray[np.int32] = np.array(pages, np.int32)


Rotation = tuple[Tensor, Tensor]  # cos and sin, [rows, head_dim / 2] in fp32
Layer = tuple[L, A, L, L, L]  # QKV, attention, out, gate and up, down
# A low-rank update to some rows: layer, projection, first row, row count, reduce, expand.
Update = tuple[int, Projection, int, int, L, L]


class Kernels(Protocol[L, A]):
    """`L` and `A` are a linear and an attention operation in the form these kernels run."""

    name: str

    def prepare_linear(self, linear: Linear) -> L: ...

    def prepare_attention(self, attention: Attention, pages: int) -> A:
        """Also reserves room for `pages` pages, which take memory only once used."""

    def page_bytes(self, attention: Attention) -> int: ...

    def copy_page(self, attention: A, source: int, target: int) -> None:
        """Unused slots too, so that nothing is left of the target's last owner."""

    def weight_rows(self, linear: L, ids: Sequence[int]) -> Tensor:
        """An embedding look-up, so that a tied embedding is stored once."""

    def linear(self, linear: L, x: Tensor) -> Tensor: ...

    def attend(self, attention: A, batch: Batch, rotation: Rotation, qkv: Tensor) -> Tensor:
        """Caches the rows' keys and values, then attends. May overwrite `qkv`."""

    def decode(
        self,
        layers: Sequence[Layer[L, A]],
        updates: Sequence[Update[L]],
        batch: Batch,
        rotation: Rotation,
        hidden: Tensor,
    ) -> Tensor:
        """Runs every layer. May overwrite `hidden`."""
