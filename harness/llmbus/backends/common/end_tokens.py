"""The tokens that end a reply, which a checkpoint may state in several places."""

from collections.abc import Mapping
from typing import Any


def end_ids(generation: Mapping[str, Any], config: Mapping[str, Any], tokenizer: Any) -> set[int]:
    """`generation` and `config` are the two JSON files. The tokenizer adds its own end token."""
    stated = _listed(generation)
    others = _listed(config) | _listed(config.get("text_config") or {})
    if stated:  # a config's may then be a stale default, which stands for a piece of plain text
        others &= tokenizer.added_tokens_decoder.keys()
    return stated | others


def _listed(fields: Mapping[str, Any]) -> set[int]:
    ids = fields.get("eos_token_id")
    return {each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)}
