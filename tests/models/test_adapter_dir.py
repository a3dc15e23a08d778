"""`--adapter-dir`, which a running worker follows."""

import gc
import re
import shutil
import weakref

import peft
import pytest

from llmbus.engine.jobs import Job
from llmbus.model_files.adapters import registry
from llmbus.protocol import RequestError, StartupError
from tests.support.adapters import (
    TEXT,
    adapter_named,
    assert_matches,
    fresh,
    lora,
    save_adapter,
    tokens_of,
)
from tests.support.models import (
    DEVICE,
    generate,
    load,
    reference,
    reference_greedy,
    run_jobs,
    save_tiny,
)
from tests.support.workers import thread_worker


@pytest.fixture(params=["llama", "gpt2"])  # fused, and through PEFT
def base(request, tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), request.param)


def test_the_cache_is_keyed_by_an_adapters_content(base, tmp_path):
    expected = {
        "a": save_adapter(tmp_path / "a", base, noise=0.2),
        "b": save_adapter(tmp_path / "b", base, seed=2, noise=0.2),
        "base": reference(base),
    }
    model, prompt = load(base, adapter_dir=str(tmp_path)), tokens_of(100)
    cold = {name: reference_greedy(each, prompt, 8) for name, each in expected.items()}
    assert cold["a"] != cold["b"] != cold["base"] != cold["a"]

    def ask(name):
        [outputs] = run_jobs(model.backend, [Job(prompt, 8, adapter=adapter_named(model, name))])
        return [token for output in outputs for token in output.tokens], outputs[0].cached_tokens

    for cached in 0, 96:
        assert [ask(name) for name in cold] == [(cold[name], cached) for name in cold]
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    assert ask("a") == (cold["b"], 96)


