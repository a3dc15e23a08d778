"""A digest of the files that a model and its adapters were loaded from, wherever those lie."""

from pathlib import Path

import xxhash
from huggingface_hub import try_to_load_from_cache

from llmbus.backends.common.adapters import named_sources
from llmbus.backends.common.gguf_paths import find_gguf, is_gguf, part_names
from llmbus.backends.common.hub import explained
from llmbus.backends.native.disk_cache import DiskCache, disk_cache
from llmbus.settings import ModelSettings

_CONFIGS = ("config.json", "adapter_config.json", "params.json")
# Of each group, the first pattern that has files counts, since loaders prefer it.
_DECIDING = (
    ("*.safetensors", "*model*.bin"),
    ("tokenizer.json", "tekken.json", "*.model", "vocab.*"),
    ("tokenizer.json", "merges.txt"),
    ("*.jinja", "chat_template.json"),
    ("additional_chat_templates/*.jinja",),
    *[(name,) for name in (*_CONFIGS, "generation_config.json", "tokenizer_config.json")],
    *[(name,) for name in ("added_tokens.json", "special_tokens_map.json")],
    *[(name,) for name in ("modules.json", "*sentence*.json", "[0-9]_*/*.*")],
)
_KEPT_FROM = 64 << 20  # bytes; smaller files take a few milliseconds
_PIECE = 1 << 20


def files_digest(settings: ModelSettings) -> str:
    disk, digest = disk_cache(settings), xxhash.xxh3_128()
    adapters = {f"adapter {name or ''}": path for name, path in named_sources(settings).items()}
    for role, source in sorted({"model": settings.model, **adapters}.items()):
        with explained(source):
            contents = [_of_file(file, disk) for file in _files(source)]
        digest.update(repr((role, contents or source)).encode())
    return digest.hexdigest()


def _files(source: str) -> list[Path]:
    """Loading has fetched them."""
    folder = Path(source).expanduser()
    if not any((folder / name).is_file() for name in _CONFIGS):
        if is_gguf(source):
            first = find_gguf(source)
            return [first.with_name(name) for name in part_names(first.name)]
        cached = (try_to_load_from_cache(source, name) for name in _CONFIGS)
        if not (config := next((path for path in cached if isinstance(path, str)), None)):
            return []
        folder = Path(config).parent
    groups = ([sorted(folder.glob(pattern)) for pattern in group] for group in _DECIDING)
    files = (file for group in groups for file in next(filter(None, group), []))
    return list(dict.fromkeys(files))  # tokenizer.json leads two groups


def _of_file(file: Path, disk: DiskCache | None) -> str:
    """A large file is read once, and again only when it has changed."""
    stat = file.stat()
    disk = disk if stat.st_size >= _KEPT_FROM else None
    name, version = f"digest {file.resolve()}", f"{stat.st_size} {stat.st_mtime} {stat.st_ctime}"
    if disk and (kept := disk.get(name, version)):
        return kept.hex()
    digest = xxhash.xxh3_128()
    with file.open("rb", buffering=0) as content:
        while piece := content.read(_PIECE):
            digest.update(piece)
    if disk:
        disk.put(name, version, digest.digest_size, [memoryview(digest.digest())])
    return digest.hexdigest()
