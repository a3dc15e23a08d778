"""Tokenizing such that a control token typed by a user stays text.

`escape` puts an invisible mark inside every control token that a text spells. The mark travels in
`history`, so it holds on later turns. `encode` cuts the text at each mark and drops it, so the
tokenizer never sees the token whole and the model never sees the mark.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from llmbus.text.markup import any_of

MARK = "\u2060"  # WORD JOINER
Escape = Callable[[str, Collection[int]], str]  # of a text, but for the tokens to keep


class Tokenizer(Protocol):
    """What a back end knows about its model's text. Safe to call from any thread."""

    special_tokens: Mapping[str, int]
    added_tokens: Mapping[str, int]  # not special, but matched whole all the same
    eos_ids: frozenset[int]
    size: int
    prefix: Sequence[int]  # what it puts around any text: a BOS,
    suffix: Sequence[int]  # or an encoder's EOS
    chat_template: str | None

    def encode(self, text: str) -> list[int]:
        """Recognises control tokens and adds none."""

    def decode(self, ids: Sequence[int]) -> str:
        """Keeps control tokens."""

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        /,
        *,
        prompt: bool,
        **variables: Any,
    ) -> str:
        """Runs the chat template; with `prompt`, up to where the model's turn begins."""


class Codec:
    def __init__(self, tokenizer: Tokenizer, markup: str) -> None:
        """`markup` is the templates' text: added tokens that appear in it are control tokens."""
        self.tokenizer = tokenizer
        self.controls = dict(tokenizer.special_tokens) | {
            token: token_id
            for token, token_id in tokenizer.added_tokens.items()
            if re.fullmatch(r"[<\[]\S.*[>\]]", token) and token in markup
        }
        tails: dict[str, list[str]] = {}
        for token in self.controls:
            if len(token) > 1:
                tails.setdefault(token[: _cut(token)], []).append(token[_cut(token) :])
        places = [f"{re.escape(head)}(?={MARK}*(?:{any_of(rest)}))" for head, rest in tails.items()]
        self._place = re.compile("|".join(places) or "(?!)")  # matches up to where a mark goes
        self._anchor = next(iter(self.controls), "")

    def escape(self, text: str, *, keep: Collection[int] = ()) -> str:
        """Marks spelled-out control tokens, other than those whose id is in `keep`."""
        kept = tuple(token for token, id_ in self.controls.items() if id_ in keep) if keep else ()
        return self._place.sub(
            lambda found: found[0] + ("" if text.startswith(kept, found.start()) else MARK), text
        )

    def escape_all(self, value: Any) -> Any:
        """Escapes every string in a JSON value, keys included."""
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape_all(item) for key, item in value.items()}
        return [self.escape_all(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        """With `continues`, the text follows other tokens and gets no leading space."""
        ids: list[int] = []
        start = 0
        cuts = [found.end() for found in self._place.finditer(text)] if MARK in text else []
        for cut in [*(cut for cut in cuts if text[cut] == MARK), len(text)]:
            # Some tokenizers put a space before a text, but not after a control token.
            anchor = self._anchor if continues or start else ""
            ids += self.tokenizer.encode(anchor + text[start:cut])[bool(anchor) :]
            start = cut + 1
        return ids

    def frame(self, ids: list[int], *, add_prefix: bool) -> list[int]:
        """Makes a whole prompt of `ids`: it has one BOS, whoever wrote it."""
        prefix = list(self.tokenizer.prefix)
        while prefix and ids[: 2 * len(prefix)] == 2 * prefix:
            ids = ids[len(prefix) :]
        if add_prefix and ids[: len(prefix)] != prefix:
            ids = prefix + ids
        return [*ids, *self.tokenizer.suffix] if add_prefix else ids


def _cut(token: str) -> int:
    """Before the first letter, where tokenizers would split the plain text anyway."""
    return next((i for i, character in enumerate(token) if i and character.isalnum()), 1)
