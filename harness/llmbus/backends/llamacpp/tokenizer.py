"""A GGUF file's tokenizer, run by llama.cpp, and its chat template."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import llama_cpp as llama
from llguidance import LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab

from llmbus.backends.llamacpp.bindings import LlamaModel
from llmbus.model_files.tokenizer.chat_template import ChatTemplates

_SPECIAL = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN


class GgufTokenizer:
    def __init__(self, weights: LlamaModel) -> None:
        self._vocab = vocab = weights.vocab
        self._piece = cache(self._read_piece)
        self.size: int = llama.llama_vocab_n_tokens(vocab)
        kinds = [llama.llama_vocab_get_attr(vocab, token) for token in range(self.size)]

        def of_kind(mask: int) -> dict[str, int]:
            return {self._spell(token): token for token, kind in enumerate(kinds) if kind & mask}

        self.special_tokens: Mapping[str, int] = of_kind(_SPECIAL)
        self.added_tokens: Mapping[str, int] = of_kind(llama.LLAMA_TOKEN_ATTR_USER_DEFINED)
        self.eos_ids = frozenset(t for t in range(self.size) if llama.llama_vocab_is_eog(vocab, t))
        bos, eos = llama.llama_vocab_bos(vocab), llama.llama_vocab_eos(vocab)
        adds_bos = llama.llama_vocab_get_add_bos(vocab) and bos >= 0
        self.prefix: Sequence[int] = [bos] if adds_bos else []
        self.suffix: Sequence[int] = []
        self._adds_space = b"".join(map(self._piece, self.encode("a"))) == b" a"

        stored = {
            "default": llama.llama_model_chat_template(weights.handle, None),
            "tool_use": llama.llama_model_chat_template(weights.handle, b"tool_use"),
        }
        self._templates = ChatTemplates(
            {name: source.decode(errors="replace") for name, source in stored.items() if source},
            {"bos_token": self._spell(bos), "eos_token": self._spell(eos)},
        )
        self.chat_template = self._templates.text

    def encode(self, text: str) -> list[int]:
        data = text.encode(errors="replace")
        room = len(data) + 1
        while True:
            ids = (llama.llama_token * room)()
            length = llama.llama_tokenize(self._vocab, data, len(data), ids, room, False, True)
            if length >= 0:
                return list(ids[:length])
            room = -length

    def decode(self, ids: Sequence[int]) -> str:
        # Not `llama_detokenize`: for some models it drops the space before punctuation.
        text = b"".join(map(self._piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def token_bytes(self, token: int) -> bytes:
        return self._piece(token)

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        /,
        *,
        prompt: bool,
        **variables: Any,
    ) -> str:
        return self._templates.render(messages, tools, prompt=prompt, **variables)

    def for_constraints(self) -> LLTokenizer:
        return lltokenizer_from_vocab(self._vocab, eos_token=sorted(self.eos_ids) or None)

    def _spell(self, token: int) -> str:
        return self._piece(token).decode(errors="replace")

    def _read_piece(self, token: int) -> bytes:
        if not 0 <= token < self.size:  # llama.cpp would abort the process
            return b""
        room = 64
        while True:
            buffer = ctypes.create_string_buffer(room)
            length = llama.llama_token_to_piece(self._vocab, token, buffer, room, 0, True)
            if length >= 0:
                return buffer.raw[:length]
            room = -length
