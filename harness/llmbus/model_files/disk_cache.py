"""A cache on disk for what is slow to make, such as packed weights and digests.

Entries are memory-mapped, so the workers of a host share one copy. A file holds its content, then a
hash of that content and of its version, which names all that it was made from. A file that is
stale, cut off or damaged therefore fails the same check, and is made again. Files appear by
renaming and are never changed, so reading needs no lock. Writing takes the file's own lock, and the
folder's only for the moment in which it makes room.
"""

import contextlib
import logging
import mmap
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from llmbus.kernels.memory import prefer_huge_pages
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

_WHOLE, _PARTIAL = ".packed", ".packing"
_HASH_BYTES = 16
_HUGE_PAGE = 2 << 20
_SPARE_DISK = 1 << 30  # left free, for everything else on the disk


def disk_cache(settings: ModelSettings) -> "DiskCache | None":
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "llmbus/weights"
    folder = Path(settings.weight_cache or usual).expanduser()
    return None if settings.no_weight_cache else DiskCache(folder, settings.weight_cache_size)


class DiskCache:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit

    def get(self, name: str, version: str) -> memoryview | None:
        return _map(self._path(name), version)

    def put(
        self, name: str, version: str, size: int, pieces: Iterable[memoryview]
    ) -> memoryview | None:
        """Stores `pieces` in place of any other version, and returns them mapped.

        Returns None if the entry cannot be stored, as on a full or read-only disk.
        """
        path = self._path(name)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with _locked(path):
                if found := _map(path, version):  # another worker made it while this one waited
                    return found
                with FileLock(self._folder / "lock"):
                    self._make_room(path, size + _HASH_BYTES)
                    with path.with_suffix(_PARTIAL).open("wb") as partial:
                        partial.truncate(size + _HASH_BYTES)  # so that others count it in full
                _write(path, version, pieces)
                return _map(path, version)
        except OSError as error:
            cure = "see --weight-cache and --weight-cache-size"
            log.warning("%s keeps nothing for the next start: %s; %s", self._folder, error, cure)
            return None

    def _path(self, name: str) -> Path:
        return self._folder / (xxhash.xxh3_128_hexdigest(os.fsencode(name)) + _WHOLE)

    def _make_room(self, path: Path, size: int) -> None:
        """Evicts the least recently used files.

        A worker that has mapped one keeps it until exit.
        """
        if size > self._limit:
            raise OSError(f"{size:,} bytes are over its limit")
        for stale in path, path.with_suffix(_PARTIAL):
            stale.unlink(missing_ok=True)
        promised = self._being_written()  # first, since each may become a whole file meanwhile
        files = sorted(self._folder.glob(f"*{_WHOLE}"), key=lambda file: file.stat().st_mtime_ns)
        used = sum(file.stat().st_size for file in files)
        free = shutil.disk_usage(self._folder).free - _SPARE_DISK
        room = min(self._limit, used + free) - promised
        if size > room:
            raise OSError("its disk is too full")
        while used + size > room:
            used -= files[0].stat().st_size
            files.pop(0).unlink()

    def _being_written(self) -> int:
        """Returns the bytes that other workers are writing, and removes what dead ones left."""
        promised = 0
        for partial in self._folder.glob(f"*{_PARTIAL}"):
            try:
                with _lock_of(partial).acquire(blocking=False):
                    partial.unlink(missing_ok=True)
            except Timeout:
                with contextlib.suppress(FileNotFoundError):
                    promised += partial.stat().st_size
        return promised


def _lock_of(path: Path) -> BaseFileLock:
    return FileLock(path.with_suffix(".lock"))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds an entry's lock, and logs if it has to wait for another worker."""
    lock = _lock_of(path)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        log.info("waiting for another worker, which is writing %s", path)
        held = lock.acquire()
    with held:
        yield


def _map(path: Path, version: str) -> memoryview | None:
    """Maps an entry's content, or returns None if the entry is absent, stale or damaged."""
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # absent, or empty
        return None
    prefer_huge_pages(mapped)
    content = memoryview(mapped)[:-_HASH_BYTES]
    digest = xxhash.xxh3_128(version.encode())
    digest.update(content)  # which also brings it into memory, ahead of the first request
    if digest.digest() != mapped[-_HASH_BYTES:]:
        log.debug("%s is stale or damaged", path)
        return None
    with contextlib.suppress(OSError):  # a read-only cache is still of use
        os.utime(path)
    return content


def _write(path: Path, version: str, pieces: Iterable[memoryview]) -> None:
    partial, digest = path.with_suffix(_PARTIAL), xxhash.xxh3_128(version.encode())
    try:
        # Writing whole huge pages lets the system cache and map the file in huge pages.
        with partial.open("r+b") as file:
            pending = bytearray()
            for piece in pieces:
                digest.update(piece)
                pending += piece
                whole = len(pending) // _HUGE_PAGE * _HUGE_PAGE
                file.write(pending[:whole])
                del pending[:whole]
            file.write(pending + digest.digest())
            file.truncate()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
