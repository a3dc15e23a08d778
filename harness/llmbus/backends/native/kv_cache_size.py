"""Divides --cache-memory between full-attention KV pages, and window pages or recurrent states."""

from dataclasses import dataclass, replace

from llmbus.engine.recurrent_states import DRAFT_SLOTS, FEWEST_SLOTS, SLOTS_PER_SEQUENCE
from llmbus.engine.sliding_windows import max_window_pages
from llmbus.engine.step_batch import CacheSpec
from llmbus.execution.budgets import whole_pages
from llmbus.execution.kv_cache_memory import MOST_PAGES, MemoryDemand, cache_memory
from llmbus.kernels.interface import PAGE_TOKENS
from llmbus.settings import ModelSettings

_USUAL_BYTES = 2 << 30  # Window pages or states may usually add this much to the default size.
_CONTEXTS_WITHOUT_KEYS = 4


@dataclass
class CacheNeeds:
    """What a model's cache takes. The first three fields are bytes, summed over all layers."""

    page: int = 0  # one page of the full-attention layers
    window_page: int = 0  # one page of the sliding-window layers
    state: int = 0  # one slot of the recurrent layers
    window: int = 0  # the largest sliding window, in tokens
    short_rope_limit: int = 0  # LongRoPE's original context, in tokens
    whole_image_tokens: int = 0  # `CacheSpec` explains it.


def size_cache(
    settings: ModelSettings, demand: MemoryDemand, context: int, needs: CacheNeeds
) -> CacheSpec:
    """Decides how many pages, window pages and state slots the cache gets.

    Besides its full-attention pages, a model may need one other kind of unit: state slots or window
    pages. `unit` is the size of one, `least` is the fewest that work, `wanted` is enough for a full
    batch, and `count` is the number that it gets.
    """
    context_pages = -(-context // PAGE_TOKENS)
    one_context = context_pages * needs.page
    if needs.state:
        unit, least = needs.state, FEWEST_SLOTS
        wanted = SLOTS_PER_SEQUENCE * settings.max_batch + DRAFT_SLOTS
    else:
        unit = needs.window_page
        least = max_window_pages(needs.window, PAGE_TOKENS, needs.whole_image_tokens)
        wanted = least * settings.max_batch
    extra = min(wanted * unit, max(_USUAL_BYTES, least * unit, one_context // 2))
    memory = cache_memory(settings, demand, one_context + extra)

    # Pages come first, up to a whole context or a quarter of the memory, but leave a quarter.
    for_pages = max(one_context, min(memory // 4, settings.max_batch * one_context))
    count = (memory - min(for_pages, memory * 3 // 4)) // max(unit, 1)
    # This raises if the memory is too small for even one page and its units.
    whole_pages(memory, needs.page + unit * (least if needs.state else 1))
    # A unit is of no use without a page to go with it.
    most = min(memory // (needs.page + unit), MOST_PAGES)
    count = max(min(count, most), least) if needs.state else min(max(count, least), most)
    if needs.window and count < least:  # Then no text may outgrow the window pages.
        pages = count
    elif needs.page:
        pages = min((memory - count * unit) // needs.page, MOST_PAGES)
    else:  # No layer has full attention. Pages then hold no keys, but each has a table entry.
        pages = min(count + _CONTEXTS_WITHOUT_KEYS * context_pages, MOST_PAGES)

    cache = CacheSpec(pages, PAGE_TOKENS, shares_prefix=True, rolls_back=True, forks=True)
    cache = replace(
        cache, short_rope_limit=needs.short_rope_limit, whole_image_tokens=needs.whole_image_tokens
    )
    if needs.state:
        return replace(cache, states=count)
    return replace(cache, window=needs.window, window_pages=count) if needs.window else cache
