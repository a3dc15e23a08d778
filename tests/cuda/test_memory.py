"""What attention and a whole step take of a GPU, and what that leaves for the cache."""

import logging
import weakref

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from llmbus.backends.transformers import own_cache
from llmbus.engine.jobs import Job
from llmbus.execution import kv_cache_memory
from llmbus.kernels import paged_attention
from llmbus.kernels.interface import ForwardBatch, SequenceChunk
from llmbus.kernels.paged_attention import GATHERED_COPIES, WORKING_BYTES, AttentionPlan, PagedCache
from tests.support.adapters import adapter_named, assert_matches, save_adapter, tokens_of
from tests.support.models import (
    generate,
    load,
    reference,
    reference_greedy,
    reference_logprobs,
    run_jobs,
    save_tiny,
)
from tests.support.stand_in import GIB

MIB = 1 << 20


@pytest.mark.parametrize("softcap", [None, 50.0])
@pytest.mark.parametrize(
    ("sequences", "queries", "keys"),
    [(1, 2048, 8192), (1, 2048, 32768), (32, 1, 4096), (8, 1, 32768)],
)
def test_attention_of_an_8b_model_stays_within_its_bound(
    stand_in, sequences, queries, keys, softcap
):
    gpus, pages = stand_in(memory=80 * GIB, numbers=False), keys // 16
    query, key = (
        torch.empty(sequences * queries, heads, 128, dtype=torch.float16, device="cuda:0")
        for heads in (32, 8)
    )
    cache = PagedCache(sequences * pages, key, key)
    tables = (range(i * pages, (i + 1) * pages) for i in range(sequences))
    plan = AttentionPlan(
        ForwardBatch([SequenceChunk(keys - queries, keys, table) for table in tables])
    )
    before = gpus.used[0]
    with sdpa_kernel(SDPBackend.MATH):  # the worst that torch may choose
        cache.attend(plan, query, 0.1, softcap=softcap)
    bound = WORKING_BYTES + GATHERED_COPIES * keys * 2 * key[0].nbytes
    assert bound / 10 < gpus.peak - before <= bound


@pytest.mark.parametrize(
    ("family", "options"),
    [("starcoder2", {"sliding_window": 12}), ("gemma2", {"head_dim": 8}), ("bloom", {})],
)
def test_attention_in_parts_gives_the_same(monkeypatch, tmp_path, family, options):
    for module in paged_attention, own_cache:
        monkeypatch.setattr(module, "WORKING_BYTES", 40_000)
    folder, prompts = save_tiny(tmp_path, family, **options), [tokens_of(n) for n in (50, 51, 52)]
    model, expected = load(folder, device="cpu"), reference(folder)
    expected.set_attn_implementation("eager")  # only that applies Gemma 2's soft cap
    wanted = [reference_greedy(expected, prompt, 5) for prompt in prompts]
    assert generate(model.backend, [Job(prompt, 5) for prompt in prompts]) == wanted
    assert_matches(model, None, expected)


@pytest.mark.parametrize(
    ("family", "flags"), [("llama", {"kernels": "torch"}), ("phi", {}), ("bloom", {})]
)
@pytest.mark.extended
def test_the_largest_steps_fit_beside_the_default_cache(
    stand_in, monkeypatch, tmp_path, caplog, family, flags
):
    for module in paged_attention, own_cache, kv_cache_memory:
        monkeypatch.setattr(module, "WORKING_BYTES", 8 * MIB)
    folder, gpus = save_tiny(tmp_path, family), stand_in(memory=48 * MIB)
    model = load(folder, device="cuda:0", max_context=2560, **flags)
    assert model.context == 2560
    jobs = [Job(tokens_of(2500), 2), Job(tokens_of(600), 0, score_from=1)]
    with sdpa_kernel(SDPBackend.MATH), caplog.at_level(logging.WARNING):
        run_jobs(model.backend, jobs)
    assert "out of memory" not in caplog.text
    assert gpus.peak > 8 * MIB


def spread(model):
    """One layer on the first GPU and three on the second, with hooks such as accelerate's."""

    def to_own_gpu(module, arguments, options):
        device = next(module.parameters()).device
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda each: each.to(device), (arguments, options)
        )

    model.to("cuda:0")
    for module in *model.model.layers[1:], model.model.final_layernorm, model.lm_head:
        module.to("cuda:1").register_forward_pre_hook(to_own_gpu, with_kwargs=True)
    return model


def test_the_cache_is_sized_for_the_fullest_gpu(stand_in, monkeypatch, tmp_path):
    monkeypatch.setattr(kv_cache_memory, "step_bytes", lambda *_: 10 * MIB)
    folder = save_tiny(tmp_path, "phi", num_hidden_layers=4)
    expected = reference_greedy(reference(folder), [5, 6], 3)
    gpus = stand_in(spread, gpus=2, memory=40 * MIB)
    model = load(folder, device="auto")
    assert 10 * MIB < gpus.memory - gpus.used[1] < 13 * MIB
    assert gpus.used[0] == pytest.approx(gpus.used[1] / 3, rel=0.05)
    assert generate(model.backend, [Job([5, 6], 3)]) == [expected]


def test_more_cache_than_the_gpu_has_is_cut(stand_in, tiny, caplog):
    gpus = stand_in(memory=40 * MIB)
    with caplog.at_level(logging.WARNING):
        load(tiny, device="cuda:0", kernels="torch", cache_memory=GIB)
    assert "--cache-memory is more than the GPU has free" in caplog.text
    assert gpus.peak < 20 * MIB


@pytest.mark.extended
def test_a_graph_keeps_no_adapter_on_the_gpu(stand_in, tiny, tmp_path):
    save_adapter(tmp_path, tiny)
    stand_in()
    model = load(tiny, device="cuda:0", cache_memory=MIB, adapter=(f"a={tmp_path}",))
    adapter = adapter_named(model, "a")
    generate(model.backend, [Job([5], 2, adapter=adapter)])
    weights = weakref.ref(adapter.updates[0][0])
    adapter.updates.clear()
    assert weights() is None


def test_a_config_with_a_value_for_each_layer(tmp_path):
    experts = {"num_experts": 4, "moe_topk": [2, 1], "head_dim": 8}
    folder = save_tiny(tmp_path, "hunyuan_v1_moe", **experts)
    assert_matches(load(folder, device="cpu"), None, reference(folder))


@pytest.mark.parametrize("family", ["phi", "bloom"])
def test_texts_are_scored_a_few_rows_at_a_time(stand_in, tmp_path, family):
    folder, texts = save_tiny(tmp_path, family), [tokens_of(200), tokens_of(400)]
    expected = torch.cat([reference_logprobs(reference(folder), text) for text in texts])
    stand_in()
    backend = load(folder, device="cuda:0", cache_memory=MIB).backend
    results = run_jobs(backend, [Job(text, 0, score_from=1) for text in texts])
    assert [[len(output.scores) for output in each] for each in results] == [[199], [57, 256, 86]]
    found = [score.logprob for each in results for output in each for score in output.scores]
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-4, rtol=0)