def test_the_old_weights_serve_until_the_new_are_whole(base, tmp_path):
    served, incoming = tmp_path / "served/a", tmp_path / "incoming"
    old, new = save_adapter(served, base), save_adapter(incoming, base, lora(r=8), seed=2)
    model = load(base, adapter_dir=str(served.parent))
    assert_matches(model, "a", old)
    version = model.adapters.versions()["a"]
    assert re.fullmatch("[0-9a-f]{8}", version)

    config, weights = "adapter_config.json", "adapter_model.safetensors"
    content = (incoming / weights).read_bytes()
    for step, cause in (
        ((served / config).unlink, "lacks adapter_config.json"),
        (lambda: shutil.copy(incoming / config, served), "does not fit"),
        (lambda: (served / weights).write_bytes(content[: len(content) // 2]), "cut short"),
    ):
        step()
        assert_matches(model, "a", old)
        shown = model.adapters.versions()["a"]
        assert shown.startswith(f"{version} (its new files cannot be loaded: ") and cause in shown

    (served / weights).write_bytes(content)
    assert_matches(model, "a", new)
    assert re.fullmatch(f"(?!{version})[0-9a-f]{{8}}", model.adapters.versions()["a"])


def test_a_running_request_keeps_an_adapter_that_is_removed(base, tmp_path):
    first = save_adapter(tmp_path / "a", base)
    model = load(base, adapter_dir=str(tmp_path))
    job = Job(TEXT, 8, adapter=adapter_named(model, "a"))
    held = weakref.ref(job.adapter)
    shutil.rmtree(tmp_path / "a")
    assert model.adapters.names() == ["base"]
    assert generate(model.backend, [job]) == [reference_greedy(first, TEXT, 8)]

    del job
    gc.collect()
    assert held() is None
    assert_matches(model, "base", reference(base))
    second = save_adapter(tmp_path / "a", base, seed=2)
    assert_matches(model, "a", second)


def test_the_adapter_unused_longest_makes_way(base, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "MOST_LOADED", 2)
    expected = {name: save_adapter(tmp_path / name, base, seed=ord(name)) for name in "abc"}
    model = load(base, adapter_dir=str(tmp_path))
    held = {name: weakref.ref(adapter_named(model, name)) for name in "abac"}
    assert [name for name in "abc" if held[name]()] == ["a", "c"]
    for name in "abcabc":
        gc.collect()
        assert_matches(model, name, expected[name])


@pytest.mark.parametrize("beside_another", [False, True])
def test_an_adapter_that_peft_refuses_leaves_no_trace(tmp_path, beside_another):
    base = save_tiny(tmp_path / "base", "phi")
    good = save_adapter(tmp_path / "good", base, lora(target_modules=["q_proj"]))
    wider = save_tiny(tmp_path / "wider", "phi", intermediate_size=64)
    save_adapter(
        tmp_path / "bad", wider, lora(init_lora_weights=False, modules_to_save=["lm_head"])
    )
    model = load(base, adapter_dir=str(tmp_path))
    if beside_another:
        assert_matches(model, "good", good)
    for _ in range(2):
        with pytest.raises(RequestError, match=r"does not fit this model: .*size mismatch"):
            model.backend.add(Job(TEXT, 1, adapter=adapter_named(model, "bad")))
    assert_matches(model, None, reference(base))
    assert_matches(model, "good", good)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", lora(use_dora=True)),
        ("phi", lora(bias="all")),
        ("phi", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
    ],
)
def test_an_adapter_that_needs_another_path_must_be_named_at_start_up(tmp_path, family, config):
    base = save_tiny(tmp_path / "base", family)
    model = load(base, adapter_dir=str(tmp_path))
    save_adapter(tmp_path / "a", fresh(base), config)
    with pytest.raises(RequestError, match="names it in --adapter"):
        adapter_named(model, "a")


@pytest.mark.parametrize(
    "config",
    [lora(use_dora=True), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)],
)
def test_one_named_at_start_up_lets_others_of_its_kind_follow(tiny, tmp_path, config):
    save_adapter(tmp_path / "first", tiny, config)
    (tmp_path / "served").mkdir()
    model = load(tiny, adapter=(f"first={tmp_path}/first",), adapter_dir=f"{tmp_path}/served")
    expected = save_adapter(tmp_path / "served/next", tiny, config, seed=2, noise=0.3)
    job = Job(TEXT, 8, adapter=adapter_named(model, "next"))
    assert generate(model.backend, [job]) == [reference_greedy(expected, TEXT, 8)]


def test_the_folder_must_exist(tiny, tmp_path):
    with pytest.raises(StartupError, match="is not a folder"):
        load(tiny, adapter_dir=str(tmp_path / "absent"))


def test_through_redis(server, tiny, tmp_path):
    folder = tmp_path / "served"
    save_adapter(tmp_path / "outside", tiny)
    save_adapter(folder / ".copying", tiny, noise=0.3)
    flags = [tiny, "--device", DEVICE, "--torch-dtype", "fp32", "--adapter-dir", folder]
    with thread_worker(server.url, *flags, "--temperature", 0, "--max-new-tokens", 12) as bus:
        plain = bus.ask(text="Hi")["text"]
        for name in "new", ".copying", "../outside", str(tmp_path / "outside"), ".":
            assert bus.ask(text="Hi", adapter=name)["error"]["code"] == "bad_request"

        (folder / ".copying").rename(folder / "new")
        assert bus.ask(op="info")["info"]["adapters"] == ["base", "new"]
        replies = bus.ask_all([{"text": "Hi", "adapter": name} for name in ("new", "new", "base")])
        assert replies[0]["text"] == replies[1]["text"] != replies[2]["text"] == plain

        (folder / "new/adapter_model.safetensors").write_bytes(b"half")
        assert bus.ask(text="Hi", adapter="new")["text"] == replies[0]["text"]
        shutil.copytree(folder / "new", folder / "broken")
        assert "cut short" in bus.ask(text="Hi", adapter="broken")["error"]["message"]
        shutil.rmtree(folder / "new")
        assert "this worker has: base" in bus.ask(text="Hi", adapter="new")["error"]["message"]
        assert bus.ask(text="Hi")["text"] == plain
