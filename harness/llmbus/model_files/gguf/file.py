"""Parses a GGUF file's header: its metadata, and where its tensors lie.

The file is untrusted, so every count, length and offset is checked before it is used.
"""

import math
import mmap
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmbus.model_files.gguf.paths import part_names
from llmbus.protocol import LoadError
from llmbus.protocol.values import shorten

# Each limit is several times what the largest models need.
MAX_HEADER_BYTES = 128 << 20
MAX_ARRAY_ITEMS = 1 << 23  # in all of a header's arrays together
MAX_ENTRIES = 1 << 16  # of keys, of tensors, and of arrays
MAX_NESTING = 4
MAX_DIMENSIONS = 4

_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_AGAIN = "download or convert it again"

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by id, as `struct` codes
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

# For each type id: ggml's name, the weights in a block, and the bytes of a block.
_TENSOR_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
}


@dataclass(frozen=True)
class GgufTensor:
    """Where one tensor lies in a GGUF file, and its type by ggml's name."""

    type: str
    shape: tuple[int, ...]  # rows first, as in torch
    path: Path
    offset: int  # from the start of its file
    size: int  # in bytes; 0 if the type is unknown


@dataclass(frozen=True)
class Gguf:
    """The parsed header of a GGUF file, or of all the parts of a split one."""

    paths: Sequence[Path]
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]


class _HeaderCutOff(LoadError):
    """A file ends before its header does."""


def read_gguf(path: Path) -> Gguf:
    """Reads the header of a whole file, or of a split model given any one of its parts."""
    named = _read_file(path)
    count = named.metadata.get("split.count", 1)
    if count in (0, 1):  # merging the parts leaves 0
        return named
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count or path not in paths:
        raise LoadError(
            f"{path} is one of {shorten(repr(count))} parts, but is not named so; "
            "give the parts their names back, such as NAME-00001-of-00003.gguf"
        )
    if missing := [part for part in paths if not part.is_file()]:
        raise LoadError(f"{path} lacks its part {missing[0].name}; put all in one folder")

    metadata: Mapping[str, Any] = {}
    tensors: dict[str, GgufTensor] = {}
    for number, part_path in enumerate(paths):
        part = named if part_path == path else _read_file(part_path)
        metadata = metadata or part.metadata
        in_place = part.metadata.get("split.no") == number
        if (
            not in_place
            or part.metadata.get("split.count") != count
            or tensors.keys() & part.tensors
        ):
            raise LoadError(f"{part_path} is not part {number + 1} of this model; {_AGAIN}")
        tensors |= part.tensors
    if len(tensors) != metadata.get("split.tensors.count"):
        raise LoadError(f"the parts of {path} do not hold the tensors that it counts; {_AGAIN}")
    return Gguf(paths, metadata, tensors)


def has_whole_header(start: Path) -> bool:
    """Returns whether the start of a file is long enough to parse, or to tell what is wrong."""
    try:
        _read_file(start)
    except LoadError as error:
        return not isinstance(error, _HeaderCutOff)
    return True


def may_have_key(path: Path, key: str) -> bool:
    """Searches the header's bytes for a key without parsing them. Only False is certain."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(key.encode(), 0, MAX_HEADER_BYTES) >= 0


def _read_file(path: Path) -> Gguf:
    try:
        check_magic(path)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _HeaderParser(path, data).read()
    except OSError as error:
        cure = "check its path and permissions"
        raise LoadError(f"cannot read {path}: {error.strerror}; {cure}") from None


def check_magic(path: Path) -> None:
    """Raises LoadError, and says what the file is instead, unless it begins as GGUF."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"GGUF"):
        return
    if start.startswith(b"version https://git-lfs"):
        raise LoadError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if start.lstrip().startswith(b"<"):
        cure = "download the file itself: on the hub, its address has /resolve/ for /blob/"
        raise LoadError(f"{path} is a web page, not a GGUF file; {cure}")
    raise LoadError(f"{path} is {'not a GGUF file' if start else 'empty'}; {_AGAIN}")


