"""The notation in which each argument has tags, and how the end of a value is found in it.

Nothing is escaped in this notation, so a value may hold the very tags that surround it. Tags that
pair up within a value are its text, and so is a closing tag that no markup follows. Where a value
could as well be a slip of the model's, it is refused.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from llmbus.protocol.schemas import Schema, type_of
from llmbus.text.dialects.arguments import Unquoted, listed_keys, takes_any_text
from llmbus.text.dialects.literals import read_json
from llmbus.text.dialects.patterns import escaped, fill, loose_pattern

CDATA, END_OF_CDATA = "<![CDATA[", "]]>"
_JSON_START = re.compile(r'\s*+(?=[\[{"])')
_OPENING_TAG = re.compile(r"\s*+<[^/\s]")
# A value with an unclosed tag is sought to the end of the text. This keeps the time linear.
_MAX_UNCLOSED = 8


@dataclass(frozen=True)
class Frame:
    """What surrounds one call's arguments, by which a notation can tell where they end."""

    schema: Schema
    head: str  # This stands before a function's name.
    foot: str  # This is the first tag behind a call's arguments.
    is_first: bool  # If false, the call may be text in an argument of an earlier one.
    # This says whether one call ends and another begins between two positions.
    turns_over: Callable[[int, int], bool]


