"""Asks the Hugging Face hub once which commit a name means, so that all files come from that one.

Where the hub does not answer, the commit that an earlier start fetched serves in its place.
"""

import contextlib
import logging
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils._validators import validate_repo_id

from llmbus.protocol.values import shorten
from llmbus.retrying import retry_delay

log = logging.getLogger(__name__)

# The seconds to wait for an answer, and how many times to ask a busy hub again. The pauses add up
# to about 1.5 s and about 15 s: a start that has cached files to fall back on gives up sooner.
_WITH_CACHE = 5.0, 2
_WITHOUT_CACHE = 60.0, 5
_SKIPPED_DELAYS = 5  # of `retry_delay`, whose first ones are too short for a rate limit
_BUSY = (429, 500, 502, 503, 504)
_RANGE_SECONDS = 20.0


class NoRanges(Exception):
    """The hub did not give a part of a file. It may still give the whole."""


@dataclass(frozen=True)
class HubSnapshot:
    """One commit of a repository, and its folder in the hub's cache."""

    repository: str
    folder: Path
    names: list[str]  # of its files; without the hub, only those that are cached
    offline: bool

    @property
    def commit(self) -> str:
        return self.folder.name

    def fetch(self, name: str) -> Path:
        """Fetches one file at a time, as transformers does: some mirrors cannot list a tree."""
        options = {"revision": self.commit, "local_files_only": self.offline}
        return Path(hub.hf_hub_download(self.repository, name, **options))  # type: ignore[call-overload]

    def has_cached(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def size(self, name: str) -> int:
        if self.has_cached(name):
            return (self.folder / name).stat().st_size
        url = hub.hf_hub_url(self.repository, name, revision=self.commit)
        return hub.get_hf_file_metadata(url).size or 0

    def fetch_range(self, name: str, start: int, count: int) -> tuple[bytes, int]:
        """Returns `count` bytes of a file, or fewer at its end, and the size of the whole file.

        The answer is streamed, since a hub that ignores the range sends all of the file.
        """
        url = hub.hf_hub_url(self.repository, name, revision=self.commit)
        wanted = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        headers, content = build_hf_headers(headers=wanted), bytearray()
        try:
            with hub.get_session().stream(
                "GET", url, headers=headers, timeout=_RANGE_SECONDS, follow_redirects=True
            ) as answer:
                stated = answer.headers.get("Content-Range", "")
                given = re.fullmatch(rf"bytes {start}-\d+/(\d{{1,15}})", stated)
                if answer.status_code != 206 or not given:
                    raise NoRanges(f"the hub answers a range with {answer.status_code}")
                for piece in answer.iter_bytes():
                    content += piece
                    if len(content) > count:
                        break
        except Exception as error:  # The download that follows retries, and reports what lasts.
            raise NoRanges(shorten(str(error) or type(error).__name__, 200)) from error
        if not content or len(content) != min(count, int(given[1]) - start):
            raise NoRanges("the hub answers a range with other bytes")
        return bytes(content), int(given[1])


_resolved: dict[tuple[Path, str], HubSnapshot] = {}
_newer_commits: dict[Path, str] = {}  # by the file that names a branch's cached commit


def snapshot(repository: str, revision: str | None = None) -> HubSnapshot:
    """Resolves a repository's revision to a commit, once in the life of the process."""
    validate_repo_id(repository)
    cache = Path(constants.HF_HUB_CACHE).expanduser()
    storage = cache / repo_folder_name(repo_id=repository, repo_type="model")
    key = storage, revision or constants.DEFAULT_REVISION
    if key not in _resolved:
        found = _resolve(repository, *key)
        _resolved[key] = _resolved[storage, found.commit] = found
    return _resolved[key]


def remember_newer_commits() -> None:
    """Makes later offline starts use the commits that a model has now been loaded from."""
    while _newer_commits:
        _remember(*_newer_commits.popitem())


def files_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _resolve(repository: str, storage: Path, revision: str) -> HubSnapshot:
    reference, snapshots = storage / "refs" / revision, storage / "snapshots"
    known = reference.read_text().strip() if reference.is_file() else revision
    cached = files_in(snapshots / known) if known else []
    try:
        about = _ask(repository, revision, *(_WITH_CACHE if cached else _WITHOUT_CACHE))
    except Exception as error:  # the hub can be offline or refuse in many ways
        cause = shorten(str(error).partition("\n")[0] or type(error).__name__, 200)
        if not cached:
            raise errors.LocalEntryNotFoundError(cause) from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            log.warning("using the cached files of %s, since the hub failed: %s", repository, cause)
        return HubSnapshot(repository, snapshots / known, cached, offline=True)
    commit = Path(str(about.sha)).name
    if commit != known and cached:  # An offline start needs the old files until the new are whole.
        _newer_commits[reference] = commit
    elif commit != known:
        _remember(reference, commit)
    names = [file.rfilename for file in about.siblings or ()]
    return HubSnapshot(repository, snapshots / commit, names, offline=False)


def _ask(repository: str, revision: str, seconds: float, retries: int) -> hub.ModelInfo:
    """Asks the hub about a revision, and tries again while it answers that it is busy."""
    for failures in range(retries):
        try:
            return hub.model_info(repository, revision=revision, timeout=seconds)
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in _BUSY:
                raise
        time.sleep(retry_delay(_SKIPPED_DELAYS + failures, longest=10))
    return hub.model_info(repository, revision=revision, timeout=seconds)


def _remember(reference: Path, commit: str) -> None:
    """Records a branch's commit in the hub's cache, for a later start without the hub.

    huggingface_hub does that only in calls of its own that have no time limit.
    """
    with contextlib.suppress(OSError):  # a read-only cache is still of use
        reference.parent.mkdir(parents=True, exist_ok=True)
        # Other workers may be reading the file, so it is replaced in one go.
        with tempfile.TemporaryDirectory(dir=reference.parent) as folder:
            (written := Path(folder) / "commit").write_text(commit)
            written.replace(reference)
