"""Allocates memory for the weights and caches that the C kernels read in place."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray


def reserve(size: int, *, huge: bool = False) -> NDArray[np.uint8]:
    """Returns page-aligned memory, which the system provides only when it is first written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        prefer_huge_pages(memory)
    return np.frombuffer(memory, np.uint8)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """Asks for huge pages. Every forward pass streams all the weights, and TLB misses slow that."""
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
