"""Reads thinking markers and a dialect from a checkpoint's `response_template`, for the prompters.

The template's regular expressions are untrusted, so they are read as text and never run.
"""

import re
from collections.abc import Mapping
from typing import Any

from llmbus.text.dialects.dialect import Dialect
from llmbus.text.dialects.notations import Json, Keywords, Notation
from llmbus.text.dialects.objects import ObjectDialect
from llmbus.text.dialects.tags import Tags
from llmbus.text.markup import TAG
from llmbus.text.reasoning import ThinkingMarkers

_GROUP = re.compile(r"\(\?P<(name|key|value)>(?:\\.|\[(?:\\.|[^\]\\])*+\]|[^()\\\[])*+\)")
_PLAIN = re.compile(r"(?:\\[^\w]|\{(?:name|key|value)\}|[^\\()\[\]{}|*+?^$.])*+")


def declared_thinking(template: Any) -> ThinkingMarkers | None:
    field = _field(template, "reasoning_content", "thinking", "reasoning")
    opening, closing = _markup(field, "open").strip(), _markup(field, "close").strip()
    return ThinkingMarkers(opening, closing) if opening and closing else None


def declared_dialect(template: Any) -> Dialect | None:
    field = _field(template, "tool_calls")
    first, last = _markup(field, "open").lstrip(), _markup(field, "close")
    opener = tag[0] if (tag := TAG.match(first)) else first.partition("{")[0].strip()
    if not opener:
        return None
    kind = Dialect
    notation: Notation
    match field.get("content"), field.get("content_args"), "{name}" in first:
        case "python-call-list", _, False:
            first, last, notation = first + "[{name}(", ")]" + last, Keywords()
            return Dialect(notation.name, (opener,), first, last, "), {name}(", notation)
        case "json", _, False:
            first, last = first + '{"name": "{name}", "arguments": ', "}" + last
            kind, notation = ObjectDialect, Json()
        case "json", {"unquoted_keys": True, "string_delims": [[str(quote), _]]}, True:
            first, last, notation = first + "{", "}" + last, Keywords(":", ",", quote, "}")
        case "json", _, True:
            notation = Json()
        case "xml-inline", {"tag_pattern": str(pattern)}, True:
            opening, _, closing = _from_pattern(pattern).partition("{value}")
            if not ("{key}" in opening and closing.strip()):
                return None
            notation = Tags(opening, closing)
        case _:
            return None
    return kind(notation.name, (opener,), first, last, last + first, notation)


def _field(template: Any, *names: str) -> Mapping[str, Any]:
    match template:
        case {"fields": dict(fields)}:
            return next((fields[name] for name in names if isinstance(fields.get(name), dict)), {})
    return {}


def _markup(field: Mapping[str, Any], side: str) -> str:
    """Returns the markup on the "open" or "close" side of a field, or "" if it has none."""
    match field.get(side), field.get(f"{side}_pattern"):
        case ((str(text) | [str(text), *_]), _):
            return text
        case _, str(pattern):
            return _from_pattern(pattern)
    return ""


def _from_pattern(pattern: str) -> str:
    """Converts a regex of only text, white space and named groups to markup. Any other gives ""."""
    markup = re.sub(r"\\s[*+]|\\n[*+?]?", "\n", _GROUP.sub(r"{\1}", pattern))
    return re.sub(r"\\(.)", r"\1", markup) if _PLAIN.fullmatch(markup) else ""
