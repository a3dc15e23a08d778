"""Turns plain LoRAs into low-rank updates of the fused projections."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmbus.backends.native.spec import DeltaRuleSpec, ExpertsSpec, LinearSpec, ModelSpec
from llmbus.model_files.adapters.peft_files import PeftAdapter, unusual_option
from llmbus.model_files.tensor_names import is_of_a_tower, text_name

_PEFT = "base_model.model."
# A half of the update to one of a text model's projections. Unwrapped, `root` is "model.".
_HALF = re.compile(
    r"(?P<module>(?P<root>(\w+\.)+?)(layers\.\d+\..+|per_layer_model_projection))\.lora_[AB]\.weight"
)
_STACK = re.compile(r"(.*\.experts)(\.base_layer)?")


class LowRank(NamedTuple):
    shrink: Tensor  # [rank, inputs]
    expand: Tensor  # [outputs, rank], scaled

    def padded(self, rank: int) -> "LowRank":
        more = rank - len(self.shrink)
        shrink = functional.pad(self.shrink, (0, 0, 0, more))
        return LowRank(shrink, functional.pad(self.expand, (0, more)))


@dataclass(frozen=True)
class Lora:
    digest: str
    modules: Mapping[str, LowRank]


def why_not_plain(adapter: PeftAdapter) -> str | None:
    """None for a LoRA that the fused decoder reproduces exactly."""
    odd = (
        key
        for key, weight in _text_weights(adapter)
        if weight.ndim != 2 or not _HALF.fullmatch(key)
    )
    key = next(odd, None)
    return unusual_option(adapter, but="target_parameters") or (key and f"it holds {_PEFT}{key}")


def to_lora(adapter: PeftAdapter, spec: ModelSpec) -> Lora:
    """As strict as PEFT can be: the weights must be exactly those that the config calls for."""
    halves = [half for key, _ in _text_weights(adapter) if (half := _HALF.fullmatch(key))]
    root = halves[0]["root"] if halves else "model."
    if text_name(f"{root}layers") != "model.layers":
        raise adapter.misfit(f"its weights for {halves[0]['module']} match nothing")
    shapes = {  # under the names that the adapter knows
        root + name.removeprefix("model."): (outputs, linear.inputs)
        for linear in spec.projections
        for name, outputs in linear.modules
    }
    pairs: dict[str, LowRank] = {}
    modules = set()
    unread = _unused_projections(spec)
    for module in sorted({half["module"] for half in halves}):
        if text_name(module) in unread:
            continue
        if _STACK.fullmatch(module):
            pairs |= _expert_pairs(adapter, module, spec)
        elif _is_parameter(adapter, parameter := f"{module}.weight"):
            pairs[text_name(module)] = _pair(adapter, module, parameter, shapes.get(module))
        else:
            pairs[text_name(module)] = _pair(adapter, module, module, shapes.get(module))
            modules.add(module)
    if adapter.config.target_modules not in (None, "all-linear"):
        known = (
            name for name in [*shapes, "lm_head"] if name in modules or ".experts." not in name
        )
        targets = {name for name in known if _is_target(adapter, name)}
        if odd := targets ^ modules:
            raise adapter.misfit(f"its config and its weights disagree about {min(odd)}")
    for mixer in (layer.mixer for layer in spec.layers):
        if isinstance(mixer, DeltaRuleSpec) and mixer.tiled:
            _tile_heads(pairs, mixer)
    return Lora(adapter.digest, pairs)


def net_update(lora: Lora | None, merged: Lora | None, linear: LinearSpec) -> LowRank:
    """`lora` less `merged`, for all the modules of a fused projection. Its rank may be 0."""
    added, undone = _stacked(lora, linear), _stacked(merged, linear)
    shrink = torch.cat([added.shrink, undone.shrink])
    return LowRank(shrink, torch.cat([added.expand, -undone.expand], dim=1))


def _stacked(lora: Lora | None, linear: LinearSpec) -> LowRank:
    modules = lora.modules if lora else {}
    pairs = [
        modules.get(name) or LowRank(torch.empty(0, linear.inputs), torch.empty(outputs, 0))
        for name, outputs in linear.modules
    ]
    shrink = torch.cat([pair.shrink for pair in pairs])
    return LowRank(shrink, torch.block_diag(*(pair.expand for pair in pairs)))


def _text_weights(adapter: PeftAdapter) -> Iterator[tuple[str, Tensor]]:
    """Text never passes through a tower."""
    weights = ((key.removeprefix(_PEFT), weight) for key, weight in adapter.weights.items())
    return ((key, weight) for key, weight in weights if not is_of_a_tower(key))


def _unused_projections(spec: ModelSpec) -> set[str]:
    """Layers that share another's keys and values are often saved with projections for them."""
    queries = (
        each.qkv.modules[0][0] for each in spec.attentions if each.kv_source_layer is not None
    )
    return {query.replace("q_proj", other) for query in queries for other in ("k_proj", "v_proj")}


