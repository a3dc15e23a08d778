"""The wire format that clients, the gateway and workers share: requests, replies and errors."""

from llmbus.protocol.errors import ErrorCode, LlmbusError, LoadError, RequestError, StartupError
from llmbus.protocol.parsing import ParsedRequest, read_request
from llmbus.protocol.replies import Chunk, Reply
from llmbus.protocol.requests import Message, Request

__all__ = [
    "Chunk",
    "ErrorCode",
    "LlmbusError",
    "LoadError",
    "Message",
    "ParsedRequest",
    "Reply",
    "Request",
    "RequestError",
    "StartupError",
    "read_request",
]
