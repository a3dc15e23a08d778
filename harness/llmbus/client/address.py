"""Finds the Redis that a client means when it is given no URL.

Each running `llmbus up` leaves its URL in a file that only its user can read, and holds a lock on
that file. The lock ends with the process, so a file that a kill has left is never believed.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from llmbus.settings import from_environment

DEFAULT_URL = "redis://localhost:6379/0"


def default_url() -> str:
    """Returns LLMBUS_REDIS_URL, or the Redis of this user's first `llmbus up`, or localhost's."""
    return from_environment("REDIS_URL") or next(_announced(), DEFAULT_URL)


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "llmbus"


@contextlib.contextmanager
def announcing(url: str) -> Iterator[None]:
    """Lets this user's clients find `url` for the length of the block."""
    import fcntl

    folder = state_folder() / "running"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for stale in folder.glob("*.url"):
        if not _read_if_locked(stale):
            stale.unlink(missing_ok=True)
    draft = folder / f"{time.time_ns()}.new"
    with open(draft, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(url, end="", file=file, flush=True)
        final = draft.rename(draft.with_suffix(".url"))
        try:
            yield
        finally:
            final.unlink(missing_ok=True)


def _announced() -> Iterator[str]:
    if sys.platform == "win32":
        return
    with contextlib.suppress(OSError, RuntimeError):  # A service's user may have no home folder.
        yield from filter(None, map(_read_if_locked, sorted(state_folder().glob("running/*.url"))))


def _read_if_locked(path: Path) -> str | None:
    import fcntl

    with contextlib.suppress(FileNotFoundError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return None
