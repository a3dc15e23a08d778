"""Qwen3.5's MTP layer drafts what plain torch does, whatever the cache did, and changes no text."""

import logging
import random
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_models import save_made_up_tokenizer
from llmbus.backends.native.mtp.head import BAND, shortlist
from llmbus.engine.jobs import Job, Sampling
from llmbus.engine.mtp_pacing import Acceptance
from llmbus.grammars.trial_process import to_grammar
from tests.engine.test_running_ahead import random_job, run_with_mishaps
from tests.support.adapters import adapter_named, save_adapter, tokens_of
from tests.support.families import extended_except, save_family
from tests.support.models import generate, load, run_jobs
from tests.support.mtp import (
    ForcedAcceptance,
    ReferenceMtp,
    add_mtp,
    load_drafting,
    save_dense_gguf,
)
from tests.support.stand_in import StandIn
from tests.support.vision_grids import WIDE, jobs_for, save_qwen

SAMPLED = Sampling(temperature=2, seed=3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(name, **sizes):
        return add_mtp(save_family(tmp_path_factory.mktemp("mtp"), name, **sizes))

    return cache(save)


@pytest.fixture(scope="module")
def folder(saved):
    return saved("qwen3.5", linear_num_value_heads=2, hidden_size=64, intermediate_size=96)


class Pair:
    """A model without drafts, and with those of its MTP layer at a forced rate of acceptance."""

    def __init__(self, folder, model=None, **flags):
        self.plain = load(model or folder, no_speculation=True, **flags)
        self.drafting = load_drafting(model or folder, **flags)
        self.forcing = ForcedAcceptance(self.drafting.backend)
        self.reference = ReferenceMtp(folder)

    def run(self, jobs, plain_jobs=None):
        """Checks the replies, and returns the outputs with drafts."""
        expected = run_jobs(self.plain.backend, plain_jobs or jobs)
        self.forcing.expect(jobs, [[t for out in each for t in out.tokens] for each in expected])
        found = run_jobs(self.drafting.backend, jobs)
        for ours, theirs in zip(found, expected, strict=True):
            assert [t for out in ours for t in out.tokens] == [out.tokens[0] for out in theirs]
            assert ours[-1].finish == theirs[-1].finish
            logprobs = [score.logprob for out in theirs for score in out.scores]
            assert [s.logprob for o in ours for s in o.scores] == pytest.approx(logprobs, abs=1e-4)
        return found

    def check(self, jobs, plain_jobs=None, **options):
        """Checks the layer's own drafts too."""
        found = self.run(jobs, plain_jobs)
        for job in jobs:
            text, drafts = self.forcing.texts[job], self.forcing.drafts[job]
            self.reference.assert_drafts(text, drafts, **options)
        return found


@pytest.mark.parametrize(
    ("name", "kernels"),
    extended_except(
        [(name, "auto") for name in ("qwen3.5", "qwen3.5-moe", "qwen3.5-vl", "qwen3-next")]
        + [("qwen3.5-moe", "torch")],
        ("qwen3.5-moe", "auto"),
    ),
)
def test_drafts_are_those_of_plain_torch_and_save_steps(saved, name, kernels):
    pair = Pair(saved(name), kernels=kernels)
    [outputs] = pair.check([job := Job(tokens_of(21), 40, sampling=SAMPLED)])
    assert len(outputs) < 28
    assert max(len(draft) for _, draft in pair.forcing.drafts[job]) > 2
    pair.check([Job(tokens_of(n), 20, sampling=SAMPLED) for n in (1, 14)])


def test_a_gguf_file_drafts_as_its_checkpoint(folder, tmp_path):
    pair = Pair(folder, save_dense_gguf(tmp_path / "m.gguf", folder))
    pair.check([Job(tokens_of(21), 20, sampling=SAMPLED)])


@pytest.mark.extended
def test_quantized_layers_change_no_token(folder, tmp_path):
    file = save_dense_gguf(tmp_path / "m.gguf", folder, lambda name: "Q8_0")
    for pair in Pair(folder, file, torch_dtype=None), Pair(folder, bits=4):
        [outputs] = pair.run([Job(tokens_of(21), 40, sampling=SAMPLED)])
        assert len(outputs) < 28


@pytest.mark.extended
def test_a_layer_with_stacked_experts(saved, tmp_path):
    shutil.copytree(folder := saved("qwen3.5-moe"), tmp_path, dirs_exist_ok=True)
    weights, experts = load_file(f"{folder}/model.safetensors"), "mtp.layers.0.mlp.experts"
    gate, up, down = (
        torch.stack([weights.pop(f"{experts}.{e}.{part}_proj.weight") for e in range(6)])
        for part in ("gate", "up", "down")
    )
    weights |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    save_file(weights, tmp_path / "model.safetensors")
    Pair(folder, tmp_path).check([Job(tokens_of(9), 12, sampling=SAMPLED)])


def test_the_layers_cache_serves_cached_prefixes_forks_and_takeovers(folder):
    pair, first = Pair(folder), Job(tokens_of(37), 20, sampling=SAMPLED)
    pair.check([first])
    text = pair.forcing.texts[first]
    [outputs] = pair.check([Job([*text[:35], 7, 8], 12, sampling=SAMPLED)])
    assert outputs[0].cached_tokens == 32
    pair.check([replace(first, generated=text[37:50], max_new_tokens=7)])

    [[beam]] = generate(pair.drafting.backend, [Job(tokens_of(25), 1, branches=2)])
    [outputs] = pair.check([Job([*tokens_of(25), beam], 12, sampling=SAMPLED)])
    assert outputs[0].cached_tokens == 25


def test_drafts_go_on_after_preemption_and_after_a_busy_batch(folder):
    pair = Pair(folder, max_batch=2, time_slice=1e-9)
    pair.check([Job(tokens_of(n), 20 * n, sampling=SAMPLED) for n in (1, 2)])
    jobs = [Job(tokens_of(n), n, sampling=SAMPLED) for n in (5, 9, 30)]
    pair.run(jobs)
    pair.reference.assert_drafts(pair.forcing.texts[jobs[2]], pair.forcing.drafts[jobs[2]])

    pair = Pair(folder)
    busy = [Job(tokens_of(n), 30 + n, sampling=SAMPLED) for n in (5, 6, 7, 8, 30)]
    pair.run(busy)
    drafts = pair.forcing.drafts[busy[-1]]
    assert drafts[0][0] >= 30 + 35
    pair.reference.assert_drafts(pair.forcing.texts[busy[-1]], drafts)


def test_drafts_pause_while_they_miss_and_come_back(folder):
    pair = Pair(folder)
    pair.forcing.rate = 0
    pair.check([job := Job(tokens_of(5), 150, sampling=SAMPLED)])
    assert sum(known > 60 for known, _ in pair.forcing.drafts[job]) <= 1
    pair.forcing.rate = 1
    [outputs] = pair.run([Job(tokens_of(6), 220, sampling=SAMPLED)])
    assert len(outputs[-2].tokens) == 5


def test_penalties_stops_and_constraints_change_nothing(folder):
    pair = Pair(folder)
    sampling = Sampling(0.8, top_k=20, repetition_penalty=1.3, frequency_penalty=0.5, seed=1)
    pair.run([job := Job(tokens_of(9), 30, sampling=sampling, logprobs=2)])
    for stop in pair.forcing.texts[job][20:24]:
        [outputs] = pair.run([replace(job, stop_ids=frozenset({stop}))])
        assert outputs[-1].finish == "stop"
    grammar = pair.plain.compile("regex", to_grammar("regex", "([a-z]{6} and ){4}"))
    pair.check([replace(job, constraint=grammar, max_new_tokens=40)])


@pytest.mark.extended
def test_the_layer_reads_an_adapters_hidden_states(folder, tmp_path):
    trained = save_adapter(tmp_path / "own", folder)
    pair = Pair(folder, adapter_dir=str(tmp_path))
    plain, drafting = (
        [
            Job(tokens_of(20), 20, sampling=SAMPLED, adapter=a)
            for a in (adapter_named(m, "own"), None)
        ]
        for m in (pair.plain, pair.drafting)
    )
    pair.run(drafting, plain)
    references = ReferenceMtp(folder, trained.get_base_model()), pair.reference
    for job, reference in zip(drafting, references, strict=True):
        reference.assert_drafts(pair.forcing.texts[job], pair.forcing.drafts[job])


@pytest.mark.extended
def test_the_layer_reads_an_images_embeddings_and_positions(tmp_path):
    tiny = save_qwen(tmp_path, "qwen3_5")
    pair = Pair(add_mtp(tiny.folder))
    jobs = [jobs_for(model, tiny, WIDE, 1)[1]([], 16) for model in (pair.drafting, pair.plain)]
    pair.run(jobs[:1], jobs[1:])
    text = pair.forcing.texts[jobs[0]]
    inputs = tiny.processor.image_processor(images=[WIDE], return_tensors="pt")
    kinds = torch.tensor([text]).eq(tiny.processor.image_token_id).int()
    drafts = pair.forcing.drafts[jobs[0]]
    pair.reference.assert_drafts(text, drafts, mm_token_type_ids=kinds, **inputs)


@pytest.mark.extended
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_a_gpu_waits_twice_for_a_draft_and_runs_ahead_in_a_pause(saved, kernels):
    folder = saved("qwen3.5", num_hidden_layers=2, full_attention_interval=2)
    job = Job(tokens_of(3), 22 if kernels == "torch" else 7, sampling=Sampling(logit_bias={3: 1}))
    [reply], reference = generate(load(folder).backend, [job]), ReferenceMtp(folder)
    with StandIn() as gpus:
        flags = {"device": "cuda:0", "kernels": kernels, "cache_memory": 1 << 20}
        backend = load_drafting(folder, **flags).backend
        forcing = ForcedAcceptance(backend, rate=1)
        forcing.expect([job], [reply])
        backend.add(job)
        tokens, syncs = [*backend.step()[0].tokens], gpus.syncs
        tokens += backend.step()[0].tokens
        assert len(tokens) == 6 and (gpus.syncs == syncs + 2 or gpus.captures)
        backend.scheduler.running[0].acceptance = Acceptance(rate=0, pause=6, tried_at=9)
        queued = []
        while backend.scheduler.sequences:
            tokens += [token for output in backend.step() for token in output.tokens]
            queued.append(gpus.queued_at_sync)
    assert tokens == reply
    assert kernels == "triton" or (any(queued) and len(forcing.drafts[job]) > 1)
    reference.assert_drafts(forcing.texts[job], forcing.drafts[job])


@pytest.mark.extended
def test_running_ahead_through_mishaps_changes_no_token_and_no_draft(folder, monkeypatch):
    pair, chance = Pair(folder, max_batch=3), random.Random(0)
    jobs = [job for _ in range(40) if (job := random_job(chance)).max_new_tokens]
    replies = generate(pair.plain.backend, jobs)
    pair.forcing.expect(jobs, replies)
    monkeypatch.setattr("llmbus.execution.step_loop._is_asynchronous", lambda _: True)
    found = run_with_mishaps(pair.drafting.backend, jobs, chance)
    assert [[t for out in each for t in out.tokens] for each in found] == replies
    drafted = [job for job in jobs if pair.forcing.drafts[job]]
    assert len(drafted) > 1
    for job in drafted:
        pair.reference.assert_drafts(pair.forcing.texts[job], pair.forcing.drafts[job])


def test_a_large_vocabulary_is_drafted_from_each_texts_shortlist(saved, monkeypatch):
    monkeypatch.setattr("llmbus.backends.native.mtp.loading._FEWEST_BANDS", 3)
    monkeypatch.setattr("llmbus.backends.native.mtp.loading._HEAD_SHARE", 0)
    folder = saved("qwen3.5", vocab_size=8 * BAND)
    save_made_up_tokenizer(folder, 8 * BAND)
    pair = Pair(folder)
    jobs = [Job(tokens_of(length), 9, sampling=SAMPLED) for length in (5, 8)]
    jobs[1] = replace(jobs[1], prompt=[7 * BAND + n for n in range(30)])
    pair.run(jobs)
    for job in jobs:
        text = pair.forcing.texts[job]

        def allowed(known, text=text):
            return [t for t in range(8 * BAND) if t // BAND in set(shortlist(text[:known], 8, 3))]

        pair.reference.assert_drafts(text, pair.forcing.drafts[job], allowed)


def test_a_shortlist_follows_a_language_at_the_end_of_the_vocabulary():
    dice = random.Random(0)
    text = [dice.randrange(700 * BAND, 850 * BAND) for _ in range(60)]
    chosen = set(shortlist(text, 970, 240))
    assert len(chosen & set(range(700, 850))) > 130 and chosen >= set(range(20))
    assert set(shortlist([5, 900 * BAND], 970, 240)) >= {*range(200), 900}


def test_the_layer_stays_unloaded_when_it_is_off_or_unfit(folder, tmp_path, caplog):
    plain, drafting = (load(folder, no_speculation=off) for off in (True, False))
    assert plain.backend.mtp is None
    assert plain.facts["weight_bytes"] == drafting.facts["weight_bytes"] - drafting.backend.mtp.size

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    weights = load_file(f"{folder}/model.safetensors") | {"mtp.fc.weight": torch.ones(3, 3)}
    save_file(weights, tmp_path / "model.safetensors")
    with caplog.at_level(logging.INFO, "llmbus"):
        assert load(tmp_path).backend.mtp is None
    assert "mtp.fc.weight has the shape" in caplog.text


def test_a_layer_full_of_nan_changes_no_token(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    weights = load_file(f"{folder}/model.safetensors")
    weights["mtp.fc.weight"] = weights["mtp.fc.weight"] * torch.nan
    save_file(weights, tmp_path / "model.safetensors")
    jobs = [Job(tokens_of(5), 20, sampling=SAMPLED)]
    assert generate(load_drafting(tmp_path).backend, jobs) == generate(load(folder).backend, jobs)
