"""The `search` tool. It asks SearXNG if `SEARXNG_URL` is set, and else Serper."""

import json
import os
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlencode

SERPER_URL = "https://google.serper.dev/search"
TIMEOUT_SECONDS = 5
MAX_RESPONSE_BYTES = 2 << 20
MAX_QUERY_CHARACTERS = 500
USER_AGENT = "llmbus"  # SearXNG's limiter takes urllib's own for a bot
MAX_HITS = 10
MAX_HIT_CHARACTERS = 400


def search(query: str) -> list[str]:
    """Searches the web and returns a snippet of each of the best hits."""
    check()
    query = query.strip()[:MAX_QUERY_CHARACTERS]
    if not query:
        raise ValueError("the query is empty")
    texts = _searxng(query) if os.environ.get("SEARXNG_URL") else _serper(query)
    hits = [" ".join(text.split())[:MAX_HIT_CHARACTERS] for text in texts if text.strip()]
    return list(dict.fromkeys(hits))[:MAX_HITS]


def check() -> None:
    """Raises ValueError if no search service is configured. A worker calls it at start-up."""
    if not (os.environ.get("SEARXNG_URL") or os.environ.get("SERPER_API_KEY")):
        raise ValueError("set SERPER_API_KEY, or SEARXNG_URL to a SearXNG server")


search.check = check  # type: ignore[attr-defined]


def _serper(query: str) -> list[str]:
    key = os.environ["SERPER_API_KEY"].strip()
    if not key.isprintable():  # Otherwise the error about the header would quote the key.
        raise ValueError("SERPER_API_KEY holds a control character")
    request = urllib.request.Request(
        os.environ.get("SERPER_URL") or SERPER_URL,
        json.dumps({"q": query}).encode(),
        {"X-API-KEY": key, "Content-Type": "application/json"},
    )
    hints = {400: "the credit may be used up", 403: "check SERPER_API_KEY"}
    reply = _fetch(request, hints)
    return [
        *_texts([reply.get("answerBox")], "answer", "snippet"),
        *_texts([reply.get("knowledgeGraph")], "description"),
        *_texts(reply.get("organic"), "snippet", "title"),
    ]


def _searxng(query: str) -> list[str]:
    url = os.environ["SEARXNG_URL"].rstrip("/").removesuffix("/search")
    request = urllib.request.Request(f"{url}/search?{urlencode({'q': query, 'format': 'json'})}")
    hints = {
        403: "add json to search.formats in SearXNG's settings",
        429: "SearXNG's limiter refuses; turn it off, or add this host to its pass_ip",
    }
    reply = _fetch(request, hints)
    return [
        *_texts(reply.get("answers"), "answer"),
        *_texts(reply.get("results"), "content", "title"),
    ]


def _texts(items: object, *keys: str) -> list[str]:
    """Returns the first text under `keys` from each item. Any part of a reply may be missing."""
    found = (item for item in items if isinstance(item, dict)) if isinstance(items, list) else ()
    return [
        next((item[key] for key in keys if item.get(key) and isinstance(item[key], str)), "")
        for item in found
    ]


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects. A query can make SearXNG redirect anywhere, and a key would go along."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def _fetch(request: urllib.request.Request, hints: dict[int, str]) -> dict[str, Any]:
    request.add_header("User-Agent", USER_AGENT)
    try:
        with urllib.request.build_opener(_NoRedirects).open(
            request, None, TIMEOUT_SECONDS
        ) as reply:
            body = reply.read(MAX_RESPONSE_BYTES + 1)
    except urllib.error.HTTPError as error:
        hint = hints.get(error.code, "too many searches" if error.code == 429 else error.reason)
        raise ValueError(f"the search service answered {error.code}: {hint}") from None
    except OSError as error:
        raise ValueError(f"the search service did not answer: {error}") from None
    if len(body) > MAX_RESPONSE_BYTES:
        raise ValueError(f"the search service sent more than {MAX_RESPONSE_BYTES:,} bytes")
    try:
        return dict(json.loads(body))
    except (ValueError, TypeError):
        raise ValueError("the search service did not answer with a JSON object") from None
