"""Mistral 3, with Pixtral's tower, against transformers."""

import json
import random
import shutil

import numpy as np
import pytest
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

from llmbus.backends.native.vision.family import VisionConfigs
from llmbus.backends.native.vision.mistral3 import Mistral3Vision
from llmbus.protocol import RequestError
from tests.support.models import generate, load
from tests.support.vision import asks, assert_like_transformers, expected, greedy, picture
from tests.support.vision_grids import (
    CONVERSATIONS,
    LARGE,
    TALL,
    assert_reply,
    jobs_for,
    rename_tensors,
    rewrite,
    save_mistral3,
    serve,
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_mistral3(tmp_path_factory.mktemp("mistral3"))


def test_pictures_and_texts_in_one_batch_and_from_the_cache(start, tiny):
    bus = serve(start, tiny.folder)
    replies = assert_like_transformers(bus, tiny.model, tiny.processor, CONVERSATIONS)
    assert replies[-1]["usage"]["image_tokens"] > bus.model.backend.scheduler.budget.tokens
    later = [*CONVERSATIONS[0], {"role": "assistant", "content": "A blot."}, *asks(TALL, "And?")]
    [reply] = assert_like_transformers(bus, tiny.model, tiny.processor, [later])
    assert reply["usage"]["cached_tokens"] >= 48


@pytest.mark.extended
def test_the_files_of_mistral_small_as_they_were_published_on_the_torch_kernels(start, tmp_path):
    small = save_mistral3(tmp_path, "mistral", multimodal_projector_bias=True)

    def move_out(settings):
        images = settings.pop("image_processor") | {"patch_size": {"height": 4, "width": 4}}
        images |= {"crop_size": None, "do_center_crop": None}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(images))

    def name_theta(config):
        tower = config["vision_config"]
        tower["rope_theta"] = tower.pop("rope_parameters")["rope_theta"]

    rewrite(tmp_path / "processor_config.json", move_out)
    rewrite(tmp_path / "config.json", name_theta)
    rename_tensors(tmp_path, lambda name: name.removeprefix("model."))
    template = tmp_path / "chat_template.jinja"
    template.with_suffix(".json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    bus = serve(start, tmp_path, "--kernels", "torch")
    assert_like_transformers(bus, small.model, small.processor, CONVERSATIONS[1:3])


@pytest.mark.extended
def test_8_bits_stay_near(start, tiny):
    bus = serve(start, tiny.folder, "--bits", 8)
    for messages in CONVERSATIONS[:2]:
        assert_reply(
            bus.ask(greedy(messages, 1)), expected(tiny.model, tiny.processor, messages, 1), 0.1
        )


@pytest.mark.extended
def test_on_a_gpu(gpu, tiny):
    model = load(tiny.folder, device=gpu, kernels="torch", cache_memory=4 << 20)
    tokens, job = jobs_for(model, tiny, TALL, 3)
    assert generate(model.backend, [job([], 3)]) == [tokens]


def test_fewer_tokens_for_an_image_and_one_that_is_too_thin(start, tiny):
    bus, messages = serve(start, tiny.folder, "--max-image-tokens", 30), asks(LARGE, "?")
    thin, reply = bus.ask_all([greedy(asks(picture(10_000, 3)), 1), greedy(messages, 3)])
    assert_reply(
        reply, expected(tiny.model, tiny.processor, messages, 3, size={"longest_edge": 40})
    )
    assert (thin["error"]["code"], "too thin" in thin["error"]["message"]) == ("bad_request", True)


@pytest.mark.parametrize("budget", [None, 1, 7, 300])
def test_any_size_gets_the_grid_of_the_processor_within_the_budget(tiny, budget):
    config = json.loads((tiny.folder / "config.json").read_text())
    config["vision_config"]["patch_size"] = 14
    settings = {"size": {"longest_edge": 1540}}
    family, draw = (
        Mistral3Vision.read(VisionConfigs(config, settings, 48, budget)),
        random.Random(0),
    )
    for _ in range(2000):
        width, height = (int(10 ** draw.uniform(0, 4)) for _ in range(2))
        blank = np.broadcast_to(0, (3, height, width))
        size = get_resize_output_image_size(blank, 1540, 28, "channels_first")
        rows, columns = (each // 28 for each in size)
        if not rows * columns:
            with pytest.raises(RequestError, match="too thin"):
                family.layout(width, height)
        elif budget and rows * columns > budget:
            assert budget / 4 <= family.layout(width, height).tokens <= budget
        else:
            assert family.layout(width, height).grid == (rows, columns)


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("config.json", {"vision_feature_layer": -2}),
        ("processor_config.json", {"image_break_token": "<|im_start|>"}),
    ],
)
def test_a_setting_that_is_not_followed_leaves_a_text_model(tiny, tmp_path, caplog, file, setting):
    folder = shutil.copytree(tiny.folder, tmp_path / "odd")
    rewrite(folder / file, lambda content: content.update(setting))
    assert load(folder).vision is None
    assert next(iter(setting)) in caplog.text
