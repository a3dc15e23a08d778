"""Chooses the context length, the KV cache's size and the step budget, for back ends' loaders."""

import logging
from collections.abc import Mapping
from typing import Any

from llmbus.engine.step_budget import StepBudget
from llmbus.host_resources import free_memory
from llmbus.protocol import LoadError
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

USUAL_CACHE_BYTES = 2 << 30
# The target length of a step that has streams. A token that adds no text makes its stream wait for
# two steps, which must stay under 300 ms even if they run a fifth late.
_STEP_SECONDS = 0.12


def cache_bytes(settings: ModelSettings, one_context: int) -> int:
    """Returns the bytes of a KV cache in main memory.

    The default is 2 GiB, or one whole context if that is more, but at most half of what is free.
    """
    return settings.cache_memory or min(max(USUAL_CACHE_BYTES, one_context), free_memory() // 2)


def whole_pages(memory: int, page_bytes: int) -> int:
    if memory < page_bytes:
        raise LoadError(f"--cache-memory must be at least {page_bytes:,} bytes for this model")
    return memory // page_bytes


def wanted_context(settings: ModelSettings, own: int, rope: Mapping[str, Any] | None = None) -> int:
    """Returns --max-context, or else `own`, which is the model's limit or 0 if it has none.

    The flag may go past `own` only as far as YaRN scaling in `rope` reaches.
    """
    most = own
    if rope and rope.get("rope_type") == "yarn":
        most = max(own, int((rope["factor"] or 1) * rope["original_max_position_embeddings"]))
    if settings.max_context and 0 < most < settings.max_context:
        raise LoadError(f"--max-context can be at most {most}, the model's own context")
    return settings.max_context or own


def fitting_context(context: int, cached_tokens: int) -> int:
    if cached_tokens < context:
        log.warning(
            "the context is cut to the %d tokens that fit; see --cache-memory", cached_tokens
        )
    return min(context, cached_tokens)


def step_budget(settings: ModelSettings, *, on_cpu: bool) -> StepBudget:
    tokens, min_prefill, free_rows = (384, 8, 8) if on_cpu else (2048, 256, 64)
    free_rows = 0 if settings.no_speculation else free_rows
    return StepBudget(
        settings.max_batch,
        tokens,
        min_prefill,
        settings.time_slice,
        free_rows,
        _STEP_SECONDS,
        background_tokens=32 if on_cpu else 512,
        scored_rows=None if on_cpu else 256,
    )
