"""A Hugging Face tokenizer, as the text layer wants it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from llguidance import LLTokenizer


class HfTokenizer:
    def __init__(
        self, tokenizer: Any, eos_ids: int | Collection[int] | None = None, rows: int | None = None
    ) -> None:
        """`eos_ids` come from a generation config, and `rows` are those of the embedding."""
        self._tokenizer = tokenizer
        # Straight to Rust where it can: the wrapper costs more than decoding a few tokens does.
        self._fast = getattr(tokenizer, "backend_tokenizer", None)
        if self._fast:
            self._fast.no_truncation()
            self._fast.no_padding()
        added = tokenizer.added_tokens_decoder.items()
        special = set(tokenizer.all_special_ids)
        self.special_tokens: Mapping[str, int] = {
            t.content: i for i, t in added if t.special or i in special
        }
        self.added_tokens: Mapping[str, int] = {
            t.content: i for i, t in added if t.content not in self.special_tokens
        }
        ends = [eos_ids] if isinstance(eos_ids, int) else eos_ids or []
        self.eos_ids = frozenset({*ends, tokenizer.eos_token_id} - {None})
        self._all_ids: int = max(tokenizer.get_vocab().values()) + 1
        self.size = min(self._all_ids, rows or self._all_ids)
        templates = tokenizer.chat_template
        self.chat_template = (
            "".join(templates.values()) if isinstance(templates, dict) else templates
        )

        bare, framed = self.encode("a"), tokenizer.encode("a")
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
        self.prefix: Sequence[int] = framed[:start]
        self.suffix: Sequence[int] = framed[start + len(bare) :]

    def encode(self, text: str) -> list[int]:
        if self._fast:  # the batch form is the one that releases the GIL
            return list(self._fast.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        if self._fast:
            return str(self._fast.decode(ids, skip_special_tokens=False))
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def render_chat(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None, *, prompt: bool
    ) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False
            )
        )

    def for_constraints(self) -> LLTokenizer:
        if not self._fast:
            raise ValueError("it is not a fast tokenizer")
        return LLTokenizer(self._fast.to_str(), self._all_ids, sorted(self.eos_ids) or None)
