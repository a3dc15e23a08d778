"""The named prompt formats and system texts, both built in and from `--templates-from`.

A worker loads the catalog at start-up, and `prompters.py` looks its flags up there.
"""

import ast
import difflib
import json
import re
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from llmbus.protocol import StartupError

MAX_FILE_BYTES = 1 << 20
_FIELD = re.compile(r"\{\{|\}\}|\{(system|input|round|bot_name)\}")
_XTUNER_KEYS = {
    "SYSTEM": "system",
    "INSTRUCTION": "user",
    "SUFFIX": "end",
    "SEP": "separator",
    "STOP_WORDS": "stop_words",
}
T = TypeVar("T")


class PromptTemplate(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One named format. Its `user` and `system` parts hold fields for `fill`."""

    user: str
    system: str | None = None
    # This closes an assistant's message that the caller supplies. If it is unset, the first stop
    # word or the EOS does.
    end: str = ""
    separator: str = ""
    stop_words: tuple[str, ...] = ()
    reworded: bool = False  # This is true if it holds our wording, where XTuner has its own.

    def __post_init__(self) -> None:
        if self.user.count("{input}") != 1:
            raise ValueError("the user part needs {input} once")


class TemplateCatalog(msgspec.Struct, forbid_unknown_fields=True):
    prompt: dict[str, PromptTemplate | str] = {}  # A string is the name of another entry.
    system: dict[str, str] = {}

    def prompt_template(self, name: str) -> PromptTemplate:
        entry = _look_up(self.prompt, name, "--prompt-template")
        if isinstance(entry, str):
            entry = _look_up(self.prompt, entry, "--prompt-template")
        if isinstance(entry, str):
            raise StartupError(f"template {name} must name a template, not another name")
        return entry

    def system_text(self, name: str) -> str:
        return _look_up(self.system, name, "--system-template")


def fill(template: str, **values: object) -> str:
    """Fills in the four known fields as `str.format` would, in one pass.

    Any other brace is text.
    """
    return _FIELD.sub(
        lambda found: str(values.get(found[1], found[0])) if found[1] else found[0][0], template
    )


def built_in() -> TemplateCatalog:
    folder = resources.files("llmbus_templates")
    text = "".join((folder / name).read_text("utf-8") for name in ("prompts.toml", "systems.toml"))
    return msgspec.convert(tomllib.loads(text), TemplateCatalog)


def load_catalog(path: str | None) -> TemplateCatalog:
    """Returns the built-in entries, overridden by those in the file at `path`."""
    catalog = built_in()
    if path is not None:
        try:
            added = msgspec.convert(_read(Path(path).expanduser()), TemplateCatalog)
        except (OSError, ValueError, SyntaxError, RecursionError, msgspec.ValidationError) as error:
            raise StartupError(f"cannot read --templates-from {path}: {error}") from None
        catalog.prompt |= added.prompt
        catalog.system |= added.system
    return catalog


def _look_up(entries: Mapping[str, T], name: str, flag: str) -> T:
    if name in entries:
        return entries[name]
    nearest = difflib.get_close_matches(name, entries, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(entries)}"
    raise StartupError(f"{flag} {name} is unknown; {hint}")


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
    data = path.read_bytes()
    # It may be UTF-8 or UTF-16, with or without a byte-order mark.
    text = data.decode(json.detect_encoding(data))
    text = re.sub(r"\r\n?", "\n", text)
    return _read_xtuner(text) if path.suffix.lower() == ".py" else tomllib.loads(text)


def _read_xtuner(source: str) -> dict[str, Any]:
    """Reads the two tables of XTuner's templates.py from its syntax tree, without running it."""
    tables = {
        target.id: _literal(statement.value)
        for statement in ast.parse(source).body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name) and target.id in ("PROMPT_TEMPLATE", "SYSTEM_TEMPLATE")
    }
    if not tables:
        raise ValueError("it assigns neither PROMPT_TEMPLATE nor SYSTEM_TEMPLATE")
    entries = msgspec.convert(tables.get("PROMPT_TEMPLATE", {}), dict[str, dict[str, Any]])
    prompts = {
        name: {_XTUNER_KEYS[key]: value for key, value in entry.items() if key in _XTUNER_KEYS}
        for name, entry in entries.items()
    }
    return {"prompt": prompts, "system": tables.get("SYSTEM_TEMPLATE", {})}


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict" | "ConfigDict"), args=[], keywords=keywords):
            return {keyword.arg: _literal(keyword.value) for keyword in keywords}
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ValueError(f"line {node.lineno} is not a literal") from None
