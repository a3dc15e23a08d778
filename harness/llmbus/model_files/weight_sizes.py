"""Adds up the sizes of a model's files of weights, on disk or on the hub, and fetches none."""

from pathlib import Path

from llmbus.model_files.gguf.paths import find_gguf, find_on_hub, is_gguf, is_on_disk, part_names
from llmbus.model_files.hub_snapshot import snapshot


def weight_bytes(model: str, revision: str | None) -> int:
    if is_gguf(model) and is_on_disk(model):
        first = find_gguf(model)
        return sum(first.with_name(name).stat().st_size for name in part_names(first.name))
    if is_gguf(model):
        found, names = find_on_hub(model, revision)
        return sum(map(found.size, names))
    if (folder := Path(model).expanduser()).is_dir():
        names = _weights([path.name for path in folder.iterdir()])
        return sum((folder / name).stat().st_size for name in names)
    found = snapshot(model, revision)
    return sum(map(found.size, _weights(found.names)))


def _weights(names: list[str]) -> list[str]:
    """A repository may hold its weights several times, in other formats or in other folders."""
    safetensors = [n for n in names if n.startswith("model") and n.endswith(".safetensors")]
    return safetensors or [n for n in names if n.startswith("pytorch_model") and n.endswith(".bin")]
