"""The model runner that plugs paged attention into a decoder's own forward in transformers.

All the spans of a step go through the model as one packed sequence, so it gets continuous batching
and prefix caching. vLLM's transformers back end works in the same way.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from llmbus.backends.transformers import probe
from llmbus.backends.transformers.own_cache import ATTENTION_LAYERS, short_rope_limit
from llmbus.backends.transformers.peft_switch import PeftSwitch
from llmbus.backends.transformers.placement import LayerCache, input_device
from llmbus.engine.jobs import Job
from llmbus.engine.step_batch import CacheSpec, Span, StepBatch
from llmbus.execution.runner import StepResult, UnreadTokens
from llmbus.kernels.interface import PAGE_TOKENS, ForwardBatch, SequenceChunk
from llmbus.kernels.paged_attention import AttentionPlan, PagedCache
from llmbus.protocol.values import collapse_spaces

_ATTENTION_NAME = "llmbus"
# This keyword carries a `_ForwardContext` through the model to its attention.
_CONTEXT_KEYWORD = "llmbus_step"
# Keywords that reach an attention function and do not change its result.
_HARMLESS = {"dropout", "position_ids", "use_cache", "cache_position", "return_dict", "is_causal"}


class NotPageable(Exception):
    """The model does something that paged attention would only approximate."""


class _ForwardContext:
    """One forward's attention plan, and the layers' KV caches in the order that they are used."""

    def __init__(self, pieces: list[SequenceChunk], caches: list[PagedCache], pages: int) -> None:
        self.plan = AttentionPlan(ForwardBatch(pieces))
        self.windows: list[int | None] = []
        self.caches = caches
        self._pages = pages

    def next_cache(self, window: int | None, key: Tensor, value: Tensor) -> PagedCache:
        self.windows.append(window)
        if len(self.caches) < len(self.windows):
            self.caches.append(PagedCache(self._pages, key, value))
        return self.caches[len(self.windows) - 1]


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, rows, dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    ctx = others.pop(_CONTEXT_KEYWORD, None) or _temporary_context(query.shape[2])
    unknown = [name for name, given in others.items() if name not in _HARMLESS and _is_set(given)]
    if unknown or attention_mask is not None:
        raise NotPageable(f"its attention takes {', '.join(unknown) or 'a mask of its own'}")
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    key = key.to(value.dtype)
    cache = ctx.next_cache(sliding_window, key, value)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    cache.write(ctx.plan, key, value)
    out = cache.attend(ctx.plan, query.to(value.dtype), scale, sliding_window, softcap)
    return out[None], None


def _temporary_context(rows: int) -> _ForwardContext:
    """Makes a temporary cache, for a call of the model that does not come from the runner."""
    pages = -(-rows // PAGE_TOKENS)
    return _ForwardContext([SequenceChunk(0, rows, range(pages))], [], pages)


def _is_set(value: object) -> bool:
    return value is not None and value is not False


AttentionInterface.register(_ATTENTION_NAME, _attention)


def plug_in(model: Any, context: int) -> list[LayerCache]:
    """Switches the model to paged attention, and returns the size of each layer's KV cache.

    Raises NotPageable, and leaves the model as it was, if its results would change.
    """
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or []
    if model.config.is_encoder_decoder:
        raise NotPageable("it is an encoder-decoder")
    if model.is_remote_code():
        raise NotPageable("it runs remote code")
    if set(kinds) - ATTENTION_LAYERS:
        raise NotPageable("it has layers other than attention")
    if not model._supports_attention_backend or getattr(config, "num_kv_shared_layers", None):
        raise NotPageable("its attention cannot be replaced")
    if (short_rope_limit(model) or context) < context:
        raise NotPageable("its rope changes with the length of the text")

    expected = probe.plain_logits(model, probe.TOKENS)
    before = model.config._attn_implementation
    try:
        model.set_attn_implementation(_ATTENTION_NAME)
        found, ctx = _probe(model)
        if len(ctx.windows) < config.num_hidden_layers:
            raise NotPageable("not every layer goes through its attention function")
        slides = "sliding_attention" in kinds or not kinds
        window = (getattr(config, "sliding_window", None) or context) if slides else context
        if window < context and not any(ctx.windows):
            raise NotPageable("its sliding window is only in its mask")
        if not probe.agree(model, found, expected):
            raise NotPageable("paged attention changes its results")
    except Exception as error:
        model.set_attn_implementation(before)
        raise NotPageable(collapse_spaces(str(error))) from None
    return [LayerCache(each.keys.device, each.token_bytes) for each in ctx.caches]


@torch.inference_mode()
def _probe(model: Any) -> tuple[Tensor, _ForwardContext]:
    """Computes the probe's logits in two steps, each time packed behind another sequence."""
    caches: list[PagedCache] = []
    logits = []
    for start, end in (0, 2), (2, len(probe.TOKENS)):
        ctx = _ForwardContext([SequenceChunk(0, 3, [0]), SequenceChunk(start, end, [1])], caches, 2)
        tokens = [3, 4, 6, *probe.TOKENS[start:end]]
        logits.append(_forward(model, ctx, tokens, list(range(3, len(tokens)))))
    return torch.cat(logits), ctx


