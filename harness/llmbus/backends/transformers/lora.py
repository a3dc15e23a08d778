"""Reads PEFT adapters, and turns plain LoRAs into low-rank updates of the fused projections."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmbus.backends.adapters import digest_of
from llmbus.backends.hub import explained, local_folder
from llmbus.kernels.interface import Projection
from llmbus.protocol import StartupError

# The modules of a layer whose weights are stacked into each projection.
PARTS = {
    Projection.QKV: ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    Projection.OUT: ("self_attn.o_proj",),
    Projection.GATE_UP: ("mlp.gate_proj", "mlp.up_proj"),
    Projection.DOWN: ("mlp.down_proj",),
}
# Options that are applied below, or that only decide which weights exist or how they train.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "inference_mode", "task_type", "auto_mapping", "peft_version", "revision"),
    *("base_model_name_or_path", "init_lora_weights"),
}
_WEIGHT = re.compile(r"base_model\.model\.(model\.layers\.\d+\.\w+\.\w+)\.lora_[AB]\.weight")

Shapes = Mapping[str, tuple[int, int]]  # module name -> outputs, inputs


@dataclass(frozen=True, eq=False)
class SavedAdapter:
    folder: Path
    digest: str
    config: Any
    weights: Mapping[str, Tensor]

    @property
    def rewrites_base_at_load(self) -> bool:
        """PiSSA, OLoRA and the like move part of the base weights into the adapter."""
        init = getattr(self.config, "init_lora_weights", True)
        return init not in (True, False, "gaussian", "eva", "orthogonal")


class LowRank(NamedTuple):
    reduce: Tensor  # [rank, inputs]
    expand: Tensor  # [outputs, rank], scaled


@dataclass(frozen=True)
class Lora:
    digest: str
    updates: Mapping[tuple[int, Projection], LowRank]


def read_adapter(source: str | Path) -> SavedAdapter:
    from peft import PeftConfig, load_peft_weights

    with explained(f"adapter {source}"):
        folder = local_folder(str(source), ["adapter_*", "*token*", "*.jinja", "vocab*", "merges*"])
        if not (folder / "adapter_config.json").is_file():
            raise StartupError(f"adapter {source} has no adapter_config.json; name PEFT's output")
        if not any(folder.glob("adapter_model.*")):
            raise StartupError(f"adapter {source} has no adapter_model.safetensors")
        digest = digest_of(folder.glob("adapter_*"))
        # Copied, since the tensors map a file that may be overwritten while they are in use.
        weights = {k: w.clone() for k, w in load_peft_weights(str(folder), device="cpu").items()}
        return SavedAdapter(folder, digest, PeftConfig.from_pretrained(str(folder)), weights)


def why_not_plain(adapter: SavedAdapter) -> str | None:
    """None for a LoRA that `to_lora` reproduces exactly."""
    from peft import LoraConfig

    if type(adapter.config) is not LoraConfig:
        return f"it is of type {adapter.config.peft_type.value}"
    defaults = LoraConfig().to_dict()
    for option, value in adapter.config.to_dict().items():
        if option not in _UNDERSTOOD and value and value != defaults.get(option):
            return f"it sets {option}"
    if adapter.rewrites_base_at_load:
        return "its initialisation changes the base weights"
    odd = next((key for key in adapter.weights if not _WEIGHT.fullmatch(key)), None)
    return odd and f"it holds {odd}"


def linear_shapes(model: Any) -> Shapes:
    modules = model.named_modules()
    return {
        n: (m.out_features, m.in_features) for n, m in modules if isinstance(m, torch.nn.Linear)
    }


def to_lora(adapter: SavedAdapter, shapes: Shapes) -> Lora:
    pairs: dict[str, LowRank] = {}
    for key in adapter.weights:
        module = _WEIGHT.sub(r"\1", key)
        pairs[module] = pairs.get(module) or _scaled_pair(adapter, module, shapes)
    if not pairs:
        raise StartupError(f"adapter {adapter.folder.name} holds no weights")

    updates = {}
    for layer in {int(module.split(".")[2]) for module in pairs}:
        for projection, parts in PARTS.items():
            modules = [f"model.layers.{layer}.{part}" for part in parts]
            if any(module in pairs for module in modules):
                stacked = [pairs.get(module) or _nothing(*shapes[module]) for module in modules]
                reduce = torch.cat([pair.reduce for pair in stacked])
                expand = torch.block_diag(*(pair.expand for pair in stacked))  # type: ignore[no-untyped-call]
                updates[layer, projection] = LowRank(reduce, expand)
    return Lora(adapter.digest, updates)


def _nothing(outputs: int, inputs: int) -> LowRank:
    return LowRank(torch.empty(0, inputs), torch.empty(outputs, 0))


def _scaled_pair(adapter: SavedAdapter, module: str, shapes: Shapes) -> LowRank:
    from peft.utils.other import get_pattern_key

    config = adapter.config
    rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, module), config.r)
    alpha = config.alpha_pattern.get(
        get_pattern_key(config.alpha_pattern, module), config.lora_alpha
    )
    a, b = (adapter.weights.get(f"base_model.model.{module}.lora_{half}.weight") for half in "AB")
    outputs, inputs = shapes.get(module, (0, 0))
    if a is None or b is None or a.shape != (rank, inputs) or b.shape != (outputs, rank):
        raise StartupError(
            f"the weights of adapter {adapter.folder.name} for {module} match nothing in this "
            f"model; it was trained on {config.base_model_name_or_path or 'another one'}"
        )
    return LowRank(a.float(), b.float() * alpha / (math.sqrt(rank) if config.use_rslora else rank))
