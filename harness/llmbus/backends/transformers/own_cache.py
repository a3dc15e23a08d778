"""The model runner of last resort, which uses a model's own cache and runs one sequence at a time.

It drives the model as transformers' `generate` does, the whole prompt at once and then a token at a
time, since recurrent models and remote code can be trusted with nothing else. A plain decoder
prefills a long prompt in chunks, so that its attention scores fit in memory.
"""

import copy
import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from llmbus.backends.transformers import probe
from llmbus.backends.transformers.peft_switch import PeftSwitch
from llmbus.backends.transformers.placement import LayerCache, input_device, layer_devices
from llmbus.engine.jobs import Adapter, Job
from llmbus.engine.step_batch import CacheSpec, Span, StepBatch
from llmbus.execution.runner import StepResult
from llmbus.kernels.interface import PAGE_TOKENS
from llmbus.kernels.paged_attention import SCORE_BYTES, WORKING_BYTES
from llmbus.model_files.adapters.peft_files import PeftAdapter

log = logging.getLogger(__name__)

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_LONGEST_CHUNK = 2048
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _SequenceState:
    """What the runner keeps for one sequence between steps."""

    prompt_length: int
    cache: Any = None
    seen: int = 0  # tokens that are in `cache`
    encoded: Any = None  # the encoder's output, in an encoder-decoder

    def fork(self) -> "_SequenceState":
        """Copies the cache, which models write to in place, and shares the encoder's output."""
        return replace(self, cache=copy.deepcopy(self.cache))


def layer_caches(model: Any) -> list[LayerCache]:
    """Estimates each layer's cache as full keys and values, which few of these models exceed."""
    config = model.config.get_text_config()
    width = model.get_input_embeddings().weight.shape[1]
    devices = layer_devices(model, getattr(config, "num_hidden_layers", 32))
    return [LayerCache(device, 2 * width * model.dtype.itemsize) for device in devices]


