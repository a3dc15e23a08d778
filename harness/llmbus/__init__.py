"""llmbus puts a language model behind Redis. This top level exports the Python client."""

import importlib

TYPE_CHECKING = False  # stands in for typing's, to save the time that importing typing takes
if TYPE_CHECKING:
    from llmbus.client import (
        AsyncClient,
        AsyncConversation,
        AsyncStream,
        BusError,
        Client,
        Conversation,
        LlmbusError,
        NoWorkerError,
        Options,
        ParseError,
        Reply,
        RequestError,
        Status,
        Stream,
    )

__all__ = [
    "AsyncClient",
    "AsyncConversation",
    "AsyncStream",
    "BusError",
    "Client",
    "Conversation",
    "LlmbusError",
    "NoWorkerError",
    "Options",
    "ParseError",
    "Reply",
    "RequestError",
    "Status",
    "Stream",
]


def __getattr__(name: str) -> object:
    """Imports the client on first use, since tool processes and `--help` have no need of it."""
    if name not in __all__:
        raise AttributeError(f"module 'llmbus' has no attribute {name!r}")
    return getattr(importlib.import_module("llmbus.client"), name)
