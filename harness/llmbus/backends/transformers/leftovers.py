"""Returns to the system the memory that repacking the weights leaves behind. Linux only."""

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

_MAPS = Path("/proc/self/maps")


class Leftovers:
    def __init__(self) -> None:
        lines = _MAPS.read_bytes().splitlines() if _MAPS.exists() else []
        self._mapped_files = [
            range(*(int(address, 16) for address in addresses.split(b"-")))
            for addresses, _, _, _, inode, *_ in map(bytes.split, lines)
            if inode != b"0"
        ]
        self._libc = ctypes.CDLL(None)

    def release(self, copied: Iterable[Tensor]) -> None:
        """A checkpoint is one mapping, which would stay resident until its last tensor goes."""
        for tensor in copied:
            start, size = tensor.data_ptr(), tensor.nbytes
            if tensor.is_cpu and any(start in mapped for mapped in self._mapped_files):
                first = start + -start % mmap.PAGESIZE
                length = max(0, start + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
                self._libc.madvise(
                    ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED
                )

    def trim_heap(self) -> None:
        """glibc would keep the freed temporaries, a third of the weights' size."""
        if hasattr(self._libc, "malloc_trim"):
            self._libc.malloc_trim(0)
