"""Qwen's vision models, with M-RoPE and deepstack features, against transformers."""

import json
import random
import shutil
from functools import cache

import pytest
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from llmbus.backends.native.families import spec_of
from llmbus.backends.native.vision import long_attention
from llmbus.backends.native.vision.family import VisionConfigs
from llmbus.backends.native.vision.qwen3 import Qwen3Vision
from llmbus.engine.jobs import Job
from llmbus.protocol import RequestError
from llmbus.protocol.errors import NotFused
from tests.support.adapters import lora, save_adapter
from tests.support.families import extended_except
from tests.support.models import CHATML, generate, load, run_jobs
from tests.support.vision import (
    asks,
    assert_like_transformers,
    expected,
    greedy,
    picture,
    reference_model,
)
from tests.support.vision_grids import (
    CONVERSATIONS,
    LARGE,
    QWENS,
    TALL,
    WIDE,
    assert_reply,
    jobs_for,
    rename_tensors,
    rewrite,
    save_qwen,
    serve,
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: save_qwen(tmp_path_factory.mktemp(kind), kind))


@pytest.mark.parametrize("kind", extended_except(QWENS, "qwen2_5_vl", "qwen3_vl"))
def test_pictures_and_texts_in_one_batch_and_from_the_cache(start, saved, kind):
    tiny = saved(kind)
    bus = serve(start, tiny.folder)
    replies = assert_like_transformers(bus, tiny.model, tiny.processor, CONVERSATIONS)
    assert replies[-1]["usage"]["image_tokens"] > bus.model.backend.scheduler.budget.tokens
    later = [*CONVERSATIONS[0], {"role": "assistant", "content": "A blot."}, *asks(TALL, "And?")]
    [reply] = assert_like_transformers(bus, tiny.model, tiny.processor, [later])
    assert reply["usage"]["cached_tokens"] >= 48


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_the_torch_kernels_and_small_slices(start, saved, kind, monkeypatch):
    monkeypatch.setattr("llmbus.backends.native.vision.layers._SLICE_ON_CPU", 300_000)
    tiny = saved(kind)
    bus = serve(start, tiny.folder, "--kernels", "torch")
    assert_like_transformers(bus, tiny.model, tiny.processor, CONVERSATIONS[1:])


def test_one_head_of_a_large_picture_takes_several_slices(saved, monkeypatch):
    monkeypatch.setattr("llmbus.backends.native.vision.layers._SLICE_ON_CPU", 10**7)
    queries, attend = [], long_attention.scaled_dot_product_attention
    monkeypatch.setattr(
        long_attention,
        "scaled_dot_product_attention",
        lambda some, *rest, scale: (
            queries.append(some.shape[2]) or attend(some, *rest, scale=scale)
        ),
    )
    model = load(saved("qwen3_vl").folder)
    tokens, job = jobs_for(model, saved("qwen3_vl"), LARGE, 3)
    assert generate(model.backend, [job([], 3)]) == [tokens]
    assert max(queries) == 256


@pytest.mark.parametrize("kind", extended_except(["qwen3_vl", "qwen3_5"], "qwen3_vl"))
def test_drafts_and_forks_go_on_from_the_positions_of_an_image(saved, kind, monkeypatch):
    tiny = saved(kind)
    model = load(tiny.folder)
    tokens, job = jobs_for(model, tiny, WIDE, 12)
    [first] = generate(model.backend, [job([], 3, branches=2)])
    [outputs] = run_jobs(model.backend, [job(tokens[:3], 2)])
    assert outputs[0].cached_tokens == len(job(tokens[:2], 0).prompt)
    assert [*first, *(t for each in outputs for t in each.tokens)] == tokens[:5]

    whole = job(tokens, 0).prompt
    monkeypatch.setattr(
        "llmbus.engine.drafts.Drafter.propose",
        lambda _, known, most, most_forced: tuple(whole[len(known) :][: min(most, 3)]),
    )
    [outputs] = run_jobs(model.backend, [job([], 12)])
    assert [t for each in outputs for t in each.tokens] == tokens
    assert max(len(each.tokens) for each in outputs) > 1


@pytest.mark.extended
def test_an_adapter_beside_the_base_model_in_the_layers_that_take_features(start, saved, tmp_path):
    tiny = saved("qwen3_vl")
    trained = save_adapter(tmp_path / "own", reference_model(tiny.folder), lora(task_type=None))
    bus, messages = serve(start, tiny.folder, "--adapter-dir", tmp_path), CONVERSATIONS[1]
    replies = bus.ask_all([greedy(messages, 4, adapter=name) for name in ("own", "base")])
    for reply, model in zip(replies, (trained, tiny.model), strict=True):
        assert_reply(reply, expected(model, tiny.processor, messages, 4))


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_8_bits_stay_near(start, saved, kind):
    tiny = saved(kind)
    bus = serve(start, tiny.folder, "--bits", 8)
    for messages in CONVERSATIONS[:2]:
        assert_reply(
            bus.ask(greedy(messages, 1)), expected(tiny.model, tiny.processor, messages, 1), 0.1
        )


