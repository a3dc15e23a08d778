"""Loads a GGUF file and its adapters into llama.cpp, and sizes its KV cache."""

import logging
import re
from dataclasses import replace

import llama_cpp as llama
import torch

from llmbus.backends.interface import Model
from llmbus.backends.llamacpp.bindings import Context, GgufLora, LlamaModel
from llmbus.backends.llamacpp.runner import LlamaRunner
from llmbus.backends.llamacpp.tokenizer import GgufTokenizer
from llmbus.engine.step_batch import CacheSpec
from llmbus.execution.budgets import (
    cache_bytes,
    fitting_context,
    step_budget,
    wanted_context,
    whole_pages,
)
from llmbus.execution.step_loop import SteppedBackend, import_processors
from llmbus.grammars.masks import GrammarCompiler
from llmbus.host_resources import thread_count
from llmbus.kernels.interface import PAGE_TOKENS
from llmbus.model_files import generation_config
from llmbus.model_files.adapters.registry import BASE, Adapters, named_sources
from llmbus.model_files.gguf.paths import find_gguf
from llmbus.model_files.hub import as_load_error
from llmbus.protocol import LoadError
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

_ALL_LAYERS = -1
_FEWEST_SLOTS = 16
_GPU_BUILD = "CMAKE_ARGS=-DGGML_CUDA=on pip install --force-reinstall --no-cache-dir --no-deps"


def load(settings: ModelSettings) -> Model:
    torch.set_num_threads(1)  # torch only samples, and its OpenMP team would stall llama.cpp's
    processors = import_processors(settings)
    gpu_layers, only_gpu = _placement(settings)
    with as_load_error(settings.model):
        path = find_gguf(settings.model, settings.revision)
        weights = LlamaModel(path, gpu_layers, only_gpu)
        tokenizer = GgufTokenizer(weights)
        suppressed_ids = generation_config.suppressed_in_gguf(path, tokenizer.size)
    loras: dict[str | None, GgufLora | None] = {None: None, BASE: None}
    for name, source in named_sources(settings).items():
        with as_load_error(f"adapter {source}"):
            loras[name] = weights.load_lora(find_gguf(source))

    most = llama.llama_max_parallel_sequences()
    running = min(settings.max_batch, most)
    if running < settings.max_batch:
        log.warning("--max-batch is cut to llama.cpp's limit of %d", most)
    # Spare slots keep finished conversations. A recurrent model's would each cost a whole state.
    slots = min(most, max(_FEWEST_SLOTS, 2 * running)) if weights.rolls_back else running
    context, pages = _sizes(settings, weights, slots)
    budget = step_budget(settings, on_cpu=not gpu_layers)
    llama_context = Context(
        weights,
        cells=pages * PAGE_TOKENS,
        sequences=slots,
        batch_tokens=budget.tokens + running,
        threads=thread_count(settings),
    )
    cache = CacheSpec(
        pages, PAGE_TOKENS, shares_prefix=weights.rolls_back, rolls_back=weights.rolls_back
    )
    runner = LlamaRunner(llama_context, cache)
    budget = replace(budget, sequences=running)
    return Model(
        backend=SteppedBackend(runner, budget, tokenizer.size, processors),
        tokenizer=tokenizer,
        context=context,
        adapters=Adapters(loras),
        compile=GrammarCompiler(tokenizer.for_constraints),
        facts={
            "backend": "llamacpp",
            "dtype": weights.description,
            "device": "gpu" if gpu_layers else "cpu",
            "weight_bytes": weights.size,
        },
        suppressed_ids=suppressed_ids,
    )


def _placement(settings: ModelSettings) -> tuple[int, int | None]:
    """Returns how many layers go to GPUs, and which GPU to use, or None for all of them."""
    device = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", settings.device)
    if not device:
        raise LoadError(f"--device {settings.device}: give auto, cpu, cuda or cuda:N")
    if settings.device == "cpu" and settings.gpu_layers:
        raise LoadError("--gpu-layers needs a GPU; leave --device cpu out")
    if settings.device == "cpu" or settings.gpu_layers == 0:
        return 0, None
    if llama.llama_supports_gpu_offload():
        return settings.gpu_layers or _ALL_LAYERS, int(device[1]) if device[1] else None
    if settings.gpu_layers or settings.device != "auto":
        cure = f"{_GPU_BUILD} llama-cpp-python=={llama.__version__}"
        raise LoadError(f"llama.cpp sees no GPU; if there is one, build for it: {cure}")
    return 0, None


def _sizes(settings: ModelSettings, weights: LlamaModel, slots: int) -> tuple[int, int]:
    """Returns the context length and the number of pages.

    llama.cpp allocates its whole cache at once, so this asks for no more than the slots can fill.
    """
    context = wanted_context(settings, weights.trained_context)
    page_bytes = PAGE_TOKENS * weights.token_bytes
    asked_for = -(-(settings.max_context or 0) // PAGE_TOKENS) * page_bytes
    pages = whole_pages(cache_bytes(settings, asked_for), page_bytes)
    context = fitting_context(context, pages * PAGE_TOKENS)
    return context, min(pages, slots * -(-context // PAGE_TOKENS))
