"""What a model's files suggest for using it: how to sample, and how to read its replies."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from llmbus.backends.common.gguf_paths import find_gguf, is_gguf
from llmbus.backends.common.hub import explained
from llmbus.backends.native.gguf_file import read_gguf

_GGUF_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def generation_config(model: str) -> dict[str, Any]:
    if not is_gguf(model):
        return _read_json(model, "generation_config.json")
    with explained(model):
        metadata = read_gguf(find_gguf(model)).metadata
    found = {name: metadata.get(f"general.sampling.{key}") for key, name in _GGUF_SAMPLING.items()}
    return {k: round(v, 6) if isinstance(v, float) else v for k, v in found.items()}  # from fp32


def response_template(model: str) -> Any:
    return (
        None
        if is_gguf(model)
        else _read_json(model, "tokenizer_config.json").get("response_template")
    )


def _read_json(model: str, name: str) -> dict[str, Any]:
    """Loading the model has fetched the file, if there is one."""
    folder = Path(model).expanduser()
    path = folder / name if folder.is_dir() else try_to_load_from_cache(model, name)
    if not (isinstance(path, str | Path) and Path(path).is_file()):
        return {}
    with explained(str(path)):
        return dict(json.loads(Path(path).read_bytes()))
