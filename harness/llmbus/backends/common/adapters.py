"""Which adapter a name means. `--adapter-dir` is followed live, so all workers agree on it."""

import asyncio
import hashlib
import logging
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from llmbus.concurrency import in_own_thread
from llmbus.engine.jobs import Adapter
from llmbus.protocol import LoadError, RequestError
from llmbus.protocol.values import shorten
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

BASE = "base"
MOST_LOADED = 16  # from the folder; the one unused longest makes way
_NAMED = re.compile(r"([\w.-]+)=(.+)")
_Stamp = list[tuple[str, int, int, int]]


def named_sources(settings: ModelSettings) -> dict[str | None, str]:
    """The paths given to `--adapter`, by name; the default one is under None."""
    sources: dict[str | None, str] = {}
    for value in settings.adapter:
        named = None if Path(value).exists() else _NAMED.fullmatch(value)
        name, source = (named[1], named[2]) if named else (None, value)
        if name in sources or name == BASE:
            taken = f"the name {name} is taken" if name else "only one can be the default"
            raise LoadError(f"--adapter {value}: {taken}; write --adapter OTHER_NAME={source}")
        sources[name] = source
    return sources


def digest_of(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(files):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


class Adapters:
    def __init__(
        self,
        fixed: Mapping[str | None, Adapter | None],
        folder: str | None = None,
        load: Callable[[Path], Adapter] | None = None,
    ) -> None:
        """`fixed` has None for the default, and `BASE` if the bare model can still be had."""
        self._fixed = fixed
        self._folder = None if folder is None else Path(folder).expanduser()
        self._load = load
        self._loaded: OrderedDict[str, tuple[_Stamp, Adapter]] = OrderedDict()
        self._loading = asyncio.Lock()
        if self._folder and not self._folder.is_dir():
            raise LoadError(f"--adapter-dir {folder} is not a folder")

    def names(self) -> list[str]:
        return sorted({name for name in self._fixed if name} | set(self._in_folder()))

    def versions(self) -> dict[str, str]:
        """Which weights serve under each name that is loaded."""
        loaded = {name: adapter for name, (_, adapter) in self._loaded.items()}
        fixed = {name: each for name, each in self._fixed.items() if name and name != BASE and each}
        return {name: adapter.digest[:8] for name, adapter in (loaded | fixed).items()}

    async def get(self, name: str | None) -> Adapter | None:
        if name in self._fixed:
            return self._fixed[name]
        # The name is only ever compared with a listing; it never becomes part of a path.
        path = self._in_folder().get(name or "")
        if name is None or path is None or self._load is None:
            known = ", ".join(self.names()) or "none"
            problem = f'there is no adapter "{shorten(name or "")}"; this worker has: {known}'
            raise RequestError("bad_request", problem)
        load = self._load
        try:
            stamp = _stamp(path)
            if not self._is_current(name, stamp):
                async with self._loading:
                    if not self._is_current(name, stamp):
                        self._loaded[name] = stamp, await in_own_thread(lambda: load(path))
                        log.info("loaded adapter %s", name)
        except (OSError, LoadError) as error:
            raise RequestError("unsupported", f"adapter {name} cannot be used: {error}") from None
        self._loaded.move_to_end(name)
        if len(self._loaded) > MOST_LOADED:
            self._loaded.popitem(last=False)
        return self._loaded[name][1]

    def _is_current(self, name: str, stamp: _Stamp) -> bool:
        return name in self._loaded and self._loaded[name][0] == stamp

    def _in_folder(self) -> dict[str, Path]:
        """Also drops the adapters that have left it. Running requests keep theirs."""
        if self._folder is None:
            return {}
        # A hidden folder is one that is still being copied.
        configs = self._folder.glob("[!.]*/adapter_config.json")
        found = {config.parent.name: config.parent for config in configs}
        for name in self._loaded.keys() - found.keys():
            del self._loaded[name]
        return found


def _stamp(folder: Path) -> _Stamp:
    stats = ((path.name, path.stat()) for path in sorted(folder.glob("adapter_*")))
    return [(name, stat.st_size, stat.st_ctime_ns, stat.st_ino) for name, stat in stats]
