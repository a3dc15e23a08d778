"""Loads a model with its adapters and chooses how it runs."""

import importlib.util
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from llmbus.backends.adapters import BASE, Adapters, named_sources
from llmbus.backends.constraints import Compiler
from llmbus.backends.hf_tokenizer import HfTokenizer
from llmbus.backends.hub import explained
from llmbus.backends.interface import Model
from llmbus.backends.resources import cache_bytes, step_budget, thread_count
from llmbus.backends.stepping import Runner, SteppedBackend, import_processors
from llmbus.backends.transformers import fused, lora, paged, weights
from llmbus.backends.transformers.own_cache import OwnCacheRunner
from llmbus.backends.transformers.through_peft import PeftSwitch, reads_whole_input
from llmbus.engine.jobs import Adapter
from llmbus.kernels.interface import PAGE_TOKENS
from llmbus.protocol import StartupError
from llmbus.settings import Settings

log = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 8192  # for a model that has no limit of its own, such as Mamba
_Saved = Mapping[str | None, lora.SavedAdapter]


@dataclass(frozen=True)
class _Path:
    name: str
    runner: Runner
    adapters: dict[str | None, Adapter | None]
    load_adapter: Callable[[Path], Adapter]


def load(settings: Settings) -> Model:
    torch.set_num_threads(thread_count(settings))
    processors = import_processors(settings)
    device = weights.choose_device(settings)
    saved = {name: lora.read_adapter(source) for name, source in named_sources(settings).items()}
    with explained(settings.model):
        options = weights.hub_options(settings)
        config = transformers.AutoConfig.from_pretrained(settings.model, **options)
        tokenizer = _load_tokenizer(settings, saved.get(None), options)
        context = _context(settings, config, tokenizer)
        in_c = _expects_c_kernels(settings, config, saved)
        dtype = weights.choose_dtype(settings, device, config, fused_in_c=in_c)
        model = weights.load_weights(settings, config, device, dtype)
        if None in saved:
            _resize_embeddings(model, saved[None], len(tokenizer))
        facts = {"dtype": str(model.dtype).removeprefix("torch."), "device": str(device)}
        size = model.get_memory_footprint()
        eos_ids = model.generation_config.eos_token_id
        text = HfTokenizer(tokenizer, [eos_ids] if isinstance(eos_ids, int) else eos_ids or [])
        text.size = min(text.size, model.get_input_embeddings().weight.shape[0])
        path = _choose_path(settings, model, context, saved)

    table = path.runner.table
    if table.capacity * PAGE_TOKENS < context:
        context = table.capacity * PAGE_TOKENS
        log.warning("the context is cut to the %d tokens that fit; see --cache-memory", context)
    budget = step_budget(settings, size, on_cpu=device.type == "cpu", rewinds=table.caching)
    return Model(
        backend=SteppedBackend(path.runner, budget, text.size, processors),
        tokenizer=text,
        context=context,
        adapters=Adapters(path.adapters, settings.adapter_dir, path.load_adapter),
        compile=Compiler(text.for_constraints),
        facts={"backend": "transformers", "path": path.name, **facts, "weight_bytes": size},
        encoder_decoder=config.is_encoder_decoder,
    )


def _load_tokenizer(settings: Settings, adapter: lora.SavedAdapter | None, options: Any) -> Any:
    has_own = adapter and any(adapter.folder.glob("tokenizer*"))
    source = str(adapter.folder) if adapter and has_own else settings.model
    return transformers.AutoTokenizer.from_pretrained(source, **options)


def _resize_embeddings(model: Any, adapter: lora.SavedAdapter, tokens: int) -> None:
    """To the size that the adapter was trained with, which may be padded past its tokenizer's."""
    rows, width = model.get_input_embeddings().weight.shape
    saved = [w.shape[0] for k, w in adapter.weights.items() if "embed" in k or "lm_head" in k]
    wanted = max([size for size in saved if size >= tokens], default=max(rows, tokens))
    if wanted != rows and wanted != width:
        model.resize_token_embeddings(wanted, mean_resizing=False)


def _context(settings: Settings, config: Any, tokenizer: Any) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if settings.max_context and positions and settings.max_context > positions:
        raise StartupError(f"--max-context can be at most {positions}, the model's own context")
    stated = tokenizer.model_max_length if tokenizer.model_max_length < 2**24 else None
    return int(settings.max_context or positions or stated or _UNSTATED_CONTEXT)


