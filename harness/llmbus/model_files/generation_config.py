"""Reads what a model's files say about generating, for the back ends' loaders.

That is its sampling defaults, its end tokens, the tokens that it must never sample, and the
template for parsing its replies.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmbus.model_files.gguf.file import may_have_key, read_gguf
from llmbus.model_files.gguf.paths import find_gguf, is_gguf
from llmbus.model_files.hub import as_load_error, read_json

_GGUF_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_GGUF_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def generation_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """Returns generation_config.json, or a GGUF file's sampling defaults under the same names."""
    if not is_gguf(model):
        return _read_json(model, "generation_config.json", revision)
    with as_load_error(model):
        metadata = read_gguf(find_gguf(model, revision)).metadata
    found = {name: metadata.get(f"general.sampling.{key}") for key, name in _GGUF_SAMPLING.items()}
    return {k: round(v, 6) if isinstance(v, float) else v for k, v in found.items()}  # from fp32


def response_template(model: str, revision: str | None = None) -> Any:
    """Returns the template by which transformers parses the model's replies, if it has one."""
    if is_gguf(model):
        return None
    return _read_json(model, "tokenizer_config.json", revision).get("response_template")


def end_ids(generation: Mapping[str, Any], config: Mapping[str, Any], tokenizer: Any) -> set[int]:
    """Returns the EOS ids in generation_config.json and config.json. The tokenizer adds its own."""
    stated = _eos_ids(generation)
    others = _eos_ids(config) | _eos_ids(config.get("text_config") or {})
    if stated:  # config.json's may then be a stale default, which stands for plain text
        others &= tokenizer.added_tokens_decoder.keys()
    return stated | others


def suppressed_in_checkpoint(model: str, revision: str | None, size: int) -> frozenset[int]:
    """Returns the ids never to sample. Older checkpoints list them in config.json."""
    config = _read_json(model, "config.json", revision)
    places = _read_json(model, "generation_config.json", revision), config
    stated = (each.get("suppress_tokens") for each in (*places, config.get("text_config") or {}))
    return _checked_ids(next((ids for ids in stated if ids is not None), []), size)


def suppressed_in_metadata(metadata: Mapping[str, Any], size: int) -> frozenset[int]:
    return _checked_ids(metadata.get(_GGUF_SUPPRESSED, []), size)


def suppressed_in_gguf(path: Path, size: int) -> frozenset[int]:
    """Returns the ids never to sample, without the slow parse of a header that has none."""
    has_any = may_have_key(path, _GGUF_SUPPRESSED)
    return suppressed_in_metadata(read_gguf(path).metadata if has_any else {}, size)


def _eos_ids(fields: Mapping[str, Any]) -> set[int]:
    ids = fields.get("eos_token_id")
    return {each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)}


def _checked_ids(stated: Any, size: int) -> frozenset[int]:
    """Checks a list of token ids, and drops those outside the vocabulary, which cannot occur."""
    if not (isinstance(stated, list) and all(type(each) is int for each in stated)):
        raise ValueError("its suppress_tokens is not a list of token ids; correct or remove it")
    return frozenset(each for each in stated if 0 <= each < size)


def _read_json(model: str, name: str, revision: str | None) -> dict[str, Any]:
    with as_load_error(model):
        return read_json(model, name, revision)
