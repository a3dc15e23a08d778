"""Every other model: its own forward and its own cache, with requests taking turns.

It is driven as `generate` drives it, the whole prompt at once and then a token at a time, since
that is all that recurrent models and remote code can be trusted with.
"""

import inspect
from collections.abc import Sequence as Many
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llmbus.backends.transformers.through_peft import PeftSwitch
from llmbus.engine.jobs import Job
from llmbus.engine.pages import PageTable
from llmbus.engine.scheduler import Sequence, Span
from llmbus.kernels.interface import PAGE_TOKENS

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _State:
    cache: Any = None
    seen: int = 0
    encoded: Any = None


class OwnCacheRunner:
    def __init__(self, model: Any, switch: PeftSwitch, pages: int, *, keep_cache: bool) -> None:
        self.table = PageTable(pages, PAGE_TOKENS, caching=False)  # only to bound the memory
        self._model = model
        self._switch = switch
        self._accepts = inspect.signature(model.forward).parameters
        names = [name for name in _CACHE_NAMES if name in self._accepts and keep_cache]
        self._cache_name = names[0] if names else None
        self._states: dict[Sequence, _State] = {}

    def admit(self, job: Job) -> None:
        self._switch.install(job.adapter)

    def forward(self, spans: Many[Span]) -> Tensor:
        self._states = {s: state for s, state in self._states.items() if s.holding.pages}
        rows: dict[Span, list[Tensor]] = {}
        for group in self._switch.each(spans):
            for span in group:
                ends = range(span.end - span.logits + 1, span.end + 1)
                rows[span] = [self._next_logits(span.sequence, end) for end in ends]
        found = [row for span in spans for row in rows[span]]
        return torch.stack(found).float() if found else torch.empty(0, 0)

    def _next_logits(self, sequence: Sequence, end: int) -> Tensor:
        state = self._states.setdefault(sequence, _State())
        tokens, model = sequence.tokens[:end], self._model
        inputs: dict[str, Any] = {"use_cache": bool(self._cache_name)}
        ids_name = "input_ids"
        if model.config.is_encoder_decoder:
            source = sequence.job.score_from or len(sequence.job.prompt)
            if self._cache_name is None:
                inputs["input_ids"] = self._tensor(tokens[:source])
            else:
                state.encoded = state.encoded or model.get_encoder()(self._tensor(tokens[:source]))
                inputs["encoder_outputs"] = state.encoded
            tokens = [model.generation_config.decoder_start_token_id, *tokens[source:]]
            ids_name = "decoder_input_ids"

        if state.cache is None or state.seen != len(tokens) - 1:
            state.cache, state.seen = None, 0
        inputs[ids_name] = self._tensor(tokens[state.seen :])
        if self._cache_name:
            inputs[self._cache_name] = state.cache
            if "position_ids" in self._accepts:
                inputs["position_ids"] = self._tensor(range(state.seen, len(tokens)))
        if "logits_to_keep" in self._accepts:
            inputs["logits_to_keep"] = 1
        output = self._switch.model(**inputs, return_dict=True)
        if self._cache_name:
            state.cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
            state.seen = len(tokens)
        logits: Tensor = output.logits[0, -1]
        return logits

    def _tensor(self, values: Many[int]) -> Tensor:
        device = self._model.device
        return torch.tensor([list(values)]).to("cpu" if device.type == "meta" else device)