def _is_target(adapter: PeftAdapter, name: str) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    in_memory = name.replace("language_model.model.", "model.language_model.")  # where it differs
    return any(check_target_module_exists(adapter.config, each) for each in (name, in_memory))


def _is_parameter(adapter: PeftAdapter, name: str) -> bool:
    return any(f".{name}".endswith(f".{each}") for each in adapter.config.target_parameters or ())


def _pair(
    adapter: PeftAdapter, module: str, target: str, shape: tuple[int, int] | None, stacked: int = 1
) -> LowRank:
    """`target` is the name that the config's patterns match."""
    from peft.utils.other import get_pattern_key

    config = adapter.config
    rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, target), config.r)
    alpha = config.alpha_pattern.get(
        get_pattern_key(config.alpha_pattern, target), config.lora_alpha
    )
    a, b = (adapter.weights.get(f"{_PEFT}{module}.lora_{half}.weight") for half in "AB")
    (outputs, inputs), ranks = shape or (0, 0), rank * stacked
    if a is None or b is None or a.shape != (ranks, inputs) or b.shape != (outputs, ranks):
        raise adapter.misfit(f"its weights for {module} match nothing")
    return LowRank(a.float(), b.float() * alpha / (math.sqrt(rank) if config.use_rslora else rank))


def _expert_pairs(adapter: PeftAdapter, module: str, spec: ModelSpec) -> dict[str, LowRank]:
    """PEFT wraps a layer's stack of `gate_up_proj` first, and then that of `down_proj`."""
    stack = module.removesuffix(".base_layer")
    is_down = module == stack and _is_parameter(adapter, f"{stack}.down_proj")
    linears = [
        expert.down if is_down else expert.gate_up
        for layer in spec.layers
        if isinstance(layer.mlp, ExpertsSpec)
        and layer.mlp.experts[0].down.modules[0][0].startswith(text_name(stack) + ".")
        for expert in layer.mlp.experts
    ]
    if not linears:
        raise adapter.misfit(f"its weights for {module} match nothing")
    sizes = [outputs for _, outputs in linears[0].modules]
    target = f"{stack}.{'down' if is_down else 'gate_up'}_proj"
    pair = _pair(adapter, module, target, (sum(sizes), linears[0].inputs), len(linears))
    shrinks = pair.shrink.chunk(len(linears))
    return {
        name: LowRank(shrinks[index], expand[:, index :: len(linears)])
        for index, linear in enumerate(linears)
        for (name, _), expand in zip(linear.modules, pair.expand.split(sizes), strict=True)
    }


def _tile_heads(pairs: dict[str, LowRank], mixer: DeltaRuleSpec) -> None:
    """Puts the value heads in the order of the weights that they are added to."""

    def tiled(rows: Tensor, size: int) -> Tensor:
        others, heads = rows.tensor_split([len(rows) - mixer.heads * size])
        heads = torch.unflatten(heads, 0, (mixer.key_heads, -1, size)).transpose(0, 1)
        return torch.cat([others, heads.flatten(0, 2)])

    sizes = mixer.value_dim, mixer.value_dim, 1, 1
    for (name, _), size in zip(mixer.in_proj.modules, sizes, strict=True):
        if pair := pairs.get(name):
            pairs[name] = LowRank(pair.shrink, tiled(pair.expand, size))
    if pair := pairs.get(name := mixer.out.modules[0][0]):
        pairs[name] = LowRank(tiled(pair.shrink.T, mixer.value_dim).T, pair.expand)
