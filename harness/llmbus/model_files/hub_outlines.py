"""Makes outlines of weight files that are still on the hub, to check them before the download.

An outline is a sparse file of the real one's size, with its header and zeros for its weights. So
the code that reads real files reads outlines too, and no check is written twice.
"""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from llmbus.model_files.gguf.file import has_whole_header, read_gguf
from llmbus.model_files.gguf.paths import find_on_hub, is_gguf, is_on_disk
from llmbus.model_files.hub_snapshot import HubSnapshot, NoRanges, snapshot
from llmbus.model_files.safetensors import CONFIG_FILES, MAX_HEADER_BYTES, weight_names
from llmbus.protocol import LoadError

log = logging.getLogger(__name__)

_FIRST_GGUF_BYTES = 256 << 10  # A GGUF header does not state its size, so each request doubles it.
_MAX_ROPE_BYTES = 64 << 10
_FILES_AT_ONCE = 8


@contextmanager
def outline_of(model: str, revision: str | None) -> Iterator[Path | None]:
    """Yields a model's outline: a GGUF file, or a checkpoint's folder without its tokenizer.

    It yields None if there is nothing to download, or if the hub gives no parts of files.
    """
    gguf = is_gguf(model)
    if is_on_disk(model):
        yield None
        return
    found, names = find_on_hub(model, revision) if gguf else _checkpoint_on_hub(model, revision)
    if found.offline or all(map(found.has_cached, names)):
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="llmbus-") as temporary:
        try:
            yield _write(found, names, Path(temporary), gguf=gguf)
        except LoadError as error:  # The user knows the files by their names on the hub.
            raise type(error)(str(error).replace(temporary, found.repository)) from None


def _checkpoint_on_hub(model: str, revision: str | None) -> tuple[HubSnapshot, list[str]]:
    """Returns a checkpoint's safetensors files. PyTorch's own files have no header to read."""
    found = snapshot(model, revision)
    stored = {name for name in found.names if name.endswith(".safetensors")}
    if all(map(found.has_cached, stored)):  # A cached start need not parse the index twice.
        return found, []
    names = weight_names(model, revision)
    return found, names if stored.issuperset(names) else []


def _write(found: HubSnapshot, names: Sequence[str], folder: Path, *, gguf: bool) -> Path | None:
    if not (files := _paths_within(folder, names)):
        return None
    try:
        if gguf:
            _write_headers(found, files, _write_gguf_header)
            _write_rope_tables(found, files)
            return files[names[0]]
        for name in {*CONFIG_FILES, "model.safetensors.index.json"}.intersection(found.names):
            (folder / name).symlink_to(found.fetch(name).absolute())
        _write_headers(found, files, _write_safetensors_header)
    except (NoRanges, OSError) as error:
        log.info("%s can only be checked once it is downloaded: %s", found.repository, error)
        return None
    return folder


def _paths_within(folder: Path, names: Sequence[str]) -> dict[str, Path]:
    """Places the files by their names on the hub, and none if a name leads out of the folder."""
    files = {name: folder / name for name in names}
    is_safe = all(file.resolve().is_relative_to(folder.resolve()) for file in files.values())
    return files if is_safe else {}


def _write_headers(
    found: HubSnapshot, files: dict[str, Path], write: Callable[[HubSnapshot, str, Path], None]
) -> None:
    def write_one(name: str) -> None:
        files[name].parent.mkdir(parents=True, exist_ok=True)
        write(found, name, files[name])

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(write_one, files))


def _write_safetensors_header(found: HubSnapshot, name: str, file: Path) -> None:
    start, size = found.fetch_range(name, 0, 8)
    length = int.from_bytes(start, "little")
    is_sound = 0 < length <= min(size - 8, MAX_HEADER_BYTES)  # If not, the reader will say so.
    file.write_bytes(start + (found.fetch_range(name, 8, length)[0] if is_sound else b""))
    os.truncate(file, size)


def _write_gguf_header(found: HubSnapshot, name: str, file: Path) -> None:
    written, size = 0, 1
    with file.open("wb") as out:
        while written < size and not (written and has_whole_header(file)):
            more, size = found.fetch_range(name, written, written or _FIRST_GGUF_BYTES)
            written += out.write(more)
            out.flush()
        out.truncate(size)


def _write_rope_tables(found: HubSnapshot, files: dict[str, Path]) -> None:
    """Adds the few small tensors that a GGUF file has for what is part of a checkpoint's config."""
    names = {file: name for name, file in files.items()}
    tensors = read_gguf(next(iter(names))).tensors
    for key in "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight":
        if (tensor := tensors.get(key)) and 0 < tensor.size <= _MAX_ROPE_BYTES:
            with tensor.path.open("r+b") as out:
                out.seek(tensor.offset)
                out.write(found.fetch_range(names[tensor.path], tensor.offset, tensor.size)[0])
