"""Gemma 3 and Gemma 4 with pictures, against transformers with the checkpoint's own processor."""

import json
import logging
import re
import shutil
from copy import deepcopy
from functools import cache, reduce
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.gemma4_unified import modeling_gemma4_unified

from llmbus.backends.choose import load_model
from llmbus.backends.native.vision import layers
from llmbus.engine.jobs import Job
from llmbus.media.pictures import Picture, PlacedImage
from llmbus.protocol import StartupError
from tests.support.families import FULL, GEMMA3, GEMMA4_31B, GEMMA4_E, SLIDING, extended_except
from tests.support.models import TINY_SIZES, load, run_jobs
from tests.support.vision import (
    asks,
    assert_like_transformers,
    expected,
    greedy,
    picture,
    reference_model,
    tokenizer_with,
)

WIDE, TALL, THIN = picture(90, 50), picture(37, 61, seed=1), picture(400, 2, seed=2)
TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "patch_size": 4}
TOWER |= {"num_attention_heads": 2}
TOWER4 = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 420}
EMBEDDER = {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 140}
BOTH_WAYS = GEMMA4_31B | {"use_bidirectional_attention": "vision"}
# Without these, the tokens of a random Gemma 3 would be the same under a wrong mask.
SHARP = {"query_pre_attn_scalar": 2, "tie_word_embeddings": False}
SHARP |= {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING]}
# The windows have 20 tokens, so each is shorter than an image.
MODELS = {
    "gemma3": ("gemma3", GEMMA3 | SHARP, TOWER | {"image_size": 48, "vision_use_head": False}),
    "gemma4-e": ("gemma4", GEMMA4_E, TOWER4 | {"use_clipped_linears": True}),
    "gemma4-31b": ("gemma4", BOTH_WAYS, TOWER4 | {"standardize": True}),
    "gemma4-12b": ("gemma4_unified", BOTH_WAYS, EMBEDDER),
}


class Tiny(NamedTuple):
    folder: Path
    model: object
    processor: object


class WithoutVideo(transformers.Gemma4Processor):
    """Its video processor would need torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return type(argument)


def named_tokenizer(placeholder, **names):
    tokenizer = tokenizer_with(names.values(), placeholder)
    for name, token in names.items():
        setattr(tokenizer, name, token)
        setattr(tokenizer, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    return tokenizer


def gemma3_processor(folder):
    """It is saved in two files, as Google published it."""
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = named_tokenizer("<start_of_image>", image_token="<image_soft_token>", **names)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    settings = json.loads(images.to_json_string()) | {"do_pan_and_scan": None}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "processor_config.json").write_text('{"image_seq_length": 36}')
    return transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, 36)


def gemma4_processor(folder, unified):
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    names |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = named_tokenizer("<|image|>", **names)
    settings = {"patch_size": 4, "pooling_kernel_size": 3, "max_soft_tokens": 140}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    if unified:  # Its own processor needs torchvision, and joins the patches of a token into one.
        settings |= {"patch_size": 12, "pooling_kernel_size": 1}
    images = transformers.Gemma4ImageProcessorPil(**settings)
    audio = transformers.Gemma4AudioFeatureExtractor()
    return WithoutVideo(audio, images, tokenizer, None, tokenizer.chat_template)


def save(folder, name):
    kind, text, tower = deepcopy(MODELS[name])
    if kind == "gemma3":
        processor, outer = gemma3_processor(folder), {"mm_tokens_per_image": 36}
        outer["tie_word_embeddings"] = False
    else:
        processor, outer = gemma4_processor(folder, kind != "gemma4"), {"audio_config": None}
        text["vocab_size_per_layer_input"] = len(processor.tokenizer)
    text = TINY_SIZES | text | {"vocab_size": len(processor.tokenizer)}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **outer)
    config.image_token_id = processor.tokenizer.image_token_id
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for key, tensor in model.state_dict().items():
        if not tensor.ndim:  # These bounds are tight enough to clip, and no two are alike.
            tensor.uniform_(0.8, 1.6).mul_(-1 if key.endswith("min") else 1)
        elif tensor.ndim == 1:
            tensor.add_(0.1 * torch.randn_like(tensor))
        elif "language_model" not in key and "lm_head" not in key:
            tensor.normal_(0, 0.2)
    model.save_pretrained(folder)
    processor.tokenizer.save_pretrained(folder)
    return Tiny(folder, reference_model(folder), processor)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    def sliding_layers_only(block_sequence_ids, **arguments):
        """The 12B's forward has no causal layers, unlike its own `generate` on a static cache."""
        masks = modeling_gemma4_unified.create_masks_for_vision_model
        return masks(block_sequence_ids=block_sequence_ids, **arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling_gemma4_unified, "create_masks_for_generate", sliding_layers_only)
        yield cache(lambda name: save(tmp_path_factory.mktemp("gemma"), name))


