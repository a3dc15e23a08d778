"""The interface between the native back end and a set of kernels (torch, C or Triton).

The back end prepares each operation once, and links a list of instructions into a program. It then
runs the program once for each forward pass, so that the C kernels need only one call from Python. A
row is one token of the batch.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from llmbus.kernels.operations import Operation, Stateful

# The tokens in one page of the KV cache. vLLM calls a page a block.
PAGE_TOKENS = 16

P = TypeVar("P")


class Register(IntEnum):
    """Names a buffer of fp32 activations, [rows, width], that instructions read and write.

    The first five are scratch buffers, and their names say only what they usually hold. The caller
    of a program supplies `GIVEN` and the numbers after it.
    """

    WIDE = 0  # the output of a QKV or gate-up projection
    MIXED = 1  # the output of attention, or of another layer that mixes tokens
    RESULT = 2  # the output of a block, before it is added to the residual stream
    SPARE = 3
    ROUTING = 4  # each row's top-k experts and their weights
    GIVEN = 5


@dataclass(frozen=True)
class Instruction(Generic[P]):
    """One entry of a program: `out = op(x, other)`, where all three are register numbers."""

    op: P
    x: int
    out: int
    other: int | None = None
    add: bool = False  # The result is added to what `out` holds.


@dataclass(frozen=True)
class LoraUpdate(Generic[P]):
    """Adds `expand(shrink(x))` to some rows of the result of the instruction with that index."""

    instruction: int
    first_row: int
    rows: int
    shrink: P
    expand: P


class SequenceChunk(Struct, frozen=True, gc=False):
    """The tokens of one sequence in a forward pass: a prefill chunk, or a token and any draft.

    They are at the positions `start` to `end`. The other fields say where the sequence's cache is.
    """

    start: int
    end: int
    pages: Sequence[int] = ()  # The block table, from position 0 on.
    # The block table for sliding-window layers. Entries before the window are never read.
    window_pages: Sequence[int] = ()
    state: int | None = None  # The slot of the recurrent state at `start`; None at position 0.
    # Each pair is a position, and the slot in which to save the state up to that position.
    saves: Sequence[tuple[int, int]] = ()
    # Runs of positions within the chunk, such as images, whose rows may attend to each other.
    bidirectional: Sequence[range] = ()


class ForwardBatch:
    """The attention metadata of one forward pass, whose chunks are laid end to end as rows."""

    def __init__(self, chunks: Sequence[SequenceChunk]) -> None:
        self.chunks = chunks
        starts, positions, tables, pages = array("i", [0]), array("i"), array("i"), array("i")
        runs: list[tuple[int, range]] = []
        for chunk in chunks:
            for run in chunk.bidirectional:
                runs.append((len(positions) + run.start - chunk.start, run))
            for position in range(chunk.start, chunk.end):
                positions.append(position)
                tables.append(len(pages))
            starts.append(len(positions))
            pages.extend(chunk.pages)  # The scheduler's are arrays too, so this is a plain copy.
        # [chunks + 1]: each one's first row
        self.starts: NDArray[np.int32] = np.asarray(starts)
        self.positions: NDArray[np.int32] = np.asarray(positions)
        # [rows]: the last position that each row sees in a bidirectional attention
        self.last_seen = self.positions.copy() if runs else self.positions
        for row, run in runs:
            self.last_seen[row : row + len(run)] = run[-1]
        # `pages` is all the block tables, concatenated. `tables` is [rows], and says where in
        # `pages` the table of each row's sequence starts.
        self.tables: NDArray[np.int32] = np.asarray(tables)
        self.pages: NDArray[np.int32] = np.asarray(pages)

    @cached_property
    def windowed(self) -> "ForwardBatch":
        """The same batch, with the block tables of the sliding-window layers."""
        return ForwardBatch(
            [
                SequenceChunk(c.start, c.end, c.window_pages, bidirectional=c.bidirectional)
                for c in self.chunks
            ]
        )

    @property
    def state_reads(self) -> NDArray[np.int32]:
        """[chunks]: the slot of the recurrent state that each chunk starts from, or -1."""
        return np.array(
            [-1 if each.state is None else each.state for each in self.chunks], np.int32
        )

    @property
    def state_writes(self) -> NDArray[np.int32]:
        """[rows]: the slot in which to save the recurrent state after each row, or -1."""
        slots = np.full(len(self.positions), -1, np.int32)
        for first, chunk in zip(self.starts.tolist(), self.chunks, strict=False):
            for position, slot in chunk.saves:
                slots[first + position - 1 - chunk.start] = slot
        return slots


class Kernels(Protocol[P]):
    """A set of kernels. `P` is its type for an operation that it has prepared."""

    name: str

    def prepare(self, op: Operation, capacity: int = 0, shared: P | None = None) -> P:
        """Makes an operation ready to run, with a cache of `capacity` pages or state slots.

        On a CPU, the cache takes memory only once it is used. An attention can instead read the KV
        cache of the `shared` one.
        """

    def page_or_slot_bytes(self, op: Stateful) -> int:
        """Returns the size of one KV page, or of one state slot, of this operation."""

    def copy_page(self, attention: P, source: int, target: int) -> None:
        """Copies a whole KV page, so that nothing of its last owner is left in the target."""

    def weight_rows(self, linear: P, ids: Sequence[int] | Tensor) -> Tensor:
        """Returns rows of the weight matrix, as fp32 [ids, inputs].

        This is the embedding look-up, and it lets a tied embedding be stored only once, as the
        head.
        """

    def linear(self, linear: P, x: Tensor) -> Tensor:
        """Runs one linear operation outside a program, from [rows, inputs] to [rows, outputs]."""

    def link(self, instructions: Sequence[Instruction[P]], widths: Sequence[int]) -> Any:
        """Makes a program of the instructions. `widths` are those of the given registers."""

    def run(
        self,
        program: Any,
        batch: ForwardBatch,
        given: Sequence[Tensor],
        updates: Sequence[LoraUpdate[P]] = (),
    ) -> Tensor:
        """Runs a program, and returns what the first given register holds in the end.

        Each tensor in `given` is [rows, width], and may be overwritten.
        """
