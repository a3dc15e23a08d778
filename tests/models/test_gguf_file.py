"""The GGUF header reader, against the `gguf` package and against damage."""

import random
import struct

import gguf
import numpy as np
import pytest

from llmbus.model_files.gguf import file
from llmbus.model_files.gguf.file import read_gguf
from llmbus.protocol import StartupError

Type = gguf.GGMLQuantizationType
STORED_TYPES = [
    kind for kind in Type if kind not in (Type.Q8_1, Type.Q8_K)
]  # those are activations'
VALUES = {
    "uint8": 255,
    "int8": -128,
    "uint16": 65535,
    "int16": -2,
    "uint32": 2**32 - 1,
    "int32": -3,
    "uint64": 2**64 - 1,
    "int64": -(2**63),
    "float32": 0.25,
    "float64": 0.1,
    "bool": True,
    "string": "naïve 語",
    "array": [["a", "", "é"], ["b"]],
}


def write(path, kinds=(Type.F32, Type.Q8_0, Type.Q4_K), alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, value in VALUES.items():
        getattr(writer, f"add_{name}")(f"test.{name}", value)
    writer.add_array("test.numbers", [1, -2, 3])
    for kind in kinds:
        shape = gguf.quant_shape_to_byte_shape((3, 512), kind)
        data = np.random.default_rng(kind).integers(256, size=shape, dtype=np.uint8)
        writer.add_tensor(kind.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def content(tensor):
    return tensor.path.read_bytes()[tensor.offset : tensor.offset + tensor.size]


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(*, keys=(), tensors=(), version=3):
    start = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    return start + b"".join([*keys, *tensors]) + bytes(4096)


def key(name, layout, *values):
    return string(name) + struct.pack("<" + layout, *values)


def tensor(name, shape, kind=Type.F32, offset=0):
    return key(name, f"I{len(shape)}QIQ", len(shape), *reversed(shape), kind, offset)


@pytest.mark.parametrize("alignment", [None, 256])
def test_it_reads_what_the_gguf_package_reads(tmp_path, alignment):
    path = write(tmp_path / "m.gguf", STORED_TYPES, alignment)
    found = read_gguf(path)
    assert found.paths == [path]
    assert {name: found.metadata[f"test.{name}"] for name in VALUES} == VALUES
    assert found.metadata["test.numbers"] == [1, -2, 3]
    assert len(found.tensors) == len(STORED_TYPES)
    for expected in gguf.GGUFReader(path).tensors:
        ours = found.tensors[expected.name]
        assert (ours.type, ours.shape) == (expected.tensor_type.name, (3, 512))
        assert content(ours) == expected.data.tobytes()


def test_an_unknown_type_is_named_by_its_id(tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(header(tensors=[tensor(b"t", (2, 7), kind=99)]))
    assert read_gguf(path).tensors["t"].type == "type 99"


@pytest.fixture
def parts(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=1)
    return sorted(tmp_path.glob("m-*-of-00003.gguf"))


@pytest.mark.parametrize("named", range(3))
def test_any_part_gives_the_whole(tmp_path, parts, named):
    whole, split = read_gguf(write(tmp_path / "whole.gguf")), read_gguf(parts[named])
    assert split.paths == parts
    assert whole.metadata.items() <= split.metadata.items()
    assert list(map(content, split.tensors.values())) == list(map(content, whole.tensors.values()))


def test_parts_that_do_not_make_a_whole(tmp_path, parts):
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(StartupError, match=r"00003-of-00003\.gguf is not part 3"):
        read_gguf(parts[0])
    write(tmp_path / "n.gguf", STORED_TYPES[-6:], split_max_tensors=2)
    (tmp_path / "n-00003-of-00003.gguf").replace(parts[2])
    with pytest.raises(StartupError, match="do not hold the tensors"):
        read_gguf(parts[0])
    parts[1].unlink()
    with pytest.raises(StartupError, match=r"lacks its part m-00002-of-00003\.gguf"):
        read_gguf(parts[0])
    with pytest.raises(StartupError, match="one of 3 parts, but is not named so"):
        read_gguf(parts[0].rename(tmp_path / "renamed.gguf"))


DAMAGE = {
    "is empty": b"",
    "not a GGUF file": b"PK\3\4" + bytes(99),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "web page": b"\n<!doctype html><html>",
    "version 1 ": header(version=1),
    "big-endian": header(version=3 << 24),
    "cut off inside": b"GGUF\3\0\0\0",
    "keys or tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0),
    "128 MiB": header(keys=[key(b"k", "IQ", 8, 2**64 - 1)]),
    "items": header(keys=[key(b"k", "IIQ", 9, 0, 2**62)]),
    "arrays or": header(keys=[key(b"k", "IIQ", 9, 9, 2**16) + bytes(12 << 16)]),
    "nest": header(keys=[key(b"k", "I" + "IQ" * 2000, 9, *[9, 1] * 2000)]),
    "unknown type 13": header(keys=[key(b"k", "I", 13)]),
    "key 'k' twice": header(keys=[key(b"k", "IB", 0, 0)] * 2),
    "power of two": header(keys=[key(b"general.alignment", "II", 4, 0)]),
    "dimensions": header(tensors=[tensor(b"t", (1,) * 5)]),
    "'t' is empty": header(tensors=[tensor(b"t", (0, 2**63))]),
    "'t' twice": header(tensors=[tensor(b"t", (8,)), tensor(b"t", (8,), offset=32)]),
    "whole blocks of Q4_K": header(tensors=[tensor(b"t", (2, 128), Type.Q4_K)]),
    "misaligned": header(tensors=[tensor(b"t", (8,), offset=4)]),
    "overlaps": header(tensors=[tensor(b"t", (9,)), tensor(b"u", (8,), offset=32)]),
    "cut off: its tensors": header(tensors=[tensor(b"t", (2**62, 2**62))]),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_with_the_file_and_a_cure(tmp_path, cause):
    (path := tmp_path / "m.gguf").write_bytes(DAMAGE[cause])
    with pytest.raises(StartupError) as raised:
        read_gguf(path)
    problem = str(raised.value)
    assert problem.startswith(str(path)) and "; " in problem
    assert cause in problem.removeprefix(str(path))


def test_a_header_has_a_limit_whatever_the_file_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "MAX_HEADER_BYTES", 100)
    with pytest.raises(StartupError, match="header claims more"):
        read_gguf(write(tmp_path / "m.gguf"))


def test_a_missing_file(tmp_path):
    with pytest.raises(StartupError, match="No such file"):
        read_gguf(tmp_path / "m.gguf")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = write(tmp_path / "m.gguf")
    data, tensors = path.read_bytes(), list(read_gguf(path).tensors.values())
    for length in [*range(tensors[0].offset + 1), tensors[-1].offset + tensors[-1].size - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(StartupError):
            read_gguf(path)


def test_changed_bytes_give_an_error_or_tensors_inside_the_file(parts):
    path, dice, refused = parts[0], random.Random(0), 0
    data, header_bytes = path.read_bytes(), read_gguf(path).tensors["F32"].offset
    for trial in range(4 * header_bytes):
        changed = bytearray(data)
        changed[trial % header_bytes] ^= dice.choice([1 << dice.randrange(8), dice.randrange(256)])
        for _ in range(trial // header_bytes):
            changed[dice.randrange(header_bytes)] = dice.choice([0, 9, 255])
        path.write_bytes(changed)
        try:
            tensors = read_gguf(path).tensors.values()
        except StartupError:
            refused += 1
        else:
            assert all(len(content(tensor)) == tensor.size for tensor in tensors)
    assert 0 < refused < 4 * header_bytes
