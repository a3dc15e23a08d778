"""Makes a tokenizer of transformers follow tokenizer.json, which the model was trained with.

AutoTokenizer takes the vocabulary from that file, but the rules for cutting a text from a Python
class that many models share. SmolLM2 so loses its rule for digits.
"""

from pathlib import Path
from typing import Any

import msgspec
import tokenizers

_Pipeline = dict[str, msgspec.Raw]


def follow_file(tokenizer: Any, file: Path) -> None:
    """Replaces the tokenizer's pipeline with that of `file`, in place.

    It leaves a tokenizer alone that is written in Python, even in part, or that is remote code.
    """
    is_stock = type(tokenizer).__module__.startswith("transformers.")
    built = to_json(tokenizer) if is_stock and file.is_file() else ""
    if not built:
        return
    ours, stored = (
        msgspec.json.decode(text, type=_Pipeline) for text in (built, file.read_bytes())
    )
    for stage in "post_processor", "decoder":  # some files leave these to the class
        if bytes(stored.get(stage, b"null")) == b"null":
            stored[stage] = ours[stage]
    added = _added_tokens(ours), _added_tokens(stored)
    pipeline = stored | {"added_tokens": _merged(*added)}
    backend = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(pipeline))
    backend.encode_special_tokens = tokenizer.split_special_tokens
    tokenizer._tokenizer = backend  # `backend_tokenizer` has no setter


def to_json(tokenizer: Any) -> str:
    """Returns the tokenizer's JSON, or "" if it is slow or has a stage written in Python."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return ""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    try:
        return str(backend.to_str())
    except Exception:  # the library raises nothing narrower
        return ""


def _added_tokens(pipeline: _Pipeline) -> dict[str, dict[str, Any]]:
    listed = msgspec.json.decode(pipeline.get("added_tokens", b"[]"))
    return {token["content"]: token for token in listed}


def _merged(
    configured: dict[str, dict[str, Any]], stored: dict[str, dict[str, Any]]
) -> list[dict[str, Any]]:
    """Merges the added tokens of tokenizer.json (`stored`) with those of the tokenizer's config.

    The file says how a token is matched. The config may add tokens, or make one special.
    """
    special = {content for content, token in configured.items() if token["special"]}
    named = {name: token | {"special": True} for name, token in stored.items() if name in special}
    more = [token for content, token in configured.items() if content not in stored]
    # The library numbers those outside the vocabulary in this order, so the file's come first.
    return [*(stored | named).values(), *more]
