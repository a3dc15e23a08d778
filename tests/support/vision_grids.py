"""Tiny Qwen and Mistral models that see, with their processors. A token covers 8 by 8 pixels."""

import importlib
import json
import sys
from copy import deepcopy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

from llmbus.backends.choose import load_model
from llmbus.engine.jobs import Job
from llmbus.media.pictures import Picture, PlacedImage
from tests.support.families import EXPERTS, MINISTRAL3, QWEN3_5, QWEN3_5_MOE
from tests.support.models import TINY_SIZES, save_random
from tests.support.vision import asks, expected, picture, reference_model, tokenizer_with

FP32 = "--torch-dtype", "fp32", "--temperature", 0
WIDE, TALL, LARGE = picture(75, 37), picture(26, 58, 1), picture(500, 460, 2)
CONVERSATIONS = [
    asks(WIDE, "What is this?"),
    asks("Compare ", TALL, " with ", WIDE, picture(1, 1), "."),
    asks("No picture at all."),
    [*asks(picture(150, 3), "One?"), {"role": "assistant", "content": "Yes."}, *asks(TALL, "Two?")],
    asks(LARGE, "It has more tokens than a step."),
]

# A low theta lets every frequency turn within a small picture.
_SECTIONS = {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [4, 3, 1]}}
_QWEN = _SECTIONS | {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 16}
_QWEN3 = _QWEN | {"num_hidden_layers": 3}
_HYBRID = {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 64} | _SECTIONS
_TOWER = {"hidden_size": 48, "intermediate_size": 56, "patch_size": 4, "initializer_range": 0.15}
_VISUAL = _TOWER | {"depth": 3, "num_heads": 4, "out_hidden_size": 48}
_WINDOWS = _VISUAL | {"window_size": 24, "fullatt_block_indexes": [1]}
_LEARNED = _VISUAL | {"num_position_embeddings": 36}
QWENS = {
    "qwen2_5_vl": (_QWEN, _WINDOWS),
    "qwen3_vl": (_QWEN3, _LEARNED | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_vl_moe": (_QWEN | EXPERTS, _LEARNED | {"deepstack_visual_indexes": [1, 2]}),
    "qwen3_5": (QWEN3_5 | _HYBRID, _LEARNED),
    "qwen3_5_moe": (QWEN3_5_MOE | _HYBRID, _LEARNED),
}
QWEN_MARKUP = "<|vision_start|><|image_pad|><|vision_end|>"


def save_qwen(folder, kind):
    """Its image processor has a file of its own, as on the hub."""
    special = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer = tokenizer_with(special, QWEN_MARKUP)
    names = [f"{name}_token_id" for name in ("vision_start", "image", "vision_end", "video")]
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(special), strict=True))
    _save(folder, kind, *QWENS[kind], tokenizer, **ids)
    size = {"shortest_edge": 16 * 16, "longest_edge": 170 * 170}
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4)
    images.save_pretrained(folder)
    usual = transformers.Qwen2_5_VLProcessor if "2_5" in kind else transformers.Qwen3VLProcessor

    class WithoutVideo(usual):  # A video processor needs torchvision.
        def check_argument_for_proper_class(self, name, argument):
            pass

    processor = WithoutVideo(images, tokenizer, chat_template=tokenizer.chat_template)
    return _checkpoint(folder, processor)


def save_mistral3(folder, text_type="ministral3", **options):
    """Its image processor's settings are inside the processor's, as transformers 5 saves them."""
    tokenizer = tokenizer_with(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], "[IMG]")
    text = {"model_type": text_type, "rms_norm_eps": 0.1}  # The projector's norm uses it too.
    text |= MINISTRAL3 if text_type == "ministral3" else {"sliding_window": None}
    tower = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_act": "silu"}
    tower["rope_parameters"] = {"rope_theta": 100.0}
    options["image_token_index"] = tokenizer.convert_tokens_to_ids("[IMG]")
    _save(folder, "mistral3", text, tower, tokenizer, **options)
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 168}, patch_size=4)
    processor = _pixtral_processor()(images, tokenizer, 4, 2, tokenizer.chat_template)
    processor.save_pretrained(folder)
    return _checkpoint(folder, processor)


@cache
def _pixtral_processor():
    """It imports a function from the module for torchvision, which the one for Pillow has too."""
    prefix = "transformers.models.pixtral"
    twin = importlib.import_module(f"{prefix}.image_processing_pil_pixtral")
    sys.modules[f"{prefix}.image_processing_pixtral"] = twin
    try:
        return importlib.import_module(f"{prefix}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[f"{prefix}.image_processing_pixtral"]


def _save(folder, kind, text, tower, tokenizer, **options):
    text = TINY_SIZES | deepcopy(text) | {"vocab_size": len(tokenizer)}
    text = {key: value for key, value in text.items() if value is not ...}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=deepcopy(tower), tie_word_embeddings=False, **options
    )
    save_random(folder, transformers.AutoModelForImageTextToText, config)
    tokenizer.save_pretrained(folder)
    # Some families start their towers with weights so small that a fault there would not show.
    weights = load_file(file := f"{folder}/model.safetensors")
    for name, tensor in weights.items():
        if tensor.ndim > 1 and ("visual." in name or "vision_" in name or "projector" in name):
            torch.nn.init.normal_(tensor, std=0.15)
    save_file(weights, file, {"format": "pt"})


def _checkpoint(folder, processor):
    return SimpleNamespace(folder=Path(folder), processor=processor, model=reference_model(folder))


def rewrite(file, change):
    """Lets `change` alter the content of a JSON file in place."""
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


def rename_tensors(folder, rename):
    weights = load_file(file := folder / "model.safetensors")
    save_file({rename(name): each.clone() for name, each in weights.items()}, file)


def serve(start, folder, *flags):
    """Returns a worker's bus, with its model as `bus.model`."""
    models = []
    bus = start(folder, *FP32, *flags, load=lambda s: models.append(load_model(s)) or models[0])
    [bus.model] = models
    return bus


def jobs_for(model, tiny, image, count):
    """Returns the reference's result for a question about `image`, and a maker of its jobs."""
    prompt, tokens, _ = expected(tiny.model, tiny.processor, asks(image, "?"), count)
    places = [at for at, each in enumerate(prompt) if each == tiny.processor.image_token_id]
    shown = Picture(f"{image.size}", 1, *image.size, lambda: image)
    images = [PlacedImage(shown, model.vision.layout(*image.size), places)]
    return tokens, lambda more, count, **fields: Job(prompt + more, count, images=images, **fields)


def assert_reply(reply, wanted, tolerance=1e-3):
    """`wanted` is what `expected` gives."""
    _, tokens, logprobs = wanted
    assert [each["id"] for each in reply["logprobs"]] == tokens
    found = [each["logprob"] for each in reply["logprobs"]]
    torch.testing.assert_close(found, logprobs, atol=tolerance, rtol=0)
