"""The chat page at `/`. Its HTML, style and scripts are joined into one response."""

import base64
import hashlib
from importlib import resources

from starlette.responses import HTMLResponse, Response

from llmbus.gateway.bodies import MAX_CHAT_BYTES
from llmbus.protocol.attachments import MAX_IMAGE_BYTES, MAX_IMAGES
from llmbus.protocol.requests import MAX_MESSAGE_BYTES

# The scripts share one scope, and run in this order.
_SCRIPTS = "dom", "storage", "gateway", "markdown", "files", "log", "models", "workers", "chat"
_POLICY = (
    "default-src 'none'",
    "connect-src 'self'",
    "img-src data:",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # No script can then turn a string into markup.
)


def page() -> Response:
    """Returns the page, with a policy under which only its own script and style may run.

    That holds whatever a model writes.
    """
    script = [
        '"use strict";',
        f"const MAX_MESSAGE_BYTES = {MAX_MESSAGE_BYTES}, MAX_CHAT_BYTES = {MAX_CHAT_BYTES};",
        f"const MAX_IMAGE_BYTES = {MAX_IMAGE_BYTES}, MAX_IMAGES = {MAX_IMAGES};",
        _read("vendor/markdown-it.umd.min.js"),
        *(_read(f"{name}.js") for name in _SCRIPTS),
    ]
    html, policy = _read("page.html"), list(_POLICY)
    for tag, source in ("style", _read("page.css")), ("script", "\n".join(script)):
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    # A browser would otherwise look up the host of a model's link before anyone has clicked it.
    headers = {"content-security-policy": "; ".join(policy), "x-dns-prefetch-control": "off"}
    return HTMLResponse(html, headers=headers)


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")
