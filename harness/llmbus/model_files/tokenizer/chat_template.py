"""Renders a model's chat templates as transformers does. They are untrusted, hence the sandbox."""

import io
import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from llmbus.cpu_pools import check_deadline

MOST_CHARACTERS = 32 << 20
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplates:
    """A model's Jinja chat templates, which every tokenizer class renders its chats with."""

    def __init__(self, sources: Mapping[str, str], variables: Mapping[str, str]) -> None:
        """`sources` has templates by name, such as `tool_use`. `variables` has `bos_token` etc."""
        self._sources = sources
        self._variables = variables
        # Templates compile on first use, so that a model with a broken one still serves plain
        # prompts.
        self._compile = cache(_environment().from_string)
        self.text = "".join(sources.values()) or None

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        /,
        *,
        prompt: bool,
        **variables: Any,
    ) -> str:
        name = "tool_use" if tools is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise ValueError("the model has no default chat template")
        if not messages:
            raise ValueError("there are no messages")
        parts = self._compile(self._sources[name]).generate(
            {"documents": None, **self._variables, **variables},
            messages=[_as_templates_expect(message) for message in messages],
            tools=tools,
            add_generation_prompt=prompt,
        )
        return _joined(parts)


def _joined(parts: Iterable[str]) -> str:
    """Joins a template's output, within a limit on its size."""
    text = io.StringIO(newline="")
    for part in parts:
        check_deadline()
        text.write(part)
        if text.tell() > MOST_CHARACTERS:
            raise ValueError(f"it writes over {MOST_CHARACTERS:,} characters; send less")
    return text.getvalue()


def _as_templates_expect(message: dict[str, Any]) -> dict[str, Any]:
    """Drops nulls, which would print as "None", and copies reasoning to the keys templates read."""
    present = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in present:
            return {"thinking": present[key]} | present | {"reasoning_content": present[key]}
    return present


class _Sandbox(ImmutableSandboxedEnvironment):
    """Checks the request's CPU time at each look-up of an attribute or an item.

    Some templates take time with the square of the messages, and every loop looks into a message.
    """

    def getattr(self, obj: Any, attribute: str) -> Any:
        check_deadline()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        check_deadline()
        return super().getitem(obj, argument)


def _environment() -> _Sandbox:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        dict=_DictMaker(),
        namespace=_PublicNamespace,
        raise_exception=_raise_exception,
        strftime_now=_strftime_now,
    )
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _DictMaker:
    """Stands in for `dict`, since the class would let `dict.clear(message)` past the sandbox."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _PublicNamespace(Namespace):
    """A namespace without private names, since Python looks up hooks such as `__html__` on it."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}, which starts with _")
        super().__setitem__(name, value)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's filter, which escapes HTML and sorts keys as no model was trained on."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    # Indented, deep JSON grows a hundredfold, and is written by slow Python code.
    return encoder.encode(value) if indent is None else _joined(encoder.iterencode(value))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
