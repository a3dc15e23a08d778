"""Wraps a tokenizer that transformers loaded, or turns it into a `TokenizerSpec` for storing."""

from collections.abc import Collection, Sequence
from typing import Any

from llmbus.model_files.tokenizer.spec import (
    SpecTokenizer,
    TokenizerSpec,
    piece_bytes,
    reads_as_bytes,
)
from llmbus.model_files.tokenizer.tokenizer_json import to_json
from llmbus.text.passages import Frame, Frames

EosIds = int | Collection[int] | None


def spec_from_hf(
    tokenizer: Any, eos_ids: EosIds = None, rows: int | None = None
) -> TokenizerSpec | None:
    """Returns the tokenizer as plain data, or None if it needs Python code and so `HfTokenizer`.

    `eos_ids` come from the model's configs, and `rows` is the number of its embeddings.
    """
    encodes_for_itself = _overrides(tokenizer, "encode") or tokenizer.split_special_tokens
    if encodes_for_itself or _renders_for_itself(tokenizer):
        return None
    spec = _describe(tokenizer, eos_ids, rows)
    return spec if spec.tokenizer_json else None


def frames_from_hf(tokenizer: Any) -> Frames:
    """Learns which special tokens go around one text and around a pair, by encoding samples."""

    def frame(*texts: str) -> Frame:
        found = tokenizer(*texts, return_special_tokens_mask=True)
        types = found.get("token_type_ids") or [0] * len(found["input_ids"])
        # Each text is reduced to its first token, which becomes the frame's placeholder for it.
        counts = (len(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
        firsts = (place == 0 for count in counts for place in range(count))
        tokens = zip(found["input_ids"], types, found["special_tokens_mask"], strict=True)
        return Frame([(i if added else None, t) for i, t, added in tokens if added or next(firsts)])

    return Frames(frame("a"), frame("a", "b"))


class HfTokenizer(SpecTokenizer):
    """Calls transformers only for a slow tokenizer's ids and text, or for its own chat format."""

    def __init__(self, tokenizer: Any, eos_ids: EosIds = None, rows: int | None = None) -> None:
        self._tokenizer = tokenizer
        self._is_slow = not hasattr(tokenizer, "backend_tokenizer")
        self._renders_for_itself = _renders_for_itself(tokenizer)
        backend = tokenizer if self._is_slow else tokenizer.backend_tokenizer
        super().__init__(_describe(tokenizer, eos_ids, rows), backend)

    def encode(self, text: str) -> list[int]:
        if self._is_slow:
            return list(self._tokenizer.encode(text, add_special_tokens=False))
        return super().encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        if self._is_slow:
            return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        return super().decode(ids)

    def token_bytes(self, token: int) -> bytes:
        if self._is_slow:
            return piece_bytes(str(self._tokenizer.convert_ids_to_tokens(token)))
        return super().token_bytes(token)

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        /,
        *,
        prompt: bool,
        **variables: Any,
    ) -> str:
        if self._renders_for_itself:
            options = {"tools": tools, "add_generation_prompt": prompt, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(messages, **variables | options))
        return super().render_chat(messages, tools, prompt=prompt, **variables)


def _describe(tokenizer: Any, eos_ids: EosIds, rows: int | None) -> TokenizerSpec:
    added = tokenizer.added_tokens_decoder.items()
    special_ids = set(tokenizer.all_special_ids)
    special = {t.content: i for i, t in added if t.special or i in special_ids}
    ends = [eos_ids] if isinstance(eos_ids, int) else eos_ids or []
    id_count = max(tokenizer.get_vocab().values()) + 1
    templates = tokenizer.chat_template or {}
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
    return TokenizerSpec(
        tokenizer_json=to_json(tokenizer),
        id_count=id_count,
        size=min(id_count, rows or id_count),
        special_tokens=special,
        added_tokens={t.content: i for i, t in added if t.content not in special},
        eos_ids=sorted({*ends, tokenizer.eos_token_id} - {None}),
        prefix=framed[:start],
        suffix=framed[start + len(bare) :],
        chat_templates={"default": templates} if isinstance(templates, str) else dict(templates),
        template_variables=dict(tokenizer.special_tokens_map),
        literal_words=_literal_words(tokenizer),
    )


def _literal_words(tokenizer: Any) -> dict[int, str]:
    """Returns the added tokens that a byte-level decoder would misread as encoded bytes."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or "ByteLevel" not in repr(backend.decoder):
        return {}
    words = {i: t.content for i, t in tokenizer.added_tokens_decoder.items()}
    # One that is in the BPE's own vocabulary too does stand for those bytes.
    model = backend.model
    return {i: w for i, w in words.items() if reads_as_bytes(w) and model.token_to_id(w) is None}


def _renders_for_itself(tokenizer: Any) -> bool:
    return _overrides(tokenizer, "apply_chat_template") or _overrides(
        tokenizer, "get_chat_template"
    )


def _overrides(tokenizer: Any, method: str) -> bool:
    from transformers import PreTrainedTokenizerBase

    return getattr(type(tokenizer), method) is not getattr(PreTrainedTokenizerBase, method)