@dataclass(frozen=True)
class Tags:
    """Each argument has tags: `<parameter=city>Oslo</parameter>`.

    A string is bare, and the rest JSON.
    """

    name: ClassVar[str] = "tags"
    open: str
    close: str
    # These are the opening tags of other JSON types, if a tag says which type it holds.
    others: tuple[tuple[str, str], ...] = ()
    cdata: bool = False

    @property
    def opens(self) -> Mapping[str, str]:
        return {"string": self.open, **dict(self.others)}

    @property
    def before_key(self) -> str:
        return self.open.partition("{key}")[0].strip()

    @property
    def end_of_text(self) -> str:
        return self.close.strip()

    @property
    def partner(self) -> str:
        """Returns a regular expression for any tag that `close` closes, as in a file of XML."""
        if element := re.fullmatch(r"</([^<>]+)>", self.end_of_text):
            return rf"<{escaped(element[1])}(?:[ =][^<>]*[^<>\x2f])?>"
        return escaped(self.before_key)

    def read(self, text: str, position: int, frame: Frame) -> tuple[dict[str, Any], int]:
        return _Reader(self, text, frame).arguments(position)

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            fill(self.open_for(type_of(value)), key=key) + self.write_value(value) + self.close
            for key, value in arguments.items()
        )

    def write_value(self, value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def open_for(self, kind: str) -> str:
        return self.opens.get(kind, self.open)


class _Reader:
    """Reads the arguments of one call."""

    def __init__(self, tags: Tags, text: str, frame: Frame) -> None:
        self._tags, self._text, self._frame = tags, text, frame
        self._close = tags.end_of_text
        self._listed = listed_keys(frame.schema)
        self._unclosed = 0
        # If the call lacks one of these keys, the value of the other key may have swallowed it.
        self._swallowed: dict[str, str] = {}

    def arguments(self, position: int) -> tuple[dict[str, Any], int]:
        arguments: dict[str, Any] = {}
        previous: re.Match[str] | None = None
        while opened := self._opening_at(position):
            found, markup = opened
            key = found["key"].strip()
            if key in arguments or (previous and self._may_be_text(key, found, previous)):
                raise self._unclear(next(reversed(arguments)))
            end = self._end_of_json(key, found.end()) or self._end_of_text(key, found.end())
            arguments[key] = self._value(self._text[found.end() : end], markup)
            position, previous = end + len(self._close), found
        if lost := self._swallowed.keys() - arguments.keys():
            raise self._unclear(self._swallowed[min(lost)])
        return arguments, position

    def _opening_at(self, position: int) -> tuple[re.Match[str], str] | None:
        for markup in self._tags.opens.values():
            if found := loose_pattern(markup).match(self._text, position):
                return found, markup
        return None

    def _may_be_text(self, key: str, opening: re.Match[str], previous: re.Match[str]) -> bool:
        """Returns whether an argument may as well be more of the value before it."""
        if previous[0].startswith("\n") and "\n" not in opening[0].partition("<")[0]:
            return self._tags.open.startswith("\n")
        schema = self._frame.schema
        is_closed = (
            schema.get("additionalProperties") is False and "patternProperties" not in schema
        )
        return is_closed and key not in self._listed

    def _end_of_json(self, key: str, start: int) -> int | None:
        """Returns the end of a value that must be JSON, whose strings may hold any tag."""
        found = _JSON_START.match(self._text, start)
        if found and not takes_any_text(self._frame.schema, key):
            with contextlib.suppress(ValueError):
                end = read_json(self._text, found.end())[1]
                if space := re.compile(rf"\s*+(?={re.escape(self._close)})").match(self._text, end):
                    return space.end()
        return None

    def _end_of_text(self, key: str, start: int) -> int:
        """Returns where the tag stands that closes the value from `start` on."""
        partner, close = self._tags.partner, re.escape(self._close)
        is_cdata = self._tags.cdata and self._text.startswith(CDATA, start)
        if is_cdata:
            partner += re.escape(CDATA)
            close = f"(?<={re.escape(END_OF_CDATA)}){close}"
        depth, foot = 0, loose_pattern(self._frame.foot)
        # Should the tags never pair up, this is the end behind which they do, and the depth there.
        spare: tuple[int, int] | None = None
        for tag in re.compile(f"({partner})|{close}").finditer(self._text, start):
            if tag[1]:
                depth += 1
            elif depth:
                depth -= 1
                spare = spare if spare and spare[1] <= depth else None
                if not spare and self._surely_ends(tag.end()):
                    spare = tag.start(), depth
            elif self._may_end(tag.end()):
                if not is_cdata:
                    self._check(key, start, tag.start(), is_paired=True)
                return tag.start()
            elif _OPENING_TAG.match(self._text, tag.end()):
                raise self._unclear(key)  # The next argument may have a faulty tag.
            elif not self._frame.is_first and foot.match(self._text, tag.end()):
                raise self._unclear(key)
            else:
                spare = None
        self._unclosed += 1
        if not spare or self._unclosed > _MAX_UNCLOSED:
            raise self._unclear(key)
        self._check(key, start, spare[0], is_paired=False)
        return spare[0]

    def _may_end(self, position: int) -> bool:
        """Returns whether the closing tag before `position` is the last, or markup follows it."""
        following = self._text.find(self._close, position)
        return (
            following < 0
            or bool(self._opening_at(position))
            or self._frame.turns_over(position, following)
        )

    def _surely_ends(self, position: int) -> bool:
        """Returns whether that tag is the last, or an argument that the schema lists follows it."""
        if opened := self._opening_at(position):
            return opened[0]["key"].strip() in self._listed
        return self._text.find(self._close, position) < 0

    def _check(self, key: str, start: int, end: int, *, is_paired: bool) -> None:
        """Refuses a value whose tags may be the markup of further arguments or calls."""
        value, frame = self._text[start:end], self._frame
        openings = list(self._openings_in(start, end))
        if (openings or self._close in value) and not takes_any_text(frame.schema, key):
            raise self._unclear(key)
        if not openings:
            return
        last = openings[-1].start() - start
        before, head, _ = value[:last].partition(frame.head)
        runs_into_a_call = head and (frame.foot in before or self._close in before)
        # The last opening tag may be that of a real argument, or of one in a sample of a call.
        in_doubt = value.endswith("\n", 0, last) or (
            head and self._text.find(self._close, end + 1) > 0
        )
        left_open = in_doubt and self._close not in value[last:]
        if runs_into_a_call or (not is_paired and (left_open or not self._listed)):
            raise self._unclear(key)
        for opening in openings:
            inner = opening["key"].strip()
            in_a_sample = is_paired and head and opening.start() - start > len(before)
            if inner in self._listed and (self._listed[inner] or not in_a_sample):
                self._swallowed[inner] = key

    def _openings_in(self, start: int, end: int) -> Iterator[re.Match[str]]:
        for found in re.compile(re.escape(self._tags.before_key)).finditer(self._text, start, end):
            if opened := self._opening_at(found.start()):
                yield opened[0]

    def _value(self, text: str, markup: str) -> str:
        """Strips only the template's own line breaks.

        An indent or a last newline is the value's.
        """
        tags = self._tags
        text = text.removeprefix(markup[len(markup.rstrip()) :])
        text = text.removesuffix(tags.close[: -len(tags.close.lstrip())])
        if tags.cdata and text.startswith(CDATA) and text.endswith(END_OF_CDATA):
            return text[len(CDATA) : -len(END_OF_CDATA)]
        return text if tags.others and markup == tags.open else Unquoted(text)

    def _unclear(self, key: str) -> ValueError:
        return ValueError(
            f"the argument {key} lacks its {self._close}, or what follows it cannot be told from "
            "its text. Give each of the function's arguments once, and pair up any tags within one"
        )