def _expects_c_kernels(settings: Settings, config: Any, saved: _Saved) -> bool:
    """A guess made before the weights are loaded. It decides only their default type."""
    return (
        config.model_type in fused.MODEL_TYPES
        and not (settings.bits or settings.max_memory or settings.kernels == "torch")
        and not hasattr(config, "quantization_config")
        and not any(map(lora.why_not_plain, saved.values()))
        and importlib.util.find_spec("llmbus.kernels._cpu") is not None
    )


def _choose_path(settings: Settings, model: Any, context: int, saved: _Saved) -> _Path:
    unfused = fused.why_not_fused(model, context) or next(
        (f"PEFT runs an adapter ({why})" for a in saved.values() if (why := lora.why_not_plain(a))),
        None,
    )
    if unfused is None:
        return _fused_path(settings, model, context, saved)

    switch = PeftSwitch(model)
    adapters = _install(switch, settings, saved)
    cacheless = any(map(reads_whole_input, saved.values()))

    def load_adapter(folder: Path) -> Adapter:
        adapter = lora.read_adapter(folder)
        if switch.changes_base(adapter) or reads_whole_input(adapter):
            raise StartupError("it changes how the whole model runs; start a worker with --adapter")
        return adapter

    try:
        if cacheless:
            raise paged.NotPageable("an adapter reads the input as a whole")
        token_bytes = paged.plug_in(model, context)
    except paged.NotPageable as reason:
        log.info("requests take turns on the model's own cache, because %s", reason)
        text = model.config.get_text_config()
        token_bytes = 2 * text.num_hidden_layers * text.hidden_size * model.dtype.itemsize
        pages = _pages(settings, model, context, token_bytes * PAGE_TOKENS)
        runner = OwnCacheRunner(model, switch, pages, keep_cache=not cacheless)
        return _Path("own cache", runner, adapters, load_adapter)
    log.info("running the model's own forward with paged attention, because %s", unfused)
    pages = _pages(settings, model, context, token_bytes * PAGE_TOKENS)
    return _Path("paged", paged.PagedRunner(model, switch, pages), adapters, load_adapter)


def _fused_path(settings: Settings, model: Any, context: int, saved: _Saved) -> _Path:
    kernels = fused.choose_kernels(settings.kernels, model.device, model.dtype)
    log.info("running the fused decoder on %s kernels: a dense Llama-family model", kernels.name)
    layers = model.model.layers
    page_bytes = len(layers) * kernels.page_bytes(fused.attention_of(layers[0], model.config))
    shapes = lora.linear_shapes(model)
    loras = {name: lora.to_lora(adapter, shapes) for name, adapter in saved.items()}
    default = loras.pop(None, None)
    pages = _pages(settings, model, context, page_bytes)
    runner = fused.FusedRunner(model, kernels, pages, default)

    def load_adapter(folder: Path) -> Adapter:
        adapter = lora.read_adapter(folder)
        if why := lora.why_not_plain(adapter):
            raise StartupError(f"{why}, so PEFT must run it; name it in --adapter at start-up")
        return runner.prepare_lora(lora.to_lora(adapter, shapes))

    adapters: dict[str | None, Adapter | None] = {
        None: None,
        BASE: runner.prepare_lora(None) if default else None,
        **{name: runner.prepare_lora(named) for name, named in loras.items()},
    }
    return _Path(f"fused/{kernels.name}", runner, adapters, load_adapter)


def _install(
    switch: PeftSwitch, settings: Settings, saved: _Saved
) -> dict[str | None, Adapter | None]:
    exclusive = [name for name, adapter in saved.items() if switch.changes_base(adapter)]
    if exclusive and (list(saved) != [None] or settings.adapter_dir):
        raise StartupError(
            f"adapter {saved[exclusive[0]].folder.name} changes the model's own weights, so it "
            "needs a worker of its own: give it as the only --adapter, without a name"
        )
    for adapter in saved.values():
        switch.install(adapter)
    return {**saved} if exclusive else {None: None, BASE: None, **saved}


def _pages(settings: Settings, model: Any, context: int, page_bytes: int) -> int:
    one_context = -(-context // PAGE_TOKENS)
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    if gpus and not settings.cache_memory:
        # The rest is for activations, and for the copy made when the cache grows.
        limit = int(0.7 * len(gpus) * min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus))
    else:
        limit = cache_bytes(settings, one_context * page_bytes)
    if limit < page_bytes:
        raise StartupError(f"--cache-memory must be at least {page_bytes:,} bytes for this model")
    return min(limit // page_bytes, 1 << 22)
