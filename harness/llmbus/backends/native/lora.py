"""Turns plain LoRAs into low-rank updates of the fused projections."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmbus.backends.common.adapter_files import LAYER_LORA, SavedAdapter
from llmbus.backends.native.spec import LinearSpec, ModelSpec, Shapes


class LowRank(NamedTuple):
    reduce: Tensor  # [rank, inputs]
    expand: Tensor  # [outputs, rank], scaled

    def padded(self, rank: int) -> "LowRank":
        more = rank - len(self.reduce)
        return LowRank(functional.pad(self.reduce, (0, 0, 0, more)), functional.pad(self.expand, (0, more)))


@dataclass(frozen=True)
class Lora:
    digest: str
    modules: Mapping[str, LowRank]


def to_lora(adapter: SavedAdapter, spec: ModelSpec) -> Lora:
    """As strict as PEFT can be: the weights must be exactly those that the config calls for."""
    from peft.tuners.tuners_utils import check_target_module_exists

    linears = spec.projections
    shapes = {name: (outputs, each.inputs) for each in linears for name, outputs in each.modules}
    modules = {LAYER_LORA.sub(r"\1", key) for key in adapter.weights}
    pairs = {module: _scaled_pair(adapter, module, shapes) for module in sorted(modules)}
    if adapter.config.target_modules not in (None, "all-linear"):
        known = [*shapes, "lm_head"]
        targets = {name for name in known if check_target_module_exists(adapter.config, name)}
        if odd := targets ^ modules:
            raise adapter.misfit(f"its config and its weights disagree about {min(odd)}")
    return Lora(adapter.digest, pairs)


def net_update(lora: Lora | None, merged: Lora | None, linear: LinearSpec) -> LowRank:
    """`lora` less `merged`, for all the modules of a fused projection. Its rank may be 0."""
    added, undone = _stacked(lora, linear), _stacked(merged, linear)
    reduce = torch.cat([added.reduce, undone.reduce])
    return LowRank(reduce, torch.cat([added.expand, -undone.expand], dim=1))


def _stacked(lora: Lora | None, linear: LinearSpec) -> LowRank:
    modules = lora.modules if lora else {}
    pairs = [
        modules.get(name) or LowRank(torch.empty(0, linear.inputs), torch.empty(outputs, 0))
        for name, outputs in linear.modules
    ]
    reduce = torch.cat([pair.reduce for pair in pairs])
    return LowRank(reduce, torch.block_diag(*(pair.expand for pair in pairs)))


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
