"""Finds the mmproj file that holds a GGUF model's vision tower, on disk or on the hub."""

import re
from pathlib import Path

from llmbus.model_files.gguf.file import read_gguf
from llmbus.model_files.gguf.paths import ON_HUB, find_gguf, is_on_disk, part_names
from llmbus.model_files.hub_snapshot import snapshot
from llmbus.protocol import LoadError

_TOWER = re.compile(r"(?i)mmproj.*\.gguf$")


def find_mmproj(source: str, revision: str | None, given: str | None) -> Path | None:
    """Returns the file of a GGUF model's tower: the `given` one, or else the one beside the model.

    A folder may hold several models, and another's tower would give nonsense without an error. So
    there, it must have the model's name inside, unless the model is alone.
    """
    if given:
        if not (path := Path(given).expanduser()).is_file():
            raise LoadError(f"there is no file {given}; give --mmproj the path of one")
        return path
    model = find_gguf(source, revision)
    if not is_on_disk(source) and (on_hub := ON_HUB.fullmatch(source)):
        found = snapshot(on_hub[1], revision)
        names = [name for name in found.names if _TOWER.search(name)]
        return found.fetch(min(names, key=_tower_rank)) if names else None
    files = list(model.parent.glob("*.gguf"))
    towers = [file for file in files if _TOWER.search(file.name)]
    if towers and {file.name for file in files if file not in towers} != {*part_names(model.name)}:
        own = _general_name(model)
        towers = [file for file in towers if own and _general_name(file) == own]
    return min(towers, key=lambda file: _tower_rank(file.name), default=None)


def _tower_rank(name: str) -> tuple[int, str]:
    """Prefers 8 bits, which are the fastest, to 16, and those to anything else."""
    return 0 if "q8_0" in name.lower() else 1 if "f16" in name.lower() else 2, name


def _general_name(file: Path) -> object:
    try:
        return read_gguf(file).metadata.get("general.name")
    except LoadError:  # A neighbour may be only half downloaded.
        return None
