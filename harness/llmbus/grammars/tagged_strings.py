"""The rules for a string between tags that may hold such tags itself, for `tool_calls.py`.

They follow `text/dialects/tags.py`, which must read whatever they allow in the same way, or refuse
it. The lexer never backs up, so a string is cut into pieces that each end with a tag. What a piece
may not begin with is left to the markup that ends the argument.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from llmbus.grammars.lark import ANY, ITSELF, Lark, and_not, holding, quoted, without
from llmbus.protocol.schemas import Schema
from llmbus.text.dialects.dialect import Dialect
from llmbus.text.dialects.patterns import escaped
from llmbus.text.dialects.tags import CDATA, END_OF_CDATA, Tags

Keys = Callable[[], list[str]]  # This gives the keys that may follow an argument.

# Each string with other keys beside it costs lexemes of its own. Beyond this many, a sample of a
# call within a string can have only one argument.
_MAX_KEY_SETS = 48


class _Pieces(NamedTuple):
    """The expressions for text up to an opening tag, and for text up to a closing one."""

    opens: str
    closes: str


class TaggedStrings:
    """Writes the rules for the strings of one grammar."""

    def __init__(self, lark: Lark, dialect: Dialect) -> None:
        self._lark = lark
        self._dialect = dialect
        self._key_sets = 0

    def rule(self, schema: Schema, tags: Tags, rest: Keys) -> str:
        """Returns the rule for a string and its closing tag."""
        lark, close, refused, options = self._lark, tags.end_of_text, [], []
        if tags.cdata:
            refused = [escaped(CDATA) + ANY]
            options = [lark.text(schema, END_OF_CDATA + close, opening=CDATA)]
        space, least = tags.close.removesuffix(close), int(schema.get("minLength", 0))
        if "maxLength" in schema or least >= len(close):
            # Only a single lexeme can be counted. It ends at the first tag that may close it.
            stray = rf"{escaped(close)}\s*<" if space else lark.spelled(close)
            refused += holding(stray, lark.spelled(tags.before_key))
            return lark.rule([*options, lark.text(schema, tags.close, *refused)])
        if least and space:  # The template's line break does not count.
            refused.append(f"(?s:.){{0,{least - 1}}}{escaped(space)}")
        plain = lark.text(schema, close, *refused, *holding(self._partner(tags)))
        return lark.rule([*options, plain, *self._with_tags(tags, rest)])

    def _with_tags(self, tags: Tags, rest: Keys) -> list[str]:
        """Returns the ways to write a string that holds markup."""
        lark, foot, head = self._lark, self._dialect.foot, escaped(self._dialect.head)
        markup = [r"\s*<[^\x2f\s]", escaped(foot), rf"\s*{escaped(foot.strip())}{ANY}{head}"]
        no_cdata = [escaped(CDATA)] * tags.cdata
        first = self._pieces(tags, no_cdata)
        after_stray = self._pieces(tags, markup, tokens=False)
        options = [f"{run} {first.closes}" for run in self._up_to_token(tags, no_cdata)]
        if not self._partner(tags):
            return [*options, f"{first.closes} ({after_stray.closes})+"]

        after_pair = self._pieces(tags, self._next_arguments(tags, rest))
        # This follows a string's opening tag, and goes on to the tag that closes the string.
        inner = f"({first.closes} | {first.opens} {ITSELF})"
        paired = lark.rule([f"{inner} ({after_pair.opens} {inner})* {after_pair.closes}"])
        closed = lark.rule([first.closes, f"{first.opens} {paired}"])
        # This does too, in a string that leaves a tag open.
        unpaired = lark.rule(
            [f"({closed} {after_pair.opens})* ({closed} | {first.opens} {ITSELF})"]
        )
        stray = f"({after_stray.closes} | {after_stray.opens} {paired})"
        return [
            *options,
            f"{first.opens} ({paired} | {unpaired})",
            f"{closed} {stray}+",
            f"{closed} {stray}* {after_stray.opens} {unpaired}",
        ]

    def _pieces(self, tags: Tags, starts: list[str], *, tokens: bool = True) -> _Pieces:
        """Returns the pieces that begin with none of the regular expressions `starts`."""
        lark, (plain, behind) = self._lark, self._lark.cut(tags.end_of_text)
        text, barred = without(ANY, self._no_tags(tags)), and_not([s + ANY for s in starts])
        runs = "".join(f"({run})* " for run in self._up_to_token(tags, starts)) if tokens else ""
        partner = self._partner(tags)
        return _Pieces(
            partner and runs + lark.lexeme(f"({text} /{partner}/){barred}"),
            f"{runs}{lark.lexeme(f'({text} {quoted(plain)}){barred}')} {behind}",
        )

    def _up_to_token(self, tags: Tags, starts: list[str]) -> list[str]:
        """Returns the expression for text up to a token that surrounds calls, if there is any."""
        lark, own = self._lark, f"{tags.opens}{tags.close}"
        if not (around := [f"<[{id_}]>" for text, id_ in lark.tokens.items() if text not in own]):
            return []
        text = without("(?s:.+)", [*self._no_tags(tags), *(start + ANY for start in starts)])
        return [f"{lark.lexeme(text)}? {lark.rule(around)}"]

    def _next_arguments(self, tags: Tags, rest: Keys) -> list[str]:
        """Returns regular expressions for how the arguments that may follow begin."""
        self._key_sets += 1
        keys = "|".join(map(escaped, rest())) if self._key_sets <= _MAX_KEY_SETS else r"[^<>\x22]+"
        tag = r"\s*".join(map(escaped, re.findall(r"\w+|\S", tags.before_key)))
        return [rf"\s*{tag}\s*(?:{keys})\s*[\x22<>]"] if keys else []

    def _no_tags(self, tags: Tags) -> list[str]:
        return holding(self._lark.spelled(tags.end_of_text), self._partner(tags))

    def _partner(self, tags: Tags) -> str:
        """Returns the expression for a tag that a string may open, or "" if tags are tokens."""
        return "" if self._lark.has_token(tags.close) else tags.partner
