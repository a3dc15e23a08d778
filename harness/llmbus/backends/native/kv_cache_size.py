"""Divides --cache-memory between the pages of whole texts, and windows or recurrent states."""

from dataclasses import dataclass, replace

from llmbus.engine.recurrent_states import DRAFT_SLOTS, FEWEST_SLOTS, SLOTS_A_SEQUENCE
from llmbus.engine.sliding_windows import most_held
from llmbus.engine.step_batch import CacheSpec
from llmbus.execution.budgets import whole_pages
from llmbus.execution.kv_cache_memory import MOST_PAGES, Demand, cache_memory
from llmbus.kernels.interface import PAGE_TOKENS
from llmbus.settings import ModelSettings

_USUAL_BYTES = 2 << 30  # that windows or states may add to the default size
_CONTEXTS_WITHOUT_KEYS = 4


@dataclass
class CacheNeeds:
    """Bytes, over all the layers."""

    page: int = 0
    window_page: int = 0
    state: int = 0
    window: int = 0  # in tokens
    short_limit: int = 0  # likewise


def size_cache(
    settings: ModelSettings, demand: Demand, context: int, needs: CacheNeeds
) -> CacheSpec:
    context_pages = -(-context // PAGE_TOKENS)
    one_context = context_pages * needs.page
    if needs.state:
        unit, least = needs.state, FEWEST_SLOTS
        wanted = SLOTS_A_SEQUENCE * settings.max_batch + DRAFT_SLOTS
    else:
        unit, least = needs.window_page, most_held(needs.window, PAGE_TOKENS)
        wanted = least * settings.max_batch
    extra = min(wanted * unit, max(_USUAL_BYTES, least * unit, one_context // 2))
    memory = cache_memory(settings, demand, one_context + extra)

    # Pages come first, up to a whole context or a quarter of the memory, but leave a quarter.
    for_pages = max(one_context, min(memory // 4, settings.max_batch * one_context))
    count = (memory - min(for_pages, memory * 3 // 4)) // max(unit, 1)
    whole_pages(memory, needs.page + unit * (least if needs.state else 1))  # or it is too little
    most = min(memory // (needs.page + unit), MOST_PAGES)  # neither is of use without its page
    count = max(min(count, most), least) if needs.state else min(max(count, least), most)
    if needs.window and count < least:  # then no text may outgrow the window pages
        pages = count
    elif needs.page:
        pages = min((memory - count * unit) // needs.page, MOST_PAGES)
    else:  # they hold no keys, but each has an entry in the table
        pages = min(count + _CONTEXTS_WITHOUT_KEYS * context_pages, MOST_PAGES)

    cache = CacheSpec(pages, PAGE_TOKENS, shares_prefix=True, rolls_back=True, forks=True)
    cache = replace(cache, short_limit=needs.short_limit)
    if needs.state:
        return replace(cache, states=count)
    return replace(cache, window=needs.window, window_pages=count) if needs.window else cache
