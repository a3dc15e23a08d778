"""Packed weights on disk: made once, shared, bounded, and never trusted."""

import errno
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from llmbus.backends.native import packing
from llmbus.model_files import disk_cache
from llmbus.model_files.disk_cache import DiskCache
from tests.support.adapters import TEXT, assert_matches, save_adapter
from tests.support.models import load, logprobs, reference, save_tiny


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(folder, monkeypatch):
    """Loads a model. Returns its scores, and whether it had to pack."""
    calls, pack = [], packing.pack
    monkeypatch.setattr(packing, "pack", lambda rows: calls.append(1) or pack(rows))

    def start(model, **settings):
        calls.clear()
        loaded = load(model, **{"weight_cache": str(folder), "device": "cpu"} | settings)
        return logprobs(loaded.backend, TEXT).tolist(), bool(calls)

    return start


def largest(folder):
    return max(folder.glob("*.packed"), key=lambda file: file.stat().st_size)


def test_a_second_start_packs_nothing_and_each_format_has_its_own_file(tiny, start):
    first = {bits: start(tiny, bits=bits) for bits in (None, 4, 8)}
    for bits, (scores, packed) in first.items():
        assert packed
        assert start(tiny, bits=bits) == (scores, False)
        assert start(tiny, bits=bits, no_weight_cache=True) == (scores, True)


def test_a_second_start_maps_the_file_and_imports_no_transformers(tiny, folder, start):
    start(tiny)
    program = f"""
import sys
from llmbus.backends.choose import load_model
from llmbus.settings import Settings
model = load_model(Settings(model={tiny!r}, weight_cache={str(folder)!r}, device="cpu"))
print("transformers" in sys.modules, open("/proc/self/maps").read())
"""
    imported, *maps = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert imported == "False"
    assert maps[maps.index(str(largest(folder))) - 4] == "r--s"  # shared with other processes


