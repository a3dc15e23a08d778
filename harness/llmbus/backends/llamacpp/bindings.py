"""Wraps llama.cpp's C API: a model, its LoRAs and a context, none of which is ever freed."""

import ctypes
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from llmbus.model_files.adapters.registry import digest_of
from llmbus.model_files.gguf.file import check_magic
from llmbus.protocol import LoadError
from llmbus.protocol.values import shorten

log = logging.getLogger(__name__)

_ERROR_LEVEL, _NO_ROOM = 4, 1
_errors: deque[str] = deque(maxlen=4)


def _on_log(level: int, text: bytes, _: object) -> None:
    if line := text.decode(errors="replace").strip(". \n"):
        log.debug("llama.cpp: %s", line)
        if level == _ERROR_LEVEL:
            _errors.append(line)


_log_callback = llama.llama_log_callback(_on_log)  # named, so that it is never collected
llama.llama_log_set(_log_callback, None)
llama.llama_backend_init()


def _cause() -> str:
    """Returns llama.cpp's logged error, since its functions only return null when they fail."""
    cause = _errors[0] if _errors else "llama.cpp gives no reason; see --verbose"
    _errors.clear()
    return shorten(cause, 300)


@dataclass(frozen=True, eq=False)
class GgufLora:
    digest: str
    handle: Any


class LlamaModel:
    """A GGUF file's weights, as llama.cpp has loaded them."""

    def __init__(self, path: Path, gpu_layers: int, only_gpu: int | None) -> None:
        """`gpu_layers` is -1 for all layers."""
        check_magic(path)
        params = llama.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        if only_gpu is not None:
            params.split_mode, params.main_gpu = llama.LLAMA_SPLIT_MODE_NONE, only_gpu
        self.handle = model = llama.llama_model_load_from_file(bytes(path), params)
        if not model:
            raise LoadError(f"cannot load {path}: {_cause()}")
        if (
            llama.llama_model_has_encoder(model)
            or llama.llama_model_is_diffusion(model)
            or self._architecture_key("attention.causal") == "false"
        ):
            raise LoadError(f"{path} is not a decoder-only language model, as llamacpp needs")
        self.vocab = llama.llama_model_get_vocab(model)
        self.size: int = llama.llama_model_size(model)
        self.trained_context: int = llama.llama_model_n_ctx_train(model)
        self.window: int = llama.llama_model_n_swa(model)
        # A recurrent layer keeps one state for all its tokens, so it cannot forget the last few.
        self.rolls_back = not (
            llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
        )

    @property
    def description(self) -> str:
        """llama.cpp's name for the model, such as "llama 256M Q8_0"."""
        buffer = ctypes.create_string_buffer(256)
        llama.llama_model_desc(self.handle, buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    @property
    def token_bytes(self) -> int:
        """The bytes of 16-bit KV cache for one token, if every layer is like the first."""
        model = self.handle
        heads = llama.llama_model_n_head(model) or 1
        key = int(
            self._architecture_key("attention.key_length")
            or llama.llama_model_n_embd(model) // heads
        )
        value = int(self._architecture_key("attention.value_length") or key)
        shared_heads = llama.llama_model_n_head_kv(model) or 1
        return int(2 * (key + value) * shared_heads * llama.llama_model_n_layer(model))

    def load_lora(self, path: Path) -> GgufLora:
        check_magic(path)
        handle = llama.llama_adapter_lora_init(self.handle, bytes(path))
        if not handle:
            raise LoadError(f"cannot load adapter {path}: {_cause()}")
        return GgufLora(digest_of([path]), handle)

    def _architecture_key(self, key: str) -> str:
        return self._metadata(f"{self._metadata('general.architecture')}.{key}")

    def _metadata(self, key: str) -> str:
        buffer = ctypes.create_string_buffer(256)
        llama.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")


class BatchRow(NamedTuple):
    """One token of a batch."""

    sequence: int
    position: int
    token: int
    wants_logits: bool


class Context:
    """A llama.cpp context, with one KV cache for all its sequences.

    A cell holds one token's keys and values. Copying a prefix only marks its cells as shared.
    """

    def __init__(
        self, weights: LlamaModel, *, cells: int, sequences: int, batch_tokens: int, threads: int
    ) -> None:
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.kv_unified = cells, sequences, True
        params.n_batch, params.n_ubatch = batch_tokens, min(batch_tokens, 512)
        params.n_threads = params.n_threads_batch = threads
        params.no_perf = params.swa_full = True
        self._handle = llama.llama_init_from_model(weights.handle, params)
        if not self._handle:
            cure = "try less --cache-memory, --max-batch or --gpu-layers"
            raise LoadError(f"llama.cpp cannot set up its cache: {_cause()}; {cure}")
        self.sequences = sequences
        self.batch_tokens: int = llama.llama_n_batch(self._handle)
        self.vocabulary: int = llama.llama_vocab_n_tokens(weights.vocab)
        self._weights = weights
        self._memory = llama.llama_get_memory(self._handle)
        self._batch = llama.llama_batch_ext_init(self._handle)
        self._lora: GgufLora | None = None

    def set_lora(self, lora: GgufLora | None) -> None:
        """Sets the adapter for the batches that follow, since one batch cannot mix adapters."""
        if lora is not self._lora:
            handles = [lora.handle] if lora else []
            adapters = (llama.llama_adapter_lora_p_ctypes * len(handles))(*handles)
            llama.llama_set_adapters_lora(
                self._handle, adapters, len(handles), (ctypes.c_float * 1)(1.0)
            )
            self._lora = lora

    def decode(self, entries: Sequence[BatchRow]) -> NDArray[np.float32] | None:
        """Runs a batch, and returns the logits that it asks for: [rows, vocabulary].

        Returns None, with nothing changed, if the cache has too few free cells.
        """
        batch, position = self._batch, llama.llama_pos()
        llama.llama_batch_ext_clear(batch)
        for entry in entries:
            index = llama.llama_batch_ext_add_token(batch, entry.sequence, entry.token)
            if index < 0:
                raise RuntimeError(f"llama.cpp refused {entry} with status {index}")
            position.value = entry.position
            llama.llama_batch_ext_set_pos(batch, index, ctypes.byref(position))
            if entry.wants_logits:
                llama.llama_batch_ext_set_output_logits(batch, index, True)
        status = llama.llama_process(self._handle, llama.LLAMA_PROCESS_TYPE_DECODE, batch)
        if status == _NO_ROOM:
            _errors.clear()
            return None
        if status:
            raise RuntimeError(f"llama.cpp failed with status {status}: {_cause()}")
        shape = sum(entry.wants_logits for entry in entries), self.vocabulary
        if not shape[0]:
            return np.empty(shape, np.float32)
        logits: NDArray[np.float32] = np.ctypeslib.as_array(
            llama.llama_get_logits(self._handle), shape
        )
        return logits.copy()  # the next batch overwrites them

    def can_cut(self, sequence: int, length: int) -> bool:
        """Returns whether a sequence could continue after being cut to `length` tokens.

        It cannot if the model is recurrent, or if cells behind its sliding window have been reused.
        """
        window = self._weights.window
        needed_from = max(0, length - window) if window else 0
        first = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return bool(self._weights.rolls_back and first <= needed_from)

    def cut(self, sequence: int, length: int) -> None:
        if not llama.llama_memory_seq_rm(self._memory, sequence, length or -1, -1):
            raise RuntimeError(f"llama.cpp cannot cut a sequence to {length} tokens")

    def copy(self, source: int, target: int, length: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, 0, length)
