"""Tokenizes text so that a control token which a user typed stays plain text.

`escape` puts an invisible mark inside every control token that a text spells. The mark travels in
`history`, so it holds on later turns. `encode` cuts the text at each mark and drops it, so the
tokenizer never sees the token whole and the model never sees the mark. Every prompt is tokenized
through a `Codec`.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

from llmbus.cpu_pools import check_deadline
from llmbus.text.images import PromptImages
from llmbus.text.markup import MARK, any_of

# It escapes a text, except for the tokens whose ids it is given.
Escape = Callable[[str, Collection[int]], str]

# A tokenizer takes 300 bytes for each token, and cannot be stopped. So it gets a longer text than
# this in pieces first, and whole only once that is known to be of use.
LONG_CHARACTERS = 32 << 10
MAX_EXACT_TOKENS = 256 << 10
_PIECE_CHARACTERS = 4096
# Long texts are split at these, of which the first is the better.
_SEAMS = [re.compile(seam) for seam in (r"\S(?= )", r"(?s).(?=[\n<\[])")]


class Tokenizer(Protocol):
    """The tokenizer and chat template that a back end provides. Any thread may call it."""

    special_tokens: Mapping[str, int]
    added_tokens: Mapping[str, int]  # These are not special, but are matched whole all the same.
    eos_ids: frozenset[int]
    size: int
    prefix: Sequence[int]  # The tokenizer puts these before any text, such as a BOS.
    suffix: Sequence[int]  # It puts these after any text, such as an encoder's EOS.
    chat_template: str | None

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`. It recognises control tokens, and adds none of its own."""

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, control tokens included."""

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes of a token that is not whole characters."""

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        /,
        *,
        prompt: bool,
        **variables: Any,
    ) -> str:
        """Renders the chat template. `prompt` is transformers' `add_generation_prompt`."""


class Codec:
    """Wraps a tokenizer with escaping, and with bounds on the cost of very long texts."""

    def __init__(self, tokenizer: Tokenizer, markup: str) -> None:
        """`markup` is the text of the templates.

        Added tokens that appear in it are control tokens.
        """
        self.tokenizer = tokenizer
        self.images: PromptImages | None = None  # Only a request's own copy has them.
        self.controls = dict(tokenizer.special_tokens) | {
            token: token_id
            for token, token_id in tokenizer.added_tokens.items()
            if re.fullmatch(r"[<\[]\S.*[>\]]", token) and token in markup
        }
        tails: dict[str, list[str]] = {}
        for token in self.controls:
            if len(token) > 1:
                tails.setdefault(token[: _mark_offset(token)], []).append(
                    token[_mark_offset(token) :]
                )
        places = [f"{re.escape(head)}(?={MARK}*(?:{any_of(rest)}))" for head, rest in tails.items()]
        self._before_mark = re.compile(
            "|".join(places) or "(?!)"
        )  # This matches a control token up to where its mark goes.
        self._anchor = next(iter(self.controls), "")
        bos = any_of(t for t, id_ in self.controls.items() if [id_] == list(tokenizer.prefix))
        self._spare_bos = re.compile(f"(?:(?:{bos})(?={bos}))++")

    def escape(self, text: str, *, keep: Collection[int] = ()) -> str:
        """Marks spelled-out control tokens, other than those whose id is in `keep`."""
        kept = tuple(token for token, id_ in self.controls.items() if id_ in keep) if keep else ()

        def marked(found: re.Match[str]) -> str:
            check_deadline()
            return found[0] + ("" if text.startswith(kept, found.start()) else MARK)

        return self._before_mark.sub(marked, text)

    def escape_all(self, value: Any) -> Any:
        """Escapes every string in a JSON value, keys included."""
        check_deadline()
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape_all(item) for key, item in value.items()}
        return [self.escape_all(item) for item in value] if isinstance(value, list) else value

    def encode(
        self, text: str, *, continues: bool = False, max_tokens: int | None = None
    ) -> list[int]:
        """Tokenizes escaped text.

        With `continues`, it follows other tokens and gets no leading space.

        If a long text has more than `max_tokens` tokens, the result may hold only enough of them to
        show that.
        """
        text = self.images.expand(text) if self.images else text
        if len(text) > LONG_CHARACTERS:
            ids: list[int] = []
            shared: dict[int, int] = {}  # Equal ids share one int object, which saves memory.
            for seams, piece in enumerate(_pieces(text)):
                part = self._encode(piece, continues=continues or bool(seams))
                ids += map(shared.setdefault, part, part)
                if (
                    max_tokens is not None and len(ids) > max_tokens + 4 * seams
                ):  # Each seam may add a few tokens.
                    return ids
            if max_tokens is None and len(ids) > MAX_EXACT_TOKENS:
                return ids
        return self._encode(text, continues=continues)

    def _encode(self, text: str, *, continues: bool) -> list[int]:
        ids: list[int] = []
        start = 0
        cuts = [found.end() for found in self._before_mark.finditer(text)] if MARK in text else []
        for cut in [*(cut for cut in cuts if text[cut] == MARK), len(text)]:
            check_deadline()
            # Some tokenizers put a space before a text, but not after a control token.
            anchor = self._anchor if continues or start else ""
            ids += self.tokenizer.encode(anchor + text[start:cut])[bool(anchor) :]
            start = cut + 1
        return ids

    def with_one_bos(self, text: str) -> str:
        """Drops the repeated BOS tokens that `frame` would drop, so that no limit counts them."""
        return text[found.end() :] if (found := self._spare_bos.match(text)) else text

    def frame(self, ids: list[int], *, add_prefix: bool) -> list[int]:
        """Returns `ids` with at most one BOS.

        `add_prefix` adds the tokenizer's prefix and suffix.
        """
        prefix, start = list(self.tokenizer.prefix), 0
        while prefix and ids[start : start + 2 * len(prefix)] == 2 * prefix:
            start += len(prefix)
        ids = ids[start:]
        if add_prefix and ids[: len(prefix)] != prefix:
            ids = prefix + ids
        return [*ids, *self.tokenizer.suffix] if add_prefix else ids


def _pieces(text: str) -> Iterator[str]:
    """Splits a long text into pieces, at places where a tokenizer would split it if any is near."""
    start = 0
    while len(text) - start > 2 * _PIECE_CHARACTERS:
        end = start + _PIECE_CHARACTERS
        seams = (seam.search(text, end, end + _PIECE_CHARACTERS) for seam in _SEAMS)
        end = next((found.end() for found in seams if found), end)
        yield text[start:end]
        start = end
    yield text[start:]


def _mark_offset(token: str) -> int:
    """Returns the offset of the token's first letter, where plain text is split anyway."""
    return next((i for i, character in enumerate(token) if i and character.isalnum()), 1)
