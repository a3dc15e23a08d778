"""Hashes the files of a model and its adapters, so that workers can tell if they run the same one.

The digest depends on the files' content, and not on where they lie.
"""

from pathlib import Path

import xxhash

from llmbus.model_files.adapters.registry import named_sources
from llmbus.model_files.disk_cache import DiskCache, disk_cache
from llmbus.model_files.file_watch import FileWatch
from llmbus.model_files.gguf.paths import find_gguf, is_gguf, is_on_disk, part_names
from llmbus.model_files.hub import as_load_error, local_folder
from llmbus.settings import ModelSettings

_CONFIGS = ("config.json", "adapter_config.json", "params.json")
# The files that decide a model's output. In each group only the first pattern that has files
# counts, since loaders prefer it.
_HASHED_FILES = (
    ("*.safetensors", "*model*.bin"),
    ("tokenizer.json", "tekken.json", "*.model", "vocab.*"),
    ("tokenizer.json", "merges.txt"),
    ("*.jinja", "chat_template.json"),
    ("additional_chat_templates/*.jinja",),
    *[(name,) for name in (*_CONFIGS, "generation_config.json", "tokenizer_config.json")],
    *[(name,) for name in ("added_tokens.json", "special_tokens_map.json")],
    *[(name,) for name in ("modules.json", "*sentence*.json", "[0-9]_*/*.*")],
)
_CACHED_FROM_BYTES = 64 << 20  # bytes from which a file's digest is cached; less takes milliseconds
_READ_BYTES = 1 << 20


def files_digest(settings: ModelSettings) -> str:
    disk, digest = disk_cache(settings), xxhash.xxh3_128()
    for role, source in sorted(_sources(settings).items()):
        with as_load_error(source):
            files = _files(source, settings.revision if role == "model" else None)
            contents = [file_digest(file, disk) for file in files]
        digest.update(repr((role, contents or source)).encode())
    return digest.hexdigest()


def changeable_files(settings: ModelSettings) -> list[Path]:
    """Returns the digest's local files, which unlike a commit on the hub may change at any time."""
    files = []
    for source in filter(is_on_disk, _sources(settings).values()):
        with as_load_error(source):
            files += _files(source, None)
    return files


def _sources(settings: ModelSettings) -> dict[str, str]:
    adapters = {f"adapter {name or ''}": path for name, path in named_sources(settings).items()}
    return {"model": settings.model, **adapters}


def _files(source: str, revision: str | None) -> list[Path]:
    """Returns the files that decide a model's or adapter's output. Loading has fetched them."""
    if is_gguf(source) and not (Path(source).expanduser() / "adapter_config.json").is_file():
        first = find_gguf(source, revision)
        return [first.with_name(name) for name in part_names(first.name)]
    folder = local_folder(source, [], revision)
    if not any((folder / name).is_file() for name in _CONFIGS):
        return []
    groups = ([sorted(folder.glob(pattern)) for pattern in group] for group in _HASHED_FILES)
    files = (file for group in groups for file in next(filter(None, group), []))
    return list(dict.fromkeys(files))  # tokenizer.json leads two groups


def file_digest(file: Path, disk: DiskCache | None) -> str:
    """Returns a file's digest. That of a large file is cached on disk until the file changes."""
    watch, stat = FileWatch([file]), file.stat()
    disk = disk if stat.st_size >= _CACHED_FROM_BYTES else None
    name, version = f"digest {file.resolve()}", f"{stat.st_size} {stat.st_mtime} {stat.st_ctime}"
    if disk and (kept := disk.get(name, version)):
        return kept.hex()
    digest = xxhash.xxh3_128()
    with file.open("rb", buffering=0) as content:
        while piece := content.read(_READ_BYTES):
            digest.update(piece)
    watch.check()
    if disk:
        disk.put(name, version, digest.digest_size, [memoryview(digest.digest())])
    return digest.hexdigest()
