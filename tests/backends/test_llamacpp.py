"""llama.cpp's cache under pressure and on unusual models, and what it refuses at start-up."""

import random
from dataclasses import replace

import pytest
import torch

from llmbus.backends.choose import load_model
from llmbus.engine.jobs import Job
from llmbus.model_files.gguf import paths
from llmbus.protocol import StartupError
from llmbus.settings import Settings
from tests.backends.prepare import MODELS, TINY_MODELS
from tests.support import models

Q8 = MODELS / "smol-q8_0.gguf"


def load(path, **settings):
    return load_model(
        Settings(model=str(path), backend="llamacpp", **{"max_context": 256} | settings)
    )


def check(folder, job, outputs):
    """Against transformers, behind the job's own tokens: a wrong cache shows in every score."""
    tokens = [token for output in outputs for token in output.tokens]
    found = torch.tensor([score.logprob for output in outputs for score in output.scores])
    expected = models.reference_logprobs(models.reference(str(folder)), [*job.prompt, *tokens])
    assert len(tokens) == job.max_new_tokens
    torch.testing.assert_close(found, expected[-len(tokens) :], atol=0.05, rtol=0)
    return tokens


@pytest.mark.parametrize("kind", ["gemma3_text", "mamba"])
@pytest.mark.parametrize("crowded", [False, True])
def test_branching_conversations_stay_right(kind, crowded):
    """Crowded, requests are suspended, slots are emptied, and sliding windows lose their past."""
    pressure = {"cache_memory": 400_000, "time_slice": 1e-6} if crowded else {}
    backend = load(TINY_MODELS / f"{kind}.gguf", max_batch=4, **pressure).backend
    chance = random.Random(0)
    texts = [[chance.randrange(100, 110) for _ in range(60)]]
    for _ in range(4):
        jobs = []
        for text in chance.choices(texts, k=6):
            start = text[: chance.choice([len(text), chance.randrange(len(text))])]
            prompt = start + [chance.randrange(100, 110) for _ in range(chance.randint(1, 20))]
            jobs.append(Job(prompt, chance.randint(1, 24), logprobs=0))
        for job, outputs in zip(jobs, models.run_jobs(backend, jobs), strict=True):
            texts.append([*job.prompt, *check(TINY_MODELS / kind, job, outputs)])


def test_equal_replies_that_overfill_the_cache_all_finish():
    """The page table counts their pages once, while llama.cpp holds each of them."""
    backend = load(TINY_MODELS / "gemma3_text.gguf", cache_memory=400_000).backend
    job = Job([100, 101, 102], 80, logprobs=0)
    for outputs in models.run_jobs(backend, [replace(job) for _ in range(4)]):
        check(TINY_MODELS / "gemma3_text", job, outputs)


def test_the_next_turn_reuses_every_token():
    backend = load(Q8).backend
    first = Job(list(range(100, 121)), 5)
    [reply] = models.generate(backend, [first])
    [[output]] = models.run_jobs(backend, [Job([*first.prompt, *reply, 200], 1)])
    assert output.cached_tokens == 21 + 4  # the last token of a reply is never computed


def test_text_survives_a_round_trip():
    tokenizer = load(Q8).tokenizer
    text = " it 's so . naïve 東京 🙂<|im_end|>\n"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.special_tokens["<|im_end|>"] in tokenizer.eos_ids


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_context": 10_000}, "at most 8192"),
        ({"cache_memory": 10}, "--cache-memory must be at least"),
        ({"device": "tpu"}, "give auto, cpu"),
        ({"device": "cpu", "gpu_layers": 2}, "needs a GPU"),
        ({"adapter": (str(MODELS / "lora/adapter_config.json"),)}, "not a GGUF file"),
        ({"adapter": (str(Q8),)}, "cannot load adapter"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(StartupError, match=message):
        load(Q8, **settings)


@pytest.mark.parametrize("length", [0, 3, 100, 100_000, 3_000_000])
def test_a_cut_off_file_is_explained(tmp_path, length):
    with Q8.open("rb") as file:
        (tmp_path / "cut.gguf").write_bytes(file.read(length))
    with pytest.raises(StartupError, match=r"cut\.gguf") as refusal:
        load(tmp_path / "cut.gguf")
    assert "no reason" not in str(refusal.value)


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(StartupError, match="there is no file"):
        load("models/missing.gguf")


def test_a_folder_is_searched():
    assert paths.find_gguf(f"{MODELS}:Q8_0") == Q8
    assert paths.find_gguf(str(MODELS / "lora")) == MODELS / "lora/adapter.gguf"
