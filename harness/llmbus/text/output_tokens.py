"""Sorts a tokenizer's control tokens by what they mean when the model writes them.

This needs the model's own chat template. Under any other format, all output is text.
"""

from collections.abc import Collection
from functools import cache

from llmbus.text.codec import Codec
from llmbus.text.control_tokens import ControlTokens
from llmbus.text.dialects.dialect import Dialect
from llmbus.text.formats import ChatFormat, JinjaFormat
from llmbus.text.markup import RESULT_TAGS

_PAIRS_OF_A_LANGUAGE = 8  # A chat model may have a few pairs of its own, such as <s> and </s>.


class OutputTokens:
    """Knows the tokens that open another turn, and those that are markup and never text."""

    def __init__(self, chat_format: ChatFormat, dialect: Dialect, codec: Codec) -> None:
        self._controls = codec.controls if isinstance(chat_format, JinjaFormat) else {}
        self._special = _without_content(codec.tokenizer.special_tokens, chat_format.markup)
        self._thinking = " ".join(chat_format.thinking.markers if chat_format.thinking else ())
        self._calls = " ".join(
            [markup_of(dialect), *dialect.openers, *dialect.spellings, *dialect.labels]
        )
        self.controls = cache(self._choose)

        # Some models begin each message of their own turn with such a token.
        openings = chat_format.turn_openings() if isinstance(chat_format, JinjaFormat) else []
        self.turn_openers = frozenset(
            token
            for text, token in self._controls.items()
            if any(opening.lstrip().startswith(text) for opening in openings)
            and text not in f"{self._thinking} {self._calls}"
        )

    def _choose(self, *, has_tools: bool) -> ControlTokens:
        """Returns the control tokens of a request.

        A tag such as `<tool_call>` is text without tools, since the caller may have asked for it.
        """
        markup = f"{self._thinking} {self._calls} {RESULT_TAGS}" if has_tools else self._thinking
        return ControlTokens(
            {t: id_ for t, id_ in self._controls.items() if t in self._special or t in markup}
        )


def _without_content(special: Collection[str], template: str) -> set[str]:
    """Returns the special tokens, less the tags of any markup language that the model writes.

    granite-docling describes a page in such tags. They come in pairs that its template never uses.
    """
    unused = {token for token in special if token not in template and "|" not in token}
    writes_markup = sum(token.startswith("</") for token in unused) >= _PAIRS_OF_A_LANGUAGE
    return {*special} - unused if writes_markup else {*special}


def markup_of(dialect: Dialect) -> str:
    """Returns all the text that the dialect writes around names and values."""
    return f"{dialect.first} {dialect.then} {dialect.last} {vars(dialect.notation)}"
