"""Divides --cache-memory between the pages of whole texts, and windows or recurrent states."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from llmbus.backends.common.devices import MOST_PAGES, cache_memory
from llmbus.backends.common.resources import whole_pages
from llmbus.engine.batch import CacheSpec
from llmbus.engine.states import FEWEST_SLOTS
from llmbus.engine.windows import most_held
from llmbus.kernels.interface import PAGE_TOKENS
from llmbus.settings import Settings

# For each sequence of a full batch: its own, and those that the prefix cache keeps.
_STATES_EACH, _WINDOWS_EACH = 4, 2
_USUAL_BYTES = 2 << 30  # that those may add to the cache's default size


@dataclass
class Needs:
    """Bytes, over all the layers."""

    page: int = 0
    window_page: int = 0
    state: int = 0
    window: int = 0  # in tokens
    short_limit: int = 0  # likewise


def size_cache(
    settings: Settings, gpus: Collection[torch.device], context: int, needs: Needs
) -> CacheSpec:
    one_context = -(-context // PAGE_TOKENS) * needs.page
    if needs.state:
        unit, least = needs.state, FEWEST_SLOTS
        wanted = _STATES_EACH * settings.max_batch
    else:
        unit, least = needs.window_page, most_held(needs.window, PAGE_TOKENS)
        wanted = _WINDOWS_EACH * settings.max_batch * least
    extra = min(wanted * unit, max(_USUAL_BYTES, least * unit, one_context // 2))
    memory = cache_memory(settings, gpus, one_context + extra)

    # Pages come first, up to a whole context or a quarter of the memory, but leave a quarter.
    for_pages = max(one_context, min(memory // 4, settings.max_batch * one_context))
    count = max(least, min(wanted, (memory - min(for_pages, memory * 3 // 4)) // max(unit, 1)))
    if needs.state:
        whole_pages(memory, least * unit + needs.page)  # or it is too little
    else:  # a window page is of no use without its page
        count = min(count, whole_pages(memory, needs.page + unit))
    pages = min((memory - count * unit) // needs.page if needs.page else MOST_PAGES, MOST_PAGES)
    if needs.window and count < least:  # then no text outgrows the window pages
        pages = count

    cache = CacheSpec(pages, PAGE_TOKENS, shares_prefix=True, rolls_back=True, forks=True)
    cache = replace(cache, short_limit=needs.short_limit)
    if needs.state:
        return replace(cache, states=count)
    return replace(cache, window=needs.window, window_pages=count) if needs.window else cache