DAMAGE = {
    "emptied": lambda content: b"",
    "cut off": lambda content: content[:-4096],
    "one bit": lambda content: content[:500] + bytes([content[500] ^ 1]) + content[501:],
    "zeros": lambda content: bytes(len(content)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_made_again(tiny, folder, start, damage):
    scores, _ = start(tiny)
    for file in folder.glob("*.packed"):
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(DAMAGE[damage](content))
    assert start(tiny) == (scores, True)
    assert start(tiny) == (scores, False)


def test_new_weights_under_the_old_name_and_date_replace_the_file(tmp_path, folder, start):
    model = Path(save_tiny(tmp_path / "model"))
    other = save_tiny(tmp_path / "other", initializer_range=0.1)
    start(model)
    before = (model / "model.safetensors").stat()
    shutil.copyfile(f"{other}/model.safetensors", model / "model.safetensors")
    os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    (model / "chat_template.jinja").write_text("another")
    loaded = load(model, weight_cache=str(folder))
    assert_matches(loaded, None, reference(other))
    assert loaded.tokenizer.chat_template == "another"
    assert len(list(folder.glob("*.packed"))) == 2  # weights and tokenizer


def test_a_new_template_or_a_trainers_checkpoint_repacks_nothing(tmp_path, folder, start):
    model = save_tiny(tmp_path / "model")
    start(model)
    save_tiny(tmp_path / "model/checkpoint-100")
    (tmp_path / "model/chat_template.jinja").write_text("new")
    assert not start(model)[1]
    assert load(model, weight_cache=str(folder)).tokenizer.chat_template == "new"


def test_a_merged_adapter_is_part_of_what_is_kept(tiny, tmp_path, folder):
    for seed in 1, 2:
        expected = save_adapter(tmp_path / "a", tiny, seed=seed)
        model = load(tiny, adapter=(f"{tmp_path}/a",), weight_cache=str(folder))
        assert_matches(model, None, expected)
    assert_matches(load(tiny, weight_cache=str(folder)), None, reference(tiny))


def test_without_room_or_rights_it_serves_from_memory(tiny, tmp_path, folder, start, caplog):
    scores, _ = start(tiny, no_weight_cache=True)
    (tmp_path / "file").touch()  # since root may write to any folder
    assert start(tiny, weight_cache=f"{tmp_path}/file/cache") == (scores, True)
    assert start(tiny, weight_cache_size=100) == (scores, True)
    assert "over its limit" in caplog.text and "--weight-cache-size" in caplog.text
    assert not list(folder.glob("*.pack*"))


def put(cache, name, size):
    return cache.put(name, "1", size, [memoryview(name.encode() * size)])


def test_the_file_unused_longest_makes_way_and_stays_readable_where_it_is_mapped(folder):
    cache = DiskCache(folder, limit=2500)
    put(cache, "a", 1000)
    mapped = put(cache, "b", 1000)
    (folder / "notes.txt").write_text(5000 * "x")
    for file in folder.glob("*.packed"):
        os.utime(file, (1, 1))
    assert cache.get("a", "1")
    put(cache, "c", 1000)
    assert [bool(cache.get(name, "1")) for name in "abc"] == [True, False, True]
    assert mapped == 1000 * b"b" and (folder / "notes.txt").exists()


def test_a_write_that_fails_or_is_killed_leaves_nothing(folder):
    def filling():
        yield memoryview(b"some")
        raise OSError(errno.ENOSPC, "No space left on device")

    folder.mkdir()
    (folder / "killed.packing").write_text("half")
    assert DiskCache(folder, 1000).put("a", "1", 8, filling()) is None
    assert not list(folder.glob("*.pack*"))


def test_the_disk_is_never_filled(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SPARE_DISK", 1 << 60)
    assert put(DiskCache(folder, 1000), "a", 10) is None


def test_a_slow_file_holds_up_no_other_and_counts_against_the_limit(folder):
    cache, meanwhile = DiskCache(folder, limit=2500), []

    def slow():
        yield memoryview(500 * b"a")
        with ThreadPoolExecutor(1) as other:
            meanwhile.extend(other.map(partial(put, cache), "bc", [1000, 2000], timeout=60))
        yield memoryview(500 * b"a")

    assert cache.put("a", "1", 1000, slow()) == 1000 * b"a"
    assert meanwhile == [1000 * b"b", None]


def test_each_thread_packs_whole_slices_by_itself(tiny, start, monkeypatch):
    scores, _ = start(tiny, bits=4, threads=1, no_weight_cache=True)
    teams, pack = set(), packing.pack
    monkeypatch.setattr(packing, "pack", lambda x: teams.add(torch.get_num_threads()) or pack(x))
    monkeypatch.setattr(
        packing.PackingProgress, "advance", lambda *_: teams.add(torch.get_num_threads())
    )
    assert start(tiny, bits=4, threads=2, no_weight_cache=True) == (scores, True)
    assert teams == {1}
    with ThreadPoolExecutor(1) as later:  # as the model's thread is
        assert later.submit(torch.get_num_threads).result() == 2


def test_packing_shows_a_bar_at_a_terminal_only(tiny, start, monkeypatch, capsys):
    start(tiny, no_weight_cache=True)
    assert "packing weights" not in capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    start(tiny)
    assert re.search("packing weights.*━.*100%", capsys.readouterr().err)
    start(tiny)
    assert "packing weights" not in capsys.readouterr().err


def test_of_workers_that_start_at_once_one_packs(folder):
    made, together = [], threading.Barrier(4)
    content = torch.arange(1 << 20).numpy().tobytes()

    def parts():
        made.append(1)
        yield from (memoryview(content[i : i + 70_000]) for i in range(0, len(content), 70_000))

    def worker(_):
        together.wait()
        return DiskCache(folder, 1 << 30).put("a", "1", len(content), parts())

    with ThreadPoolExecutor(4) as pool:
        assert all(found == content for found in pool.map(worker, range(4)))
    assert made == [1]