def _forward(
    model: Any, ctx: _ForwardContext, tokens: list[int] | Tensor, wanted: list[int]
) -> Tensor:
    """Runs the packed tokens, and returns the logits of the rows `wanted`: [rows, vocabulary]."""
    device = input_device(model)
    ids, positions = (
        torch.as_tensor(values, dtype=torch.long).to(device, non_blocking=True)
        for values in (tokens, ctx.plan.positions)
    )
    inputs = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False}

    def keep_wanted(_head: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        """Selects the rows before the LM head, whose input alone says which GPU they are on."""
        hidden = arguments[0]
        return hidden[:, torch.tensor(wanted).to(hidden.device, non_blocking=True)]

    with model.get_output_embeddings().register_forward_pre_hook(keep_wanted):
        logits: Tensor = model(**inputs, **{_CONTEXT_KEYWORD: ctx}).logits[0]
    return logits.float()


class PagedRunner:
    def __init__(self, model: Any, switch: PeftSwitch, pages: int) -> None:
        self.cache = CacheSpec(pages, PAGE_TOKENS, shares_prefix=True, rolls_back=True, forks=True)
        self._model = model
        self._switch = switch
        self._caches: list[PagedCache] = []
        if any(each.is_cuda for each in model.parameters()):
            with torch.inference_mode():  # allocates the cache now, so too large a one fails here
                _forward(
                    model,
                    _ForwardContext([SequenceChunk(0, 1, [0])], self._caches, pages),
                    [0],
                    [0],
                )

    def admit(self, job: Job) -> None:
        self._switch.install(job.adapter)

    def release(self, sequence: int) -> None:
        """Does nothing, since all of a sequence's state is in pages."""

    def forward(self, batch: StepBatch) -> StepResult:
        return self.forward_ahead(batch, None)

    def forward_ahead(self, batch: StepBatch, unread: UnreadTokens | None) -> StepResult:
        for source, target in batch.copies:
            for cache in self._caches:
                cache.copy_page(source, target)
        logits: dict[Span, Tensor] = {}
        for group in self._switch.by_adapter(batch.spans):
            tokens: list[int] = []
            wanted: list[int] = []
            for span in group:
                tokens += span.tokens
                wanted += range(len(tokens) - span.logits, len(tokens))
            pieces = [SequenceChunk(span.start, span.end, span.pages) for span in group]
            ctx = _ForwardContext(pieces, self._caches, self.cache.pages)
            ids = unread.fill_in(tokens, group) if unread else tokens
            # A quantized head cannot take an empty input, so there is always one row.
            rows = _forward(self._model, ctx, ids, wanted or [0])[: len(wanted)]
            logits.update(zip(group, rows.split([span.logits for span in group]), strict=True))
        return StepResult(torch.cat([logits[span] for span in batch.spans]))
