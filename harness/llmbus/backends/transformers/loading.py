"""Loads a generating model, its tokenizer and its adapters with transformers and PEFT."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from llmbus.backends.interface import Model
from llmbus.backends.transformers import placement, weights
from llmbus.backends.transformers.choose_runner import choose_runner
from llmbus.engine.jobs import Adapter
from llmbus.execution.budgets import fitting_context, step_budget, wanted_context
from llmbus.execution.devices import choose_device, choose_dtype
from llmbus.execution.step_loop import SteppedBackend, import_processors
from llmbus.grammars.masks import GrammarCompiler
from llmbus.host_resources import thread_count
from llmbus.model_files import generation_config
from llmbus.model_files.adapters.peft_files import read_adapter
from llmbus.model_files.adapters.registry import Adapters, named_sources
from llmbus.model_files.generation_config import end_ids
from llmbus.model_files.hub import as_load_error, pinned, read_json
from llmbus.model_files.offline_import import import_bitsandbytes
from llmbus.model_files.tokenizer.from_transformers import HfTokenizer
from llmbus.model_files.tokenizer.loading import auto_tokenizer, check_tokens, load_tokenizer
from llmbus.settings import ModelSettings

_UNSTATED_CONTEXT = 8192  # for a model that has no limit of its own, such as Mamba


def load(settings: ModelSettings) -> Model:
    torch.set_num_threads(thread_count(settings))
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    processors = import_processors(settings)
    device = choose_device(settings)
    with as_load_error(settings.model):
        config = _load_config(settings)
        if settings.bits or hasattr(config, "quantization_config"):
            import_bitsandbytes()
        peft_adapters = {
            name: read_adapter(source) for name, source in named_sources(settings).items()
        }
        tokenizer = load_tokenizer(settings, peft_adapters.get(None))
        for name in peft_adapters.keys() - {None}:
            check_tokens(settings, peft_adapters[name], tokenizer)
        context = _context(settings, config, tokenizer)
        dtype = choose_dtype(settings, device, config.dtype, config.get_text_config().model_type)
        keys = (key for adapter in peft_adapters.values() for key in adapter.weights)
        # An adapter that was trained on the whole multimodal model needs its towers loaded too.
        whole = any(".model.language_model." in key for key in keys)
        loader = weights.generating_loader(config, whole=whole)
        model = weights.load_weights(settings, loader, config, device, dtype)
        if None in peft_adapters:
            weights.resize_embeddings(model, peft_adapters[None], tokenizer)
        facts = placement.facts(model)
        rows = len(model.get_input_embeddings().weight)
        generation = model.generation_config
        stated = read_json(settings.model, "generation_config.json", settings.revision)
        text = HfTokenizer(tokenizer, end_ids(stated, config.to_dict(), tokenizer), rows)
        suppressed = generation_config.suppressed_in_checkpoint(
            settings.model, settings.revision, text.size
        )
        choice = choose_runner(settings, model, context, peft_adapters)

    def load_adapter(folder: Path) -> Adapter:
        adapter = read_adapter(folder)
        check_tokens(settings, adapter, tokenizer)
        with as_load_error(f"adapter {folder}"):
            return choice.prepare(adapter)

    context = fitting_context(context - choice.reserved_tokens, choice.runner.cache.tokens)
    budget = step_budget(settings, on_cpu=device.type == "cpu")
    return Model(
        backend=SteppedBackend(choice.runner, budget, text.size, processors),
        tokenizer=text,
        context=context,
        adapters=Adapters(choice.adapters, settings.adapter_dir, load_adapter),
        compile=GrammarCompiler(text.for_constraints),
        facts={"backend": "transformers", "path": choice.name, **facts},
        encoder_decoder=config.is_encoder_decoder,
        suppressed_ids=suppressed,
        auto_tokenizer=partial(
            auto_tokenizer, settings, peft_adapters.get(None), generation.eos_token_id, rows
        ),
    )


def _load_config(settings: ModelSettings) -> Any:
    folder = Path(settings.model)
    if folder.is_dir() and not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise ValueError(f"it is an adapter; name its base model, and add --adapter {folder}")
        raise ValueError("it has no config.json; name the folder that save_pretrained wrote")
    return transformers.AutoConfig.from_pretrained(
        settings.model,
        trust_remote_code=settings.trust_remote_code,
        **pinned(settings.model, settings.revision),
    )


def _context(settings: ModelSettings, config: Any, tokenizer: Any) -> int:
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", 0)
    positions = max(positions or 0, 0)  # some write -1 for no limit
    stated = tokenizer.model_max_length if tokenizer.model_max_length < 2**24 else None
    rope = getattr(text, "rope_parameters", None)
    return int(wanted_context(settings, positions, rope) or stated or _UNSTATED_CONTEXT)
