"""Resolves a model or adapter argument to a GGUF file, on disk or on the hub."""

import re
from collections.abc import Iterable
from pathlib import Path

from llmbus.model_files.hub_snapshot import HubSnapshot, files_in, snapshot
from llmbus.protocol import LoadError
from llmbus.protocol.values import shorten

ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:[:/](.+))?")
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_USUAL = "Q4_K_M"
_CHECKPOINT_WEIGHTS = ("*.safetensors", "*model*.bin")
# Files that come with a model: its vision tower, and its draft models.
_COMPANION = re.compile(r"(?i)mmproj|(^|/)(mtp|dflash|eagle3)[-_/]")
# A model's own name may have these words too, so they only decide between several files.
_PERHAPS_COMPANION = re.compile(r"(?i)imatrix|(^|[-._])mtp[-._]")


def is_gguf(model: str) -> bool:
    """Returns whether a model argument means a GGUF file.

    It may be a file, a folder of such files, OWNER/NAME-GGUF, OWNER/NAME:Q4_K_M or
    OWNER/NAME/X.gguf.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        has_weights = any(any(path.glob(pattern)) for pattern in _CHECKPOINT_WEIGHTS)
        return any(path.glob("*.gguf")) and not (has_weights and (path / "config.json").exists())
    return path.is_file() or "gguf" in path.name.lower() or ":" in path.name


def is_on_disk(source: str) -> bool:
    """Returns whether `source` names a local file or folder, with or without :QUANTIZATION."""
    head = source.rpartition(":")[0]
    return Path(source).expanduser().exists() or bool(head and Path(head).expanduser().is_dir())


def find_gguf(source: str, revision: str | None = None) -> Path:
    """Returns the path of the GGUF file that `source` means, after downloading it if need be.

    `source` is a file, a folder, OWNER/NAME, either of those with :QUANTIZATION, or
    OWNER/NAME/FILE.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return path
    head, _, wanted = (source, "", "") if path.is_dir() else source.rpartition(":")
    if head and (folder := Path(head).expanduser()).is_dir():
        return folder / choose(source, files_in(folder), wanted)
    found, names = find_on_hub(source, revision)
    paths = [found.fetch(name) for name in names]
    return paths[0]  # the other parts are found beside it


def find_on_hub(source: str, revision: str | None) -> tuple[HubSnapshot, list[str]]:
    """Returns the repository that `source` means and its model's parts, and downloads nothing."""
    on_hub = ON_HUB.fullmatch(source)
    if not on_hub or on_hub[1].endswith(".gguf"):
        raise LoadError(f"there is no file {source}; on the hub, write OWNER/NAME:{_USUAL}")
    found = snapshot(on_hub[1], revision)
    return found, part_names(choose(source, found.names, on_hub[2] or ""))


def choose(source: str, names: Iterable[str], wanted: str) -> str:
    """Picks the one model file among `names` that `wanted`, a name or a quantization, means."""
    files = [n for n in sorted(names) if n.lower().endswith(".gguf") and part_names(n)[0] == n]
    if wanted in files:
        return wanted
    models = [name for name in files if not _COMPANION.search(name)]
    if not models:
        raise LoadError(f"{source} holds no GGUF file of a model; name a folder or file that does")
    ending = re.compile(rf"(?i)(^|[-._/]){re.escape(wanted or _USUAL)}(\.gguf)?$")
    found = _likeliest([name for name in models if ending.search(_PART.sub(".gguf", name))])
    if not (found or wanted):
        found = _likeliest(models)
    if len(found) != 1:
        choices = shorten(", ".join(found or models), 600)
        raise LoadError(f"{source} does not name one file; after a colon, name one of {choices}")
    return found[0]


def part_names(name: str) -> list[str]:
    """Returns all the parts of the split file that `name` belongs to, or else `name` alone."""
    split = _PART.search(name)
    if not split:
        return [name]
    numbers = range(1, max(1, int(split[2])) + 1)
    return [f"{name[: split.start()]}-{number:05}-of-{split[2]}.gguf" for number in numbers]


def _likeliest(names: list[str]) -> list[str]:
    return [name for name in names if not _PERHAPS_COMPANION.search(name)] or names
