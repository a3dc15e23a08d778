"""Finds what a checkpoint's JSON files say about its quantization. It imports no torch."""

from collections.abc import Mapping
from typing import Any

from llmbus.model_files.hub import read_json

MODELOPT_FILE = "hf_quant_config.json"
_FIELDS = "quantization_config", "compression_config"  # The second is compressed-tensors' old one.


def stated_quantization(config: Mapping[str, Any], model: str, revision: str | None) -> Any:
    """Returns the quantization's settings as the checkpoint has them, or None if it has none."""
    levels = (level for level in (config, config.get("text_config")) if isinstance(level, dict))
    stated = next(filter(None, (level.get(name) for level in levels for name in _FIELDS)), None)
    if stated and (not isinstance(stated, dict) or stated.get("quant_method")):
        return stated
    # ModelOpt has a file of its own, and in older versions names no method in config.json.
    if modelopt := read_json(model, MODELOPT_FILE, revision):
        return modelopt | {"quant_method": "modelopt"}
    return stated


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of the model before it was quantized."""
    rest = {name: value for name, value in config.items() if name not in _FIELDS}
    if isinstance(text := rest.get("text_config"), dict):
        rest["text_config"] = {name: text[name] for name in text if name not in _FIELDS}
    return rest
