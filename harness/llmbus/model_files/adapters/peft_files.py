"""Reads and checks a folder that PEFT saved, for the native and transformers back ends.

The files are read into memory once, so they may change while the adapter runs.
"""

import hashlib
import inspect
import io
import json
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from llmbus.host_resources import free_memory
from llmbus.model_files.hub import as_load_error, local_folder
from llmbus.model_files.offline_import import import_bitsandbytes
from llmbus.protocol import LoadError

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FROM_THE_HUB = [
    "adapter_*",
    "tokenizer*",
    "*tokens*.json",
    "*.model",
    "*.jinja",
    "vocab.*",
    "merges*",
]
_OBSOLETE_OPTIONS = {"merge_weights"}  # written by PEFT 0.2, and of no effect on the result
_HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal")
# Options that the fused decoder applies, or that only decide which weights exist or how they train.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "inference_mode", "task_type", "auto_mapping", "peft_version", "revision"),
    *("base_model_name_or_path", "init_lora_weights", "eva_config", "fan_in_fan_out"),
}
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|original_module|token_adapter)\.")


@dataclass(frozen=True, eq=False)
class PeftAdapter:
    """An adapter's PEFT config and its weights, in memory on the CPU."""

    source: str  # as the operator wrote it, for messages
    folder: Path
    digest: str
    config: Any
    weights: Mapping[str, Tensor]

    @property
    def rewrites_base_at_load(self) -> bool:
        """Whether it moves part of the base weights into the adapter, as PiSSA and OLoRA do."""
        return getattr(self.config, "init_lora_weights", True) not in _HARMLESS_INITS

    @property
    def virtual_tokens(self) -> int:
        return int(self.config.num_virtual_tokens) if self.config.is_prompt_learning else 0

    @property
    def reads_whole_input(self) -> bool:
        """Whether it needs the whole input, and so no cache, like prompt tuning and aLoRA."""
        return bool(self.virtual_tokens or getattr(self.config, "alora_invocation_tokens", None))

    def misfit(self, detail: str) -> LoadError:
        """Returns the error for an adapter that was trained on another model."""
        base = self.config.base_model_name_or_path or "another model"
        cure = f"serve it on the model it was trained on ({base})"
        return LoadError(f"adapter {self.source} does not fit this model: {detail}; {cure}")


def name_in_model(key: str) -> str:
    """Returns a saved weight's name without the modules that PEFT wraps around it."""
    return _WRAPPERS.sub("", key)


def why_not_plain_lora(adapter: PeftAdapter, but: str = "") -> str | None:
    """Returns why the adapter is not a plain LoRA, or None if it is.

    The option `but` is allowed.
    """
    from peft import LoraConfig

    if type(adapter.config) is not LoraConfig:
        return f"it is of type {adapter.config.peft_type.value}"
    defaults = LoraConfig().to_dict()
    for option, value in adapter.config.to_dict().items():
        if option not in {*_UNDERSTOOD, but} and value and value != defaults.get(option):
            return f"it sets {option}"
    return "its initialisation changes the base weights" if adapter.rewrites_base_at_load else None


def read_adapter(source: str | Path) -> PeftAdapter:
    with as_load_error(f"adapter {source}"):
        folder = local_folder(str(source), _FROM_THE_HUB)
        file = next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)
        if file is None or not (folder / "adapter_config.json").is_file():
            raise ValueError(
                "it lacks adapter_config.json or adapter_model.safetensors; "
                "name the folder that PEFT's save_pretrained wrote"
            )
        if 3 * file.stat().st_size > free_memory():  # the bytes, the tensors and the model's copy
            raise ValueError(f"{file.name} is over a third of the free memory")
        options, content = (folder / "adapter_config.json").read_bytes(), file.read_bytes()
        digest = hashlib.sha256(options)
        digest.update(content)
        config, weights = _parse_config(options), _parse_weights(file.name, content)
        return PeftAdapter(str(source), folder, digest.hexdigest()[:32], config, weights)


def _parse_config(content: bytes) -> Any:
    import_bitsandbytes()  # which PEFT would import
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    try:
        options = json.loads(content)
        kind = PEFT_TYPE_TO_CONFIG_MAPPING[options["peft_type"]]
    except (ValueError, KeyError, TypeError):
        raise ValueError("adapter_config.json is not JSON with a known peft_type") from None
    for name in options.keys() & {"r", "lora_alpha"}:
        if not (isinstance(options[name], int | float) and math.isfinite(options[name])):
            raise ValueError(f"{name} in adapter_config.json must be a number")
    known = inspect.signature(kind).parameters
    # PEFT would drop these with a warning, and compute something else than was trained.
    if newer := [k for k in options.keys() - known - _OBSOLETE_OPTIONS if options[k]]:
        raise ValueError(f"the installed peft lacks its option {min(newer)}; upgrade peft")
    with warnings.catch_warnings(action="ignore"):  # advice about training
        return kind(**{k: v for k, v in options.items() if k in known} | {"inference_mode": True})


def _parse_weights(name: str, content: bytes) -> dict[str, Tensor]:
    try:
        if name.endswith(".safetensors"):
            weights = safetensors.torch.load(content)
        else:
            weights = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        broken = [key for key, weight in weights.items() if not weight.isfinite().all()]
    except Exception as error:
        raise ValueError(f"{name} is cut short or holds no tensors; copy it again") from error
    if not weights:
        raise ValueError(f"{name} holds no weights")
    if broken:
        raise ValueError(f"{broken[0]} holds NaN or infinity, so its training diverged")
    return weights
