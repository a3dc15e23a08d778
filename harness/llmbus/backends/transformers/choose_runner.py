"""Chooses the runner for a model and its adapters: paged if that is exact, else its own cache."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llmbus.backends.transformers import own_cache, paged
from llmbus.backends.transformers.peft_switch import PeftSwitch
from llmbus.backends.transformers.placement import LayerCache, demand
from llmbus.engine.jobs import Adapter
from llmbus.execution.budgets import whole_pages
from llmbus.execution.kv_cache_memory import MOST_PAGES, cache_memory
from llmbus.execution.runner import Runner
from llmbus.kernels.interface import PAGE_TOKENS
from llmbus.model_files.adapters.peft_files import PeftAdapter
from llmbus.model_files.adapters.registry import BASE
from llmbus.protocol import LoadError
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

_AT_START_UP = "a worker that names it in --adapter can run it"
_AdaptersByName = Mapping[str | None, PeftAdapter]


@dataclass(frozen=True)
class RunnerChoice:
    """A runner with its adapters. `name` is what `op: "info"` reports as the path."""

    name: str
    runner: Runner
    adapters: Mapping[str | None, Adapter | None]
    prepare: Callable[[PeftAdapter], Adapter]  # installs an adapter later, from any thread
    reserved_tokens: int = 0  # of the context, for an adapter's virtual tokens


def choose_runner(
    settings: ModelSettings, model: Any, context: int, peft_adapters: _AdaptersByName
) -> RunnerChoice:
    switch = PeftSwitch(model)
    adapters = _install(switch, settings, peft_adapters)
    reserved = max((adapter.virtual_tokens for adapter in peft_adapters.values()), default=0)
    if reserved >= context:
        raise LoadError(f"--max-context must exceed an adapter's {reserved} virtual tokens")
    runner: Runner
    try:
        if any(adapter.reads_whole_input for adapter in peft_adapters.values()):
            raise paged.NotPageable("an adapter reads the input as a whole")
        pages = _pages(settings, model, context, paged.plug_in(model, context))
        name, runner = "paged", paged.PagedRunner(model, switch, pages)
        log.info("running the model's own forward with paged attention")
    except paged.NotPageable as reason:
        pages = _pages(settings, model, context, own_cache.layer_caches(model))
        name, runner = "own cache", own_cache.OwnCacheRunner(model, switch, pages)
        log.info("requests take turns on the model's own cache, because %s", reason)

    def prepare(adapter: PeftAdapter) -> Adapter:
        if switch.changes_base(adapter):
            raise LoadError(f"it changes the model's own weights; {_AT_START_UP}")
        if adapter.virtual_tokens > reserved or (adapter.reads_whole_input and name == "paged"):
            raise LoadError(f"it acts on the input as a whole; {_AT_START_UP}")
        switch.install(adapter)  # only PEFT can tell whether it fits, and may replace an older one
        return adapter

    return RunnerChoice(name, runner, adapters, prepare, reserved)


def _install(
    switch: PeftSwitch, settings: ModelSettings, peft_adapters: _AdaptersByName
) -> dict[str | None, Adapter | None]:
    """Installs the adapters of --adapter, and returns them by name."""
    exclusive = [adapter for adapter in peft_adapters.values() if switch.changes_base(adapter)]
    if exclusive and (list(peft_adapters) != [None] or settings.adapter_dir):
        raise LoadError(
            f"adapter {exclusive[0].source} changes the model's own weights, so it needs a worker "
            "of its own: give it as the only --adapter, without a name or --adapter-dir"
        )
    for adapter in peft_adapters.values():
        switch.install(adapter)
    return {**peft_adapters} if exclusive else {None: None, BASE: None, **peft_adapters}


def _pages(settings: ModelSettings, model: Any, context: int, layers: list[LayerCache]) -> int:
    page_bytes = PAGE_TOKENS * sum(layer.token_bytes for layer in layers)
    one_context = -(-context // PAGE_TOKENS) * page_bytes
    memory = cache_memory(settings, demand(model, layers, context), one_context)
    return min(whole_pages(memory, page_bytes), MOST_PAGES)
