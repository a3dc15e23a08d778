"""Which GGUF file a model or adapter argument means, on disk or on the hub."""

import re
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, list_repo_files, snapshot_download

from llmbus.protocol import LoadError
from llmbus.protocol.values import shorten

_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:[:/](.+))?")
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_USUAL = "Q4_K_M"


def is_gguf(model: str) -> bool:
    """A file, a folder of such files, OWNER/NAME-GGUF, OWNER/NAME:Q4_K_M or OWNER/NAME/X.gguf."""
    path = Path(model).expanduser()
    if path.is_dir():
        return any(path.glob("*.gguf")) and not (path / "config.json").exists()
    return path.is_file() or "gguf" in path.name.lower() or ":" in path.name


def find_gguf(source: str) -> Path:
    """A file, a folder, OWNER/NAME, either of those with :QUANTIZATION, or OWNER/NAME/FILE."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    head, _, wanted = (source, "", "") if path.is_dir() else source.rpartition(":")
    if head and (folder := Path(head).expanduser()).is_dir():
        return folder / choose(source, _files_in(folder), wanted)
    on_hub = _ON_HUB.fullmatch(source)
    if not on_hub or on_hub[1].endswith(".gguf"):
        raise LoadError(f"there is no file {source}; on the hub, write OWNER/NAME:{_USUAL}")
    name = choose(source, _files_on_hub(on_hub[1]), on_hub[2] or "")
    paths = [hf_hub_download(on_hub[1], part) for part in part_names(name)]
    return Path(paths[0])  # the other parts are found beside it


def choose(source: str, names: Iterable[str], wanted: str) -> str:
    models = sorted(
        name
        for name in names
        if name.lower().endswith(".gguf") and "mmproj" not in name and part_names(name)[0] == name
    )
    if not models:
        raise LoadError(f"{source} holds no GGUF file, and llama.cpp reads nothing else")
    if len(models) == 1 and not wanted:
        return models[0]
    ending = re.compile(rf"(?i)(^|[-._/]){re.escape(wanted or _USUAL)}(\.gguf)?$")
    found = [name for name in models if name == wanted] or [
        name for name in models if ending.search(_PART.sub(".gguf", name))
    ]
    if len(found) != 1:
        choices = shorten(", ".join(found or models), 600)
        raise LoadError(f"{source} does not name one file; after a colon, name one of {choices}")
    return found[0]


def part_names(name: str) -> list[str]:
    """All the parts of the split file that `name` is one of, or else `name` alone."""
    split = _PART.search(name)
    if not split:
        return [name]
    numbers = range(1, max(1, int(split[2])) + 1)
    return [f"{name[: split.start()]}-{number:05}-of-{split[2]}.gguf" for number in numbers]


def _files_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _files_on_hub(repository: str) -> list[str]:
    try:
        return list(list_repo_files(repository))
    except errors.RepositoryNotFoundError:
        raise
    except Exception:  # offline, in one of many ways: what an earlier start fetched will do
        return _files_in(Path(snapshot_download(repository, local_files_only=True)))
