"""Maps the adapter name in a request to loaded weights, for every back end.

The folder of `--adapter-dir` is checked at each request, so that all workers agree on its content.
"""

import asyncio
import hashlib
import logging
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from llmbus.concurrency import in_own_thread
from llmbus.engine.jobs import Adapter
from llmbus.model_files.file_watch import FileWatch
from llmbus.protocol import LoadError, RequestError
from llmbus.protocol.values import shorten
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

BASE = "base"
MOST_LOADED = 16  # adapters from the folder; the least recently used is dropped
_NAMED = re.compile(r"([\w.-]+)=(.+)")
_SHOWN = 8  # characters of a digest


def named_sources(settings: ModelSettings) -> dict[str | None, str]:
    """Returns the paths given to `--adapter`, by name. The default adapter is under None."""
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


@dataclass(frozen=True)
class _Loaded:
    adapter: Adapter
    watch: FileWatch  # of the files that were last tried
    problem: str | None = None  # why those files failed, if `adapter` is an older version

    @property
    def version(self) -> str:
        note = self.problem and f" (its new files cannot be loaded: {shorten(self.problem, 300)})"
        return self.adapter.digest[:_SHOWN] + (note or "")


class Adapters:
    """A model's adapters: those fixed at start-up, and those loaded from a folder on demand."""

    def __init__(
        self,
        fixed: Mapping[str | None, Adapter | None],
        folder: str | None = None,
        load: Callable[[Path], Adapter] | None = None,
    ) -> None:
        """In `fixed`, the key None is the default, and `BASE` the bare model if it can be run."""
        self._fixed = fixed
        self._folder = None if folder is None else Path(folder).expanduser()
        self._load = load
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()
        self._loading = asyncio.Lock()
        if self._folder and not self._folder.is_dir():
            raise LoadError(f"--adapter-dir {folder} is not a folder")

    def names(self) -> list[str]:
        return sorted({name for name in self._fixed if name} | set(self._in_folder()))

    def versions(self) -> dict[str, str]:
        """Returns the start of each loaded adapter's digest, by name."""
        fixed = {name: each for name, each in self._fixed.items() if name and name != BASE and each}
        followed = {name: loaded.version for name, loaded in self._loaded.items()}
        return followed | {name: each.digest[:_SHOWN] for name, each in fixed.items()}

    async def get(self, name: str | None) -> Adapter | None:
        """Returns the named adapter, which it loads first if its files are new or have changed."""
        if name in self._fixed:
            return self._fixed[name]
        # The name is only ever compared with a listing; it never becomes part of a path.
        path = self._in_folder().get(name or "")
        if name is None or path is None or self._load is None:
            known = ", ".join(self.names()) or "none"
            problem = f'there is no adapter "{shorten(name or "")}"; this worker has: {known}'
            raise RequestError("bad_request", problem)
        if not self._is_current(name, path):
            async with self._loading:
                if not self._is_current(name, path):
                    self._loaded[name] = await self._newest(name, path, self._load)
        self._loaded.move_to_end(name)
        if len(self._loaded) > MOST_LOADED:
            self._loaded.popitem(last=False)
        return self._loaded[name].adapter

    def _is_current(self, name: str, path: Path) -> bool:
        return name in self._loaded and self._loaded[name].watch.stamps == _watch(path).stamps

    async def _newest(self, name: str, path: Path, load: Callable[[Path], Adapter]) -> _Loaded:
        """Loads the adapter's files. If they are broken or changing, it keeps the old weights."""
        watch = _watch(path)
        try:
            adapter = await in_own_thread(lambda: load(path))
            watch.check()
        except (OSError, LoadError) as error:
            if (old := self._loaded.get(name)) is None:
                problem = f"adapter {name} cannot be used: {error}"
                raise RequestError("unsupported", problem) from None
            log.warning("adapter %s keeps its old weights: %s", name, error)
            return _Loaded(old.adapter, watch, problem=str(error))
        log.info("loaded adapter %s", name)
        return _Loaded(adapter, watch)

    def _in_folder(self) -> dict[str, Path]:
        """Lists the folder's adapters, and unloads those that have left.

        Running jobs keep theirs.
        """
        if self._folder is None:
            return {}
        # A hidden folder is one that is still being copied.
        configs = self._folder.glob("[!.]*/adapter_config.json")
        found = {config.parent.name: config.parent for config in configs}
        # A loaded adapter stays while its folder does, since a copy may remove each old file first.
        found |= {name: path for name in self._loaded if (path := self._folder / name).is_dir()}
        for name in self._loaded.keys() - found.keys():
            del self._loaded[name]
        return found


def _watch(folder: Path) -> FileWatch:
    """Watches an adapter's files, and its tokenizer's, which can also keep it from loading."""
    return FileWatch(file for pattern in ("adapter_*", "*token*") for file in folder.glob(pattern))
