"""A tokenizer as plain data, which can be stored and then run without importing transformers."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec
import tokenizers
from llguidance import LLTokenizer

from llmbus.model_files.tokenizer.chat_template import ChatTemplates

# Printable bytes stand for themselves, and the others for the letters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


class TokenizerSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A tokenizer as data. The fields that the `Tokenizer` protocol also has mean the same here."""

    tokenizer_json: str  # in the format of the `tokenizers` library
    id_count: int  # the highest id, plus one
    size: int  # less than `id_count` if the model has no rows for the last ids
    special_tokens: dict[str, int]
    added_tokens: dict[str, int]
    eos_ids: list[int]
    prefix: list[int]
    suffix: list[int]
    chat_templates: dict[str, str]
    template_variables: dict[str, str]
    literal_words: dict[int, str]  # added tokens that a byte-level decoder would misread


class SpecTokenizer:
    """Implements the `Tokenizer` protocol from a spec, with the `tokenizers` library alone."""

    def __init__(self, spec: TokenizerSpec, backend: Any = None) -> None:
        """`backend` is the spec's JSON already parsed, from a caller that has it."""
        self._spec = spec
        self._backend = (
            tokenizers.Tokenizer.from_str(spec.tokenizer_json) if backend is None else backend
        )
        self._templates = ChatTemplates(spec.chat_templates, spec.template_variables)
        self.special_tokens: Mapping[str, int] = spec.special_tokens
        self.added_tokens: Mapping[str, int] = spec.added_tokens
        self.eos_ids = frozenset(spec.eos_ids)
        self.size = spec.size
        self.prefix: Sequence[int] = spec.prefix
        self.suffix: Sequence[int] = spec.suffix
        self.chat_template = self._templates.text

    def encode(self, text: str) -> list[int]:
        # The batch form is the one that releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def decode(self, ids: Sequence[int]) -> str:
        words = self._spec.literal_words
        if not words:
            return self._decode(ids)
        runs = ((literal, list(run)) for literal, run in groupby(ids, words.__contains__))
        return "".join(
            "".join(words[i] for i in run) if literal else self._decode(run)
            for literal, run in runs
        )

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        if word := self._spec.literal_words.get(token):
            return word.encode()
        return piece_bytes(self._backend.id_to_token(token) or "")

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

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def for_constraints(self) -> LLTokenizer:
        spec = self._spec
        if not spec.tokenizer_json:
            raise ValueError("it is not a fast tokenizer")
        tokenizer_json = _for_llguidance(spec, self.get_vocab())
        return LLTokenizer(tokenizer_json, spec.id_count, spec.eos_ids or None)


def piece_bytes(piece: str) -> bytes:
    """Returns the bytes of a vocabulary's piece, which spells a byte as <0xE5> or as one letter."""
    if found := re.fullmatch("<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(found[1])
    return bytes(map(_BYTES.__getitem__, piece)) if _BYTES.keys() >= set(piece) else piece.encode()


def reads_as_bytes(word: str) -> bool:
    """Returns whether a byte-level decoder would read a letter of `word`, like "ü", as a byte."""
    return not word.isascii() and _BYTES.keys() >= set(word)


def added_token(token: str, token_id: int, *, special: bool) -> dict[str, Any]:
    """Returns an entry of the JSON's `added_tokens`, for a token matched by its exact spelling."""
    exact = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"id": token_id, "content": token, "special": special, **exact}


def _for_llguidance(spec: TokenizerSpec, vocab: dict[str, int]) -> str:
    """Returns the tokenizer's JSON, mended for llguidance.

    llguidance panics if ids are skipped, and misreads the literal words. Both become special
    tokens, which no constraint allows. Other tokens can still spell the words.
    """
    words = spec.literal_words
    vocab = {token: i for token, i in vocab.items() if i not in words}
    ids = set(vocab.values())
    gaps = {f"<|gap {i}|>": i for i in range(max(ids | words.keys()) + 1) if i not in ids}
    if not gaps:
        return spec.tokenizer_json
    pipeline = msgspec.json.decode(spec.tokenizer_json)
    pipeline["model"]["vocab"] = vocab | gaps
    pipeline["added_tokens"] = [
        token for token in pipeline["added_tokens"] if token["id"] not in words
    ]
    pipeline["added_tokens"] += [added_token(token, i, special=True) for token, i in gaps.items()]
    return msgspec.json.encode(pipeline).decode()