class _HeaderParser:
    """Parses one file's header from start to end, within the limits above."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._at = len(b"GGUF")
        self._end = min(len(data), MAX_HEADER_BYTES)
        self._items_left = MAX_ARRAY_ITEMS
        self._arrays_left = MAX_ENTRIES

    def read(self) -> Gguf:
        self._check_version()
        tensor_count, key_count = self._numbers("Q", 2)
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._damaged(f"it counts more than {MAX_ENTRIES:,} keys or tensors")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._string()
            if key in metadata:
                raise self._damaged(f"it has the key {shorten(key)!r} twice")
            [metadata[key]] = self._values(self._number("I"), 1, depth=0)
        tensors = self._tensors(tensor_count, metadata.get("general.alignment", _DEFAULT_ALIGNMENT))
        return Gguf([self._path], metadata, tensors)

    def _check_version(self) -> None:
        version = self._number("I")
        if version in (known << 24 for known in _VERSIONS):
            raise LoadError(f"{self._path} is big-endian; use the little-endian file")
        if version not in _VERSIONS:
            problem = f"is in version {version} of GGUF, and llmbus reads 2 and 3"
            raise LoadError(f"{self._path} {problem}; {_AGAIN}")

    def _tensors(self, count: int, alignment: Any) -> dict[str, GgufTensor]:
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("its alignment is not a power of two")
        entries = [self._tensor_entry() for _ in range(count)]
        start = free = self._at + -self._at % alignment
        tensors: dict[str, GgufTensor] = {}
        for offset, name, type_id, shape in sorted(entries):
            label = f"tensor {shorten(name)!r}"
            kind, block, block_bytes = _TENSOR_TYPES.get(type_id, (f"type {type_id}", 1, 0))
            if name in tensors:
                raise self._damaged(f"it has {label} twice")
            if 0 in shape:
                raise self._damaged(f"{label} is empty")
            if shape[-1] % block:
                raise self._damaged(f"the rows of {label} are not whole blocks of {kind}")
            if offset % alignment:
                raise self._damaged(f"{label} is misaligned")
            if start + offset < free:
                raise self._damaged(f"{label} overlaps another")
            size = math.prod(shape) // block * block_bytes
            tensors[name] = GgufTensor(kind, shape, self._path, start + offset, size)
            free = start + offset + size
        if tensors and free > len(self._data):
            problem = f"its tensors need {free:,} bytes, and it has {len(self._data):,}"
            raise LoadError(f"{self._path} is cut off: {problem}; {_AGAIN}")
        return tensors

    def _tensor_entry(self) -> tuple[int, str, int, tuple[int, ...]]:
        name, dimensions = self._string(), self._number("I")
        if dimensions > MAX_DIMENSIONS:
            raise self._damaged(f"tensor {shorten(name)!r} has over {MAX_DIMENSIONS} dimensions")
        shape = tuple(reversed(self._numbers("Q", dimensions))) or (1,)
        type_id, offset = self._number("I"), self._number("Q")
        return offset, name, type_id, shape

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        if kind in _NUMBERS:
            return self._numbers(_NUMBERS[kind], count)
        if kind == _STRING:
            # A token that is not UTF-8 must not pass for another; other text need only be readable.
            return self._strings(count, "surrogateescape" if depth else "replace")
        if kind == _ARRAY:
            return [self._array(depth + 1) for _ in range(count)]
        raise self._damaged(f"it has a value of the unknown type {kind}")

    def _array(self, depth: int) -> list[Any]:
        kind, count = self._number("I"), self._number("Q")
        self._items_left -= count
        self._arrays_left -= 1
        if depth > MAX_NESTING:
            raise self._damaged(f"its arrays nest more than {MAX_NESTING} deep")
        if self._items_left < 0 or self._arrays_left < 0:
            most = f"{MAX_ENTRIES:,} arrays or {MAX_ARRAY_ITEMS:,} items"
            raise self._damaged(f"it counts more than {most}")
        return self._values(kind, count, depth)

    def _strings(self, count: int, errors: str) -> list[str]:
        # Nearly all of the time goes here, so the loop calls no method of ours.
        data, at, end, strings = self._data, self._at, self._end, []
        for _ in range(count):
            start = at + _LENGTH.size
            if start > end:
                raise self._overrun(start)
            at = start + _LENGTH.unpack_from(data, at)[0]
            if at > end:
                raise self._overrun(at)
            strings.append(data[start:at].decode(errors=errors))
        self._at = at
        return strings

    def _string(self) -> str:
        return self._strings(1, "replace")[0]

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        start, self._at = self._at, self._at + struct.calcsize(layout)
        if self._at > self._end:
            raise self._overrun(self._at)
        return list(struct.unpack_from(layout, self._data, start))

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _overrun(self, wanted: int) -> LoadError:
        if wanted > MAX_HEADER_BYTES:
            return self._damaged(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        return _HeaderCutOff(f"{self._path} is cut off inside its header; {_AGAIN}")

    def _damaged(self, cause: str) -> LoadError:
        return LoadError(f"{self._path} is damaged: {cause}; {_AGAIN}")