def short_rope_limit(model: Any) -> int | None:
    """Returns the length past which LongRoPE (as in Phi-3.5) rotates every position differently."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


class OwnCacheRunner:
    def __init__(self, model: Any, switch: PeftSwitch, pages: int) -> None:
        self._model = model
        self._switch = switch
        self._device = input_device(model)
        self._accepts = inspect.signature(type(model).forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepts), None)
        self._short_rope_limit = short_rope_limit(model)
        self._states: dict[int, _SequenceState] = {}
        self._decoder_start = _decoder_start(model) if model.config.is_encoder_decoder else []
        self._takes_chunks = False  # whether it can take several tokens after those in its cache
        # The most attention scores a head may hold, or None for no limit.
        self._chunk_scores: int | None = None
        forks = self._cache_works(forking=True)
        if not forks and not self._cache_works(forking=False):
            log.warning("the model has no usable cache, so each token recomputes the whole text")
            self._cache_name = None
        if self._cache_name:
            self._probe_chunked_prefill()
        # No pages are allocated. The scheduler counts them only to bound the memory.
        self.cache = CacheSpec(pages, PAGE_TOKENS, forks=forks, chunked_prefill=False)

    def admit(self, job: Job) -> None:
        self._switch.install(job.adapter)

    def release(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def forward(self, batch: StepBatch) -> StepResult:
        for source, target in batch.forks:
            self._states[target] = self._states[source].fork()
        rows: dict[Span, Tensor] = {}
        # Prompts first, so that one that runs out of memory leaves the streams as they were.
        for group in self._switch.by_adapter(
            sorted(batch.spans, key=lambda span: -len(span.tokens))
        ):
            for span in group:
                state = self._take_state(span)
                rows[span] = self._run(state, span.tokens_from(0), span.logits, span.adapter)
                self._states[span.sequence] = state
        return StepResult(torch.cat([rows[span] for span in batch.spans]))

    def _take_state(self, span: Span) -> _SequenceState:
        """Removes and returns a sequence's state, so that a forward that fails loses it whole."""
        state = self._states.pop(span.sequence, None)
        # A fork has its source's tokens, but an encoder may have read more or fewer of them.
        fits = state and state.prompt_length == span.prompt_length
        return state if state and fits else _SequenceState(span.prompt_length)

    def _run(
        self, state: _SequenceState, tokens: list[int], rows: int, adapter: Adapter | None = None
    ) -> Tensor:
        """Returns the logits [rows, vocabulary] of the last `rows` tokens, and updates `state`."""
        whole = isinstance(adapter, PeftAdapter) and adapter.reads_whole_input
        follows_on = state.seen == len(self._decoder_tokens(state, tokens)) - rows
        follows_on &= rows == 1 or self._takes_chunks
        if state.cache is None or not follows_on or state.seen == self._short_rope_limit:
            state.cache, state.seen = None, 0
        while self._chunk_scores and not whole:
            chunk = self._chunk_scores // min(len(tokens), state.seen + _LONGEST_CHUNK)
            end = state.seen + max(2, min(_LONGEST_CHUNK, chunk))
            if end >= len(tokens) - rows:
                break
            self._forward(state, tokens[:end], 1, whole=False)
        return self._forward(state, tokens, rows, whole=whole)

    def _decoder_tokens(self, state: _SequenceState, tokens: list[int]) -> list[int]:
        """Returns the decoder's input, which in an encoder-decoder leaves the prompt out."""
        if not self._decoder_start:
            return tokens
        return [*self._decoder_start, *tokens[state.prompt_length :]]

    def _forward(
        self, state: _SequenceState, tokens: list[int], rows: int, *, whole: bool
    ) -> Tensor:
        """Calls the model on the tokens that `state` has not seen, or on all of them if `whole`."""
        cache_name = None if whole else self._cache_name
        inputs: dict[str, Any] = {"use_cache": bool(cache_name), "return_dict": True}
        ids_name = "input_ids"
        if self._decoder_start:
            source = tokens[: state.prompt_length]
            if whole:
                inputs["input_ids"] = self._tensor(source)
            else:
                state.encoded = state.encoded or self._model.get_encoder()(self._tensor(source))
                inputs["encoder_outputs"] = state.encoded
            tokens, ids_name = self._decoder_tokens(state, tokens), "decoder_input_ids"
        inputs[ids_name] = self._tensor(tokens[state.seen :])
        if cache_name:
            inputs[cache_name] = state.cache
            if "position_ids" in self._accepts and self._model.is_remote_code():
                inputs["position_ids"] = self._tensor(range(state.seen, len(tokens)))
        if "logits_to_keep" in self._accepts:
            inputs["logits_to_keep"] = rows
        output = (self._switch.wrapped if whole else self._model)(**inputs)
        if cache_name:
            state.cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
            state.seen = len(tokens)
        logits: Tensor = output.logits[0, -rows:]
        return logits.float()

    @torch.inference_mode()
    def _cache_works(self, *, forking: bool) -> bool:
        """Tests that decoding with the model's cache gives the logits of a plain forward.

        A model that cannot run at all raises here, at start-up.
        """
        state = _SequenceState(prompt_length=2)
        ends = range(state.prompt_length, len(probe.TOKENS) + 1)
        name, self._cache_name = self._cache_name, None
        expected = self._run(_SequenceState(state.prompt_length), probe.TOKENS, len(ends))
        self._cache_name = name
        try:
            rows: list[Tensor] = []
            for end in ends:
                if forking and rows:  # a fork must go on whatever its source does next
                    source, state = state, state.fork()
                    self._run(source, [*probe.TOKENS[: end - 1], probe.TOKENS[0]], 1)
                rows.append(self._run(state, probe.TOKENS[:end], 1))
        except Exception:
            log.debug("the model's cache failed", exc_info=True)
            return False
        return state.cache is not None and probe.agree(self._model, torch.cat(rows), expected)

    @torch.inference_mode()
    def _probe_chunked_prefill(self) -> None:
        """Tests whether the model can prefill in chunks, and limits their size if it needs that."""
        state, whole = _SequenceState(prompt_length=2), _SequenceState(prompt_length=2)
        config = self._model.config.get_text_config()
        try:
            if not _is_plain_decoder(self._model):
                return
            scores = WORKING_BYTES // SCORE_BYTES // config.num_attention_heads
            expected = self._forward(whole, probe.TOKENS, 3, whole=False)
            self._forward(state, probe.TOKENS[:-3], 1, whole=False)
            found = self._forward(state, probe.TOKENS, 3, whole=False)
        except Exception:
            log.debug("the model cannot read a prompt in parts", exc_info=True)
            return
        self._takes_chunks = probe.agree(self._model, found, expected)
        # torch's own attention keeps no scores, unless it is given a mask.
        masks = getattr(config, "sliding_window", None) or getattr(config, "alibi", None)
        if self._takes_chunks and (masks or config._attn_implementation == "eager"):
            self._chunk_scores = scores

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor([list(values)]).to(self._device, non_blocking=True)


def _is_plain_decoder(model: Any) -> bool:
    """Returns whether it has only attention layers, and a RoPE that ignores the text's length."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    unusual = model.config.is_encoder_decoder or model.is_remote_code()
    return kinds <= ATTENTION_LAYERS and not unusual and rope not in ("longrope", "dynamic")


def _decoder_start(model: Any) -> list[int]:
    """Returns the tokens that `generate` puts before a reply.

    BART has a second such token, and mBART has its language's.
    """
    config = model.generation_config
    start = config.decoder_start_token_id
    tokens = [config.bos_token_id if start is None else start, config.forced_bos_token_id]
    if tokens[0] is None:
        raise ValueError("its config names no decoder_start_token_id")
    return [token for token in tokens if token is not None]
