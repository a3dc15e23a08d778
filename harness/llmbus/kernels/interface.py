"""What a set of kernels must offer: to prepare operations, and to run a program of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llmbus.kernels.operations import Operation, Stateful

PAGE_TOKENS = 16

P = TypeVar("P")


class Register(IntEnum):
    """Where rows of fp32 lie between steps. A program's caller gives `GIVEN` and those after it."""

    WIDE = 0
    MIXED = 1
    RESULT = 2
    SPARE = 3
    ROUTING = 4
    GIVEN = 5


@dataclass(frozen=True)
class Instruction(Generic[P]):
    op: P
    x: int
    out: int
    other: int | None = None
    add: bool = False  # to what `out` holds


@dataclass(frozen=True)
class LoraUpdate(Generic[P]):
    """Adds `expand(shrink(x))` to some rows of a step's result."""

    instruction: int
    first_row: int
    rows: int
    shrink: P
    expand: P


class Piece(NamedTuple):
    """Positions `start` to `end` of one sequence, and where its past lies."""

    start: int
    end: int
    pages: Sequence[int] = ()  # from position 0 on
    window_pages: Sequence[int] = ()  # likewise; those before the window are never read
    state: int | None = None  # the slot of its state at `start`; None at position 0
    saves: Sequence[tuple[int, int]] = ()  # a position, and a slot for the state up to there


class ForwardBatch:
    """The pieces of one step, laid end to end as rows."""

    def __init__(self, chunks: Sequence[Piece]) -> None:
        self.chunks = chunks
        starts = [0]
        positions: list[int] = []
        tables: list[int] = []
        pages: list[int] = []
        for chunk in chunks:
            positions += range(chunk.start, chunk.end)
            starts.append(len(positions))
            tables += [len(pages)] * (chunk.end - chunk.start)
            pages += chunk.pages
        self.starts: NDArray[np.int32] = np.array(starts, np.int32)  # piece -> its first row
        self.positions: NDArray[np.int32] = np.array(positions, np.int32)
        self.tables: NDArray[np.int32] = np.array(tables, np.int32)  # row -> index into `pages`
        self.pages: NDArray[np.int32] = np.array(pages, np.int32)

    @cached_property
    def windowed(self) -> "ForwardBatch":
        """The same rows, on the pages of the layers that have a window."""
        return ForwardBatch(
            [Piece(each.start, each.end, each.window_pages) for each in self.chunks]
        )

    @property
    def state_reads(self) -> NDArray[np.int32]:
        """The slot of each piece's state, or -1."""
        return np.array(
            [-1 if each.state is None else each.state for each in self.chunks], np.int32
        )

    @property
    def state_writes(self) -> NDArray[np.int32]:
        """The slot for the state after each row, or -1."""
        slots = np.full(len(self.positions), -1, np.int32)
        for first, chunk in zip(self.starts.tolist(), self.chunks, strict=False):
            for position, slot in chunk.saves:
                slots[first + position - 1 - chunk.start] = slot
        return slots


class Kernels(Protocol[P]):
    """`P` is an operation in the form these kernels run."""

    name: str

    def prepare(self, op: Operation, capacity: int = 0, shared: P | None = None) -> P:
        """Reserves `capacity` pages or slots, which on a CPU take memory only once used.

        An attention can instead read the cache of the `shared` one.
        """

    def page_or_slot_bytes(self, op: Stateful) -> int:
        """Of one page or slot."""

    def copy_page(self, attention: P, source: int, target: int) -> None:
        """Unused slots too, so that nothing is left of the target's last owner."""

    def weight_rows(self, linear: P, ids: Sequence[int]) -> Tensor:
        """An embedding look-up, so that a tied embedding is stored once."""

    def linear(self, linear: P, x: Tensor) -> Tensor: ...

    def link(self, instructions: Sequence[Instruction[P]], widths: Sequence[int]) -> Any:
        """A program, for given registers of these widths."""

    def run(
        self,
        program: Any,
        batch: ForwardBatch,
        given: Sequence[Tensor],
        updates: Sequence[LoraUpdate[P]] = (),
    ) -> Tensor:
        """What the first given register holds in the end. May overwrite any of them."""
