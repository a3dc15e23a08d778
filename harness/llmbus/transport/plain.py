"""`--message-format plain`: the pub/sub messages of the original's sibling images.

Their clients send `{"prompt"}`, `{"text"}` or an image's bytes, and get bare text or a label back.
They have no ids and no errors, so every message gets exactly one reply, in order.
"""

import base64
import logging
from collections.abc import Collection
from dataclasses import replace

import msgspec

from llmbus.media.files import kind_of
from llmbus.protocol import (
    Message,
    ParsedRequest,
    Reply,
    Request,
    RequestError,
    StartupError,
    read_request,
)
from llmbus.protocol.requests import ContentPart

log = logging.getLogger(__name__)


class PlainMessages:
    """Reads such messages as requests to a model that has `tasks`."""

    def __init__(self, tasks: Collection[str], image_prompt: str | None, *, sees: bool) -> None:
        if "generate" not in tasks and "classify" not in tasks:
            problem = "--message-format plain has no form for embeddings"
            raise StartupError(f"{problem}; leave it out, or serve a model that generates text")
        if image_prompt is not None and not sees:
            raise StartupError("--image-prompt needs a model that sees; leave it out")
        self._classifies = "classify" in tasks
        self._image_prompt = image_prompt

    def read(self, data: bytes) -> ParsedRequest:
        if kind_of(data) not in (None, "PDF"):  # A PDF's mark may stand anywhere, as in a prompt.
            return self._about_image(data)
        incoming = read_request(data)
        given = incoming.request
        text = given.text if given.prompt is None else given.prompt
        if incoming.error or not isinstance(text, str):
            missing = RequestError("bad_request", 'send {"prompt": "..."} or {"text": "..."}')
            return ParsedRequest(Request(), incoming.size, error=incoming.error or missing)
        if self._classifies:
            request = Request(op="classify", input=text, top_n=1, truncate=given.truncate)
        else:  # The other fields, such as a temperature, apply as in any request.
            unused = dict.fromkeys(["text", "prompt", "history", "id", "reply_to", "op", "images"])
            turn = [Message("user", text)]
            request = msgspec.structs.replace(given, messages=turn, stream=False, **unused)
        return replace(incoming, request=request)

    def _about_image(self, data: bytes) -> ParsedRequest:
        if self._image_prompt is None:
            problem = "the message is an image; start the worker with --image-prompt"
            return ParsedRequest(Request(), len(data), error=RequestError("unsupported", problem))
        image = ContentPart("image_url", image_url=base64.b64encode(data).decode())
        turn = Message("user", [image, ContentPart(text=self._image_prompt)])
        return ParsedRequest(Request(messages=[turn]), len(data))


def encode_plain(reply: Reply) -> bytes:
    """Returns the bare text or the best label. An error is logged, and answered with no text."""
    if reply.error:
        facts = {"code": reply.error.code, "cause": reply.error.message}
        log.warning("answering with empty text", extra={"facts": facts})
    return msgspec.json.encode(reply.labels[0][0]) if reply.labels else reply.text.encode()