@pytest.fixture
def serve(start):
    def serve(folder, *flags):
        usual = "--torch-dtype", "fp32", "--device", "cpu", "--cache-memory", "32MB"
        return start(folder, *usual, *flags, load=load_model)

    return serve


def across_turns(*last):
    said = {"role": "assistant", "content": "A blot."}
    return [*asks("What is this?", WIDE, "Be brief, please."), said, *asks(*last)]


def assert_one_like_transformers(bus, found, messages, **settings):
    _, tokens, logprobs = expected(found.model, found.processor, messages, 3, **settings)
    reply = bus.ask(greedy(messages, 3))
    assert [each["id"] for each in reply["logprobs"]] == tokens
    assert [each["logprob"] for each in reply["logprobs"]] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize("name", extended_except(list(MODELS), "gemma3", "gemma4-e", "gemma4-31b"))
def test_pictures_beside_text_and_after_a_cached_prefix(serve, tiny, name):
    folder, *reference = tiny(name)
    bus = serve(folder)
    batch = [asks(TALL, "and", THIN, WIDE), asks("Only text."), across_turns("And this?", TALL)]
    assert_like_transformers(bus, *reference, batch, count=4)
    # The second shares its tokens up to the picture's end, in the middle of a page.
    again = [across_turns("Why?"), asks("What is this?", WIDE, "Say more.")]
    after, inside = assert_like_transformers(bus, *reference, again, count=4)
    assert after["usage"]["cached_tokens"] > inside["usage"]["cached_tokens"] >= 16


@pytest.mark.extended
@pytest.mark.parametrize("name", MODELS)
def test_the_torch_kernels_and_small_slices(serve, tiny, name, monkeypatch):
    monkeypatch.setattr(layers, "_SLICE_ON_CPU", 300_000)
    folder, *reference = tiny(name)
    bus = serve(folder, "--kernels", "torch")
    assert_like_transformers(bus, *reference, [asks(TALL, "or", WIDE), asks("Text.")], count=3)


@pytest.mark.extended
@pytest.mark.parametrize("name", MODELS)
def test_eight_bits_stay_close(serve, tiny, name):
    folder, *reference = tiny(name)
    _, [token], [logprob] = expected(*reference, asks(WIDE, "What?"), 1)
    reply = serve(folder, "--bits", 8).ask(greedy(asks(WIDE, "What?"), 1, logprobs=5))
    best = {each["id"]: each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]}
    assert 1e-6 < abs(best[token] - logprob) < 0.2


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "kernels"),
    [("gemma3", "auto"), ("gemma4-e", "torch"), ("gemma4-31b", "torch"), ("gemma4-12b", "torch")],
)
def test_on_a_gpu(request, tiny, name, kernels):
    """The stand-in exists on this thread alone, so there is no worker."""
    folder, *reference = tiny(name)
    prompt, tokens, logprobs = expected(*reference, asks(WIDE), 2)
    gpu = request.getfixturevalue("gpu")  # The reference's masks cannot be made under it.
    model = load(folder, device=gpu, kernels=kernels, cache_memory=4 << 20)
    assert model.facts["path"] == f"fused/{'torch' if kernels == 'torch' else 'triton'}"
    layout = model.vision.layout(*WIDE.size)
    first = prompt.index(tiny(name).processor.tokenizer.image_token_id)
    source = Picture("", 1, *WIDE.size, lambda: WIDE)
    image = PlacedImage(source, layout, range(first, first + layout.tokens))
    [outputs] = run_jobs(model.backend, [Job(prompt, 2, logprobs=0, images=[image])])
    assert [token for each in outputs for token in each.tokens] == tokens
    found = [score.logprob for each in outputs for score in each.scores]
    assert found == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.extended
