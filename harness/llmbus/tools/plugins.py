"""Finds the plugins that `--with-plugins` names, and describes each as a tool for the model.

A plugin is a function with type annotations and a docstring.
"""

import inspect
import pkgutil
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import msgspec

from llmbus.protocol import StartupError
from llmbus.protocol.requests import Function

ENTRY_POINTS = "llmbus.plugins"


@dataclass(frozen=True)
class Plugin:
    """Where a plugin is imported from, and how it is described to the model."""

    target: str  # It has the form module:function.
    function: Function


def find_plugins(names: Iterable[str]) -> dict[str, Plugin]:
    plugins: dict[str, Plugin] = {}
    for given in names:
        name, target = _locate(given)
        try:
            function = pkgutil.resolve_name(target)
            description, parameters = inspect.getdoc(function), _schema(function)
            if check := getattr(function, "check", None):
                check()
        except Exception as error:  # Importing a module can raise anything.
            raise StartupError(f"cannot use the plugin {given}: {error}") from None
        if not description:
            raise StartupError(f"the plugin {given} needs a docstring, to tell the model its use")
        plugin = Plugin(target, Function(name, description, parameters))
        if plugins.setdefault(name, plugin) != plugin:
            raise StartupError(f"two plugins are called {name}; rename one function")
    return plugins


def argument_type(function: Callable[..., Any]) -> type[msgspec.Struct]:
    """Returns a struct type with the function's parameters, which gives a schema and validation."""
    hints = typing.get_type_hints(function, include_extras=True)
    fields: list[Any] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in hints:
            raise TypeError(f"its parameter {name} needs a type annotation")
        default = () if parameter.default is parameter.empty else (parameter.default,)
        fields.append((name, hints[name], *default))
    return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _locate(given: str) -> tuple[str, str]:
    """Returns the name and target of a plugin, given as an entry point or as module:function."""
    if ":" in given:
        return given.rpartition(":")[2], given
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
    if given not in installed:
        choices = ", ".join(sorted(installed))
        raise StartupError(f"there is no plugin {given}; choose from {choices}, or module:function")
    return given, installed[given]


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    definitions = msgspec.json.schema(argument_type(function))["$defs"]
    schema: dict[str, Any] = definitions.pop("Arguments")
    del schema["title"]
    return schema | ({"$defs": definitions} if definitions else {})
