"""Chooses the fastest way that is exact for a model and its adapters: fused, paged or own cache."""

import importlib.util
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from llmbus.backends.common.adapter_files import SavedAdapter
from llmbus.backends.common.adapters import BASE
from llmbus.backends.common.resources import cache_bytes, whole_pages
from llmbus.backends.common.runner import Runner
from llmbus.backends.transformers import fused, lora, own_cache, paged
from llmbus.backends.transformers.through_peft import PeftSwitch
from llmbus.engine.jobs import Adapter
from llmbus.kernels.interface import PAGE_TOKENS
from llmbus.protocol import StartupError
from llmbus.settings import Settings

log = logging.getLogger(__name__)

_MOST_PAGES = 1 << 22
_AT_START_UP = "a worker that names it in --adapter can run it"
_Saved = Mapping[str | None, SavedAdapter]


@dataclass(frozen=True)
class RunPath:
    name: str
    runner: Runner
    adapters: Mapping[str | None, Adapter | None]
    prepare: Callable[[SavedAdapter], Adapter]  # one that comes later; called from any thread
    reserved_tokens: int = 0  # of the context, for an adapter's virtual tokens


def expects_c_kernels(settings: Settings, config: Any, context: int, saved: _Saved) -> bool:
    """A guess made before the weights are loaded. It decides only their default type."""
    return (
        config.model_type in fused.MODEL_TYPES
        and (getattr(config, "sliding_window", None) or context) >= context
        and not (settings.max_memory or settings.kernels == "torch")
        and not any(map(lora.why_not_plain, saved.values()))
        and importlib.util.find_spec("llmbus.kernels._cpu") is not None
    )


def choose_path(settings: Settings, model: Any, context: int, saved: _Saved) -> RunPath:
    unfused = fused.why_not_fused(model, context)
    for adapter in saved.values():
        if why := lora.why_not_plain(adapter):
            unfused = unfused or f"adapter {adapter.source} needs PEFT ({why})"
    if unfused is None:
        return _fused_path(settings, model, context, saved)

    switch = PeftSwitch(model)
    adapters = _install(switch, settings, saved)
    reserved = max((adapter.virtual_tokens for adapter in saved.values()), default=0)
    if reserved >= context:
        raise StartupError(f"--max-context must exceed an adapter's {reserved} virtual tokens")
    runner: Runner
    try:
        if any(adapter.reads_whole_input for adapter in saved.values()):
            raise paged.NotPageable("an adapter reads the input as a whole")
        pages = _pages(settings, model, context, paged.plug_in(model, context) * PAGE_TOKENS)
        name, runner = "paged", paged.PagedRunner(model, switch, pages)
        log.info("running the model's own forward with paged attention, because %s", unfused)
    except paged.NotPageable as reason:
        pages = _pages(settings, model, context, own_cache.token_bytes(model) * PAGE_TOKENS)
        name, runner = "own cache", own_cache.OwnCacheRunner(model, switch, pages)
        log.info("requests take turns on the model's own cache, because %s", reason)

    def prepare(adapter: SavedAdapter) -> Adapter:
        if switch.changes_base(adapter):
            raise StartupError(f"it changes the model's own weights; {_AT_START_UP}")
        if adapter.virtual_tokens > reserved or (adapter.reads_whole_input and name == "paged"):
            raise StartupError(f"it acts on the input as a whole; {_AT_START_UP}")
        return adapter

    return RunPath(name, runner, adapters, prepare, reserved)


def _fused_path(settings: Settings, model: Any, context: int, saved: _Saved) -> RunPath:
    kernels = fused.choose_kernels(settings.kernels, model.device, model.dtype)
    log.info("running the fused decoder on %s kernels: a dense Llama-family model", kernels.name)
    layers = model.model.layers
    page_bytes = len(layers) * kernels.page_bytes(fused.attention_of(layers[0], model.config))
    shapes = lora.linear_shapes(model)
    loras = {name: lora.to_lora(adapter, shapes) for name, adapter in saved.items()}
    default = loras.pop(None, None)
    pages = _pages(settings, model, context, page_bytes)
    runner = fused.FusedRunner(model, kernels, pages, default)

    def prepare(adapter: SavedAdapter) -> Adapter:
        if why := lora.why_not_plain(adapter):
            raise StartupError(f"{why}, which the fused decoder lacks; {_AT_START_UP}")
        return runner.prepare_lora(lora.to_lora(adapter, shapes))

    adapters: dict[str | None, Adapter | None] = {
        None: None,
        BASE: runner.prepare_lora(None) if default else None,
        **{name: runner.prepare_lora(named) for name, named in loras.items()},
    }
    return RunPath(f"fused/{kernels.name}", runner, adapters, prepare)


def _install(
    switch: PeftSwitch, settings: Settings, saved: _Saved
) -> dict[str | None, Adapter | None]:
    exclusive = [adapter for adapter in saved.values() if switch.changes_base(adapter)]
    if exclusive and (list(saved) != [None] or settings.adapter_dir):
        raise StartupError(
            f"adapter {exclusive[0].source} changes the model's own weights, so it needs a worker "
            "of its own: give it as the only --adapter, without a name or --adapter-dir"
        )
    for adapter in saved.values():
        switch.install(adapter)
    return {**saved} if exclusive else {None: None, BASE: None, **saved}


def _pages(settings: Settings, model: Any, context: int, page_bytes: int) -> int:
    one_context = -(-context // PAGE_TOKENS)
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    if gpus and not settings.cache_memory:
        torch.cuda.empty_cache()  # what loading reserved would count as taken
        # The rest is for activations, and for the copy made when the cache grows.
        limit = int(0.7 * len(gpus) * min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus))
    else:
        limit = cache_bytes(settings, one_context * page_bytes)
    return min(whole_pages(limit, page_bytes), _MOST_PAGES)