@pytest.mark.extended
@pytest.mark.parametrize(("kind", "kernels"), [("qwen2_5_vl", "torch"), ("qwen3_vl", "triton")])
def test_on_a_gpu_beside_a_text(gpu, saved, kind, kernels):
    tiny = saved(kind)
    model = load(tiny.folder, device=gpu, kernels=kernels, cache_memory=4 << 20)
    tokens, job = jobs_for(model, tiny, picture(25, 15), 3)
    prompt, after_text, _ = expected(tiny.model, tiny.processor, asks("?"), 3)
    assert generate(model.backend, [job([], 3), Job(prompt, 3)]) == [tokens, after_text]


def test_the_files_of_qwen2_5_vl_as_they_were_published(start, saved, tmp_path):
    """The config is flat, the limits have older names, and the tokenizer's template is for text."""
    tiny = saved("qwen2_5_vl")
    folder = shutil.copytree(tiny.folder, tmp_path / "old")

    def flatten(config):
        config |= config.pop("text_config") | {"model_type": "qwen2_5_vl"}
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope["rope_theta"]
        config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        tower = config["vision_config"]
        del tower["rope_parameters"]
        tower |= {"in_chans": tower.pop("in_channels"), "spatial_patch_size": 4}

    def name_limits(settings):
        size = settings.pop("size")
        settings |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}

    rewrite(folder / "config.json", flatten)
    rewrite(folder / "preprocessor_config.json", name_limits)
    rename_tensors(
        folder, lambda n: n.replace("model.visual", "visual").replace("language_model.", "")
    )
    (folder / "chat_template.jinja").write_text(CHATML.replace("m.content", "'' + m.content"))
    bus = serve(start, folder)
    assert_like_transformers(bus, tiny.model, tiny.processor, [asks(LARGE, picture(1, 1), "?")], 2)


def test_fewer_tokens_for_an_image_and_one_that_is_too_thin(start, saved):
    tiny = saved("qwen3_vl")
    bus, messages = serve(start, tiny.folder, "--max-image-tokens", 20), asks(WIDE, LARGE, "?")
    size = {"shortest_edge": 16 * 16, "longest_edge": 20 * 64}
    thin, reply = bus.ask_all([greedy(asks(picture(10_000, 3)), 1), greedy(messages, 3)])
    assert_reply(reply, expected(tiny.model, tiny.processor, messages, 3, size=size))
    assert (thin["error"]["code"], "too thin" in thin["error"]["message"]) == ("bad_request", True)


@pytest.mark.parametrize("budget", [None, 1, 7, 300])
def test_any_size_gets_the_grid_of_the_processor_within_the_budget(budget):
    size = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
    settings = {"size": size, "patch_size": 16}
    family = Qwen3Vision.read(VisionConfigs({"vision_config": {}}, settings, 64, budget))
    draw = random.Random(0)
    for _ in range(2000):
        width, height = (int(10 ** draw.uniform(0, 4)) for _ in range(2))
        try:
            grid = tuple(each // 32 for each in smart_resize(height, width, 32, *size.values()))
        except ValueError:
            with pytest.raises(RequestError, match="too thin"):
                family.layout(width, height)
            continue
        layout = family.layout(width, height)
        if budget and grid[0] * grid[1] > budget:
            assert budget / 4 <= layout.tokens <= budget
        else:
            assert layout.grid == grid


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("preprocessor_config.json", lambda c: c.update(do_resize=False), "do_resize"),
        ("preprocessor_config.json", lambda c: c.update(merge_size=1), "patches"),
        ("config.json", lambda c: c["vision_config"].update(hidden_act="relu"), "hidden_act"),
        ("config.json", lambda c: c["vision_config"].update(num_heads=8), "heads"),
    ],
)
def test_a_setting_that_is_not_followed_leaves_a_text_model(
    saved, tmp_path, caplog, file, change, named
):
    folder = shutil.copytree(saved("qwen3_vl").folder, tmp_path / "odd")
    rewrite(folder / file, change)
    assert load(folder).vision is None
    assert named in caplog.text


def test_sections_that_do_not_cover_a_head_rule_the_model_out(saved):
    config = json.loads((saved("qwen2_5_vl").folder / "config.json").read_text())
    config["text_config"]["rope_parameters"]["mrope_section"] = [4, 3, 2]
    with pytest.raises(NotFused, match="rope does not fit"):
        spec_of(config)
