"""Refuses a model on the hub from its headers, before its weights are downloaded.

It takes the first steps of a real load, on an outline of the model's files.
"""

from contextlib import suppress
from dataclasses import replace

import torch

from llmbus.backends.native import hardware
from llmbus.backends.native.builder import DecoderBuilder
from llmbus.backends.native.gguf_source import GgufSource
from llmbus.backends.native.safetensors_source import SafetensorsSource
from llmbus.host_resources import thread_count
from llmbus.model_files.hub import as_load_error
from llmbus.model_files.hub_outlines import outline_of
from llmbus.model_files.quantized.layouts import NeedsValues
from llmbus.model_files.tokenizer.loading import load_tokenizer
from llmbus.settings import ModelSettings


def check_headers(settings: ModelSettings, *, headless: bool = False) -> None:
    """Raises the NotFused or LoadError that a load would, as far as the headers decide it."""
    if settings.quantizer == "bitsandbytes":  # The native back end will not take it anyway.
        return
    with as_load_error(settings.model), outline_of(settings.model, settings.revision) as outline:
        if outline is None:
            return
        torch.set_num_threads(thread_count(settings))
        device = hardware.device_for(settings, gguf=outline.is_file())
        if outline.is_file():
            DecoderBuilder(settings, source := GgufSource(outline), device)
            source.tokenizer(None)
            return
        in_outline = replace(settings, model=str(outline), revision=None)
        with suppress(NeedsValues):
            DecoderBuilder(settings, SafetensorsSource(in_outline, headless=headless), device)
        if not settings.adapter:  # An adapter may bring the tokenizer that a model lacks.
            load_tokenizer(settings, None)
