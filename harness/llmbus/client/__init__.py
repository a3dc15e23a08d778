"""The Python client. `AsyncClient` does the work, and `Client` runs one in a thread."""

from llmbus.client.asynchronous import AsyncClient
from llmbus.client.blocking import Client
from llmbus.client.conversations import AsyncConversation, Conversation
from llmbus.client.errors import BusError, NoWorkerError, ParseError
from llmbus.client.options import Options
from llmbus.client.status import Status
from llmbus.client.streams import AsyncStream, Stream
from llmbus.protocol import LlmbusError, Reply, RequestError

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
