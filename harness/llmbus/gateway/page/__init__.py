"""The chat page at `/`. Its HTML, style and scripts are joined into one response."""

import base64
import hashlib
from importlib import resources

from starlette.responses import HTMLResponse, Response


def page() -> Response:
    """Returns the page, with a policy under which only its own script and style may run.

    That holds whatever a model writes.
    """
    folder = resources.files(__name__)
    html = (folder / "page.html").read_text("utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, names in ("style", ["page.css"]), ("script", ["gateway.js", "workers.js", "chat.js"]):
        source = "\n".join((folder / name).read_text("utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return HTMLResponse(html, headers={"content-security-policy": "; ".join(policy)})
