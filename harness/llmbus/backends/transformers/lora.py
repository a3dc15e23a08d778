"""Turns plain LoRAs into low-rank updates of the fused projections."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmbus.backends.common.adapter_files import SavedAdapter
from llmbus.kernels.interface import Projection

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
    *("base_model_name_or_path", "init_lora_weights", "eva_config", "fan_in_fan_out"),
}
_WEIGHT = re.compile(r"base_model\.model\.(model\.layers\.\d+\.\w+\.\w+)\.lora_[AB]\.weight")

Shapes = Mapping[str, tuple[int, int]]  # module name -> outputs, inputs


class LowRank(NamedTuple):
    reduce: Tensor  # [rank, inputs]
    expand: Tensor  # [outputs, rank], scaled


@dataclass(frozen=True)
class Lora:
    digest: str
    updates: Mapping[tuple[int, Projection], LowRank]


def why_not_plain(adapter: SavedAdapter) -> str | None:
    """None for a LoRA that `to_lora` reproduces exactly."""
    odd = next((key for key in adapter.weights if not _WEIGHT.fullmatch(key)), None)
    return unusual_option(adapter) or (odd and f"it holds {odd}")


def unusual_option(adapter: SavedAdapter) -> str | None:
    """What makes it more than a low-rank term added to a layer's output."""
    from peft import LoraConfig

    if type(adapter.config) is not LoraConfig:
        return f"it is of type {adapter.config.peft_type.value}"
    defaults = LoraConfig().to_dict()
    for option, value in adapter.config.to_dict().items():
        if option not in _UNDERSTOOD and value and value != defaults.get(option):
            return f"it sets {option}"
    return "its initialisation changes the base weights" if adapter.rewrites_base_at_load else None


def linear_shapes(model: Any) -> Shapes:
    modules = model.named_modules()
    return {
        n: (m.out_features, m.in_features) for n, m in modules if isinstance(m, torch.nn.Linear)
    }


def to_lora(adapter: SavedAdapter, shapes: Shapes) -> Lora:
    """As strict as PEFT can be: the weights must be exactly those that the config calls for."""
    from peft.tuners.tuners_utils import check_target_module_exists

    modules = {_WEIGHT.sub(r"\1", key) for key in adapter.weights}
    pairs = {module: _scaled_pair(adapter, module, shapes) for module in sorted(modules)}
    if adapter.config.target_modules not in (None, "all-linear"):
        targets = {m for m in shapes if check_target_module_exists(adapter.config, m)}
        if odd := targets ^ modules:
            raise adapter.misfit(f"its config and its weights disagree about {min(odd)}")

    updates = {}
    for layer in {int(module.split(".")[2]) for module in pairs}:
        for projection, parts in PARTS.items():
            names = [f"model.layers.{layer}.{part}" for part in parts]
            if modules.intersection(names):
                stacked = [pairs.get(name) or _nothing(*shapes[name]) for name in names]
                reduce = torch.cat([pair.reduce for pair in stacked])
                expand = torch.block_diag(*(pair.expand for pair in stacked))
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
        raise adapter.misfit(f"its weights for {module} match nothing")
    return LowRank(a.float(), b.float() * alpha / (math.sqrt(rank) if config.use_rslora else rank))
