"""Tokenizing such that a control token typed by a user stays text.

`escape` puts an invisible mark inside every control token that a text spells. The mark travels in
`history`, so it holds on later turns. `encode` cuts the text at each mark and drops it, so the
tokenizer never sees the token whole and the model never sees the mark.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

from llmbus.cpu_pools import checkpoint
from llmbus.text.markup import any_of

MARK = "\u2060"  # WORD JOINER
Escape = Callable[[str, Collection[int]], str]  # of a text, but for the tokens to keep

# A tokenizer takes 300 bytes for each token, and cannot be stopped. So it gets a longer text than
# this in pieces first, and whole only once that is known to be of use.
LONG_CHARACTERS = 32 << 10
MOST_EXACT_TOKENS = 256 << 10
_PIECE_CHARACTERS = 4096
_SEAMS = [re.compile(seam) for seam in (r"\S(?= )", r"(?s).(?=[\n<\[])")]  # the best first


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

    def token_bytes(self, token: int) -> bytes:
        """Of one that is not whole characters."""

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
        bos = any_of(t for t, id_ in self.controls.items() if [id_] == list(tokenizer.prefix))
        self._spare_bos = re.compile(f"(?:(?:{bos})(?={bos}))++")

    def escape(self, text: str, *, keep: Collection[int] = ()) -> str:
        """Marks spelled-out control tokens, other than those whose id is in `keep`."""
        kept = tuple(token for token, id_ in self.controls.items() if id_ in keep) if keep else ()

        def marked(found: re.Match[str]) -> str:
            checkpoint()
            return found[0] + ("" if text.startswith(kept, found.start()) else MARK)

        return self._place.sub(marked, text)

    def escape_all(self, value: Any) -> Any:
        """Escapes every string in a JSON value, keys included."""
        checkpoint()
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape_all(item) for key, item in value.items()}
        return [self.escape_all(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, *, continues: bool = False, most: int | None = None) -> list[int]:
        """With `continues`, the text follows other tokens and gets no leading space.

        Of a long text with more than `most` tokens, it may return no more than shows that.
        """
        if len(text) > LONG_CHARACTERS:
            ids: list[int] = []
            shared: dict[int, int] = {}  # one object for each id
            for seams, piece in enumerate(_pieces(text)):
                part = self._encode(piece, continues=continues or bool(seams))
                ids += map(shared.setdefault, part, part)
                if most is not None and len(ids) > most + 4 * seams:  # a seam may add a few
                    return ids
            if most is None and len(ids) > MOST_EXACT_TOKENS:
                return ids
        return self._encode(text, continues=continues)

    def _encode(self, text: str, *, continues: bool) -> list[int]:
        ids: list[int] = []
        start = 0
        cuts = [found.end() for found in self._place.finditer(text)] if MARK in text else []
        for cut in [*(cut for cut in cuts if text[cut] == MARK), len(text)]:
            checkpoint()
            # Some tokenizers put a space before a text, but not after a control token.
            anchor = self._anchor if continues or start else ""
            ids += self.tokenizer.encode(anchor + text[start:cut])[bool(anchor) :]
            start = cut + 1
        return ids

    def with_one_bos(self, text: str) -> str:
        """Without the repeats that `frame` would drop, so that they count against no limit."""
        return text[found.end() :] if (found := self._spare_bos.match(text)) else text

    def frame(self, ids: list[int], *, add_prefix: bool) -> list[int]:
        """Makes a whole prompt of `ids`: it has one BOS, whoever wrote it."""
        prefix, start = list(self.tokenizer.prefix), 0
        while prefix and ids[start : start + 2 * len(prefix)] == 2 * prefix:
            start += len(prefix)
        ids = ids[start:]
        if add_prefix and ids[: len(prefix)] != prefix:
            ids = prefix + ids
        return [*ids, *self.tokenizer.suffix] if add_prefix else ids


def _pieces(text: str) -> Iterator[str]:
    """Cut where a tokenizer would cut anyway, if there is such a place near."""
    start = 0
    while len(text) - start > 2 * _PIECE_CHARACTERS:
        end = start + _PIECE_CHARACTERS
        seams = (seam.search(text, end, end + _PIECE_CHARACTERS) for seam in _SEAMS)
        end = next((found.end() for found in seams if found), end)
        yield text[start:end]
        start = end
    yield text[start:]


def _cut(token: str) -> int:
    """Before the first letter, where tokenizers would split the plain text anyway."""
    return next((i for i, character in enumerate(token) if i and character.isalnum()), 1)