def test_a_limit_on_image_tokens_takes_a_budget_that_the_model_knows(serve, tiny):
    bus = serve(tiny("gemma4-31b").folder, "--max-image-tokens", 100)
    assert_one_like_transformers(bus, tiny("gemma4-31b"), asks(WIDE, THIN), max_soft_tokens=70)
    for name, least in ("gemma3", 36), ("gemma4-e", 70):
        with pytest.raises(StartupError, match=f"--max-image-tokens must be at least {least}"):
            load(tiny(name).folder, max_image_tokens=least - 1)


def test_gemma_4_scales_any_picture_as_its_processor_does(tiny):
    vision, sizes = load(tiny("gemma4-e").folder).vision, [*range(1, 150), 4000, 10**6]
    for width, height in product(sizes, sizes):
        size = get_aspect_ratio_preserving_size(height, width, 4, 140 * 9, 3)
        assert vision.layout(width, height).grid == (size[0] // 12, size[1] // 12)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "renamed"),
    [
        ("gemma3", {r"^vision_tower\.(vision_model\.)?": "vision_tower.vision_model."}),
        (
            "gemma3",
            {r"^vision_tower\.(vision_model\.)?": "model.vision_tower.", "^multi": "model.multi"},
        ),
        (
            "gemma4-12b",
            {"embed_vision": "embed_vision.multimodal_embedder", "vision_embedder": "embed_vision"},
        ),
    ],
)
def test_tensors_under_their_older_and_newer_names(serve, tiny, tmp_path, name, renamed):
    file = shutil.copytree(tiny(name).folder, tmp_path / "model") / "model.safetensors"
    weights = load_file(file)
    for old, new in renamed.items():
        assert any(re.search(old, key) for key in weights)
        weights = {re.sub(old, new, key): tensor.clone() for key, tensor in weights.items()}
    save_file(weights, file)
    assert_one_like_transformers(serve(file.parent), tiny(name), asks(WIDE))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "file", "path", "value", "reason"),
    [
        ("gemma3", "preprocessor_config", "do_pan_and_scan", True, "do_pan_and_scan"),
        ("gemma3", "processor_config", "image_seq_length", 256, "disagree on the tokens"),
        (
            "gemma4-e",
            "processor_config",
            "image_processor.patch_size",
            8,
            "disagree on the patches",
        ),
        (
            "gemma4-e",
            "processor_config",
            "image_processor.max_soft_tokens",
            280,
            "too few position",
        ),
        ("gemma4-e", "config", "vision_config.num_key_value_heads", 1, "share their keys"),
        ("gemma4-e", "config", "vision_config.hidden_activation", "silu", "hidden_activation"),
        ("gemma4-e", "config", "text_config.pad_token_id", 1, "pad_token_id"),
    ],
)
def test_a_setting_that_is_not_followed_is_named(
    tiny, tmp_path, caplog, name, file, path, value, reason
):
    file = shutil.copytree(tiny(name).folder, tmp_path / "model") / f"{file}.json"
    settings, (*outer, key) = json.loads(file.read_text()), path.split(".")
    reduce(dict.get, outer, settings)[key] = value
    file.write_text(json.dumps(settings))
    with caplog.at_level(logging.WARNING):
        assert load(file.parent).vision is None
    assert reason in caplog.text
