"""Turns PEFT's LoRA adapters into low-rank updates of the fused projections.

As in vLLM, the A matrix is called shrink and the B matrix expand.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmbus.backends.native.spec import DeltaRuleSpec, ExpertsSpec, LinearSpec, ModelSpec
from llmbus.model_files.adapters.peft_files import PeftAdapter, why_not_plain_lora
from llmbus.model_files.tensor_names import is_tower_tensor, text_name

_PEFT = "base_model.model."
# This matches the A or B matrix of a projection in the text model. `root` is "model." unless the
# text model is wrapped in a multimodal one.
_HALF = re.compile(
    r"(?P<module>(?P<root>(\w+\.)+?)(layers\.\d+\..+|per_layer_model_projection))\.lora_[AB]\.weight"
)
_STACK = re.compile(r"(.*\.experts)(\.base_layer)?")


class LowRank(NamedTuple):
    """An update of `expand @ shrink` to a weight matrix."""

    shrink: Tensor  # [rank, inputs]
    expand: Tensor  # [outputs, rank], with the adapter's scaling multiplied in

    def padded(self, rank: int) -> "LowRank":
        more = rank - len(self.shrink)
        shrink = functional.pad(self.shrink, (0, 0, 0, more))
        return LowRank(shrink, functional.pad(self.expand, (0, more)))


@dataclass(frozen=True)
class Lora:
    """An adapter's updates, by the name of the module in the spec."""

    digest: str
    modules: Mapping[str, LowRank]


def why_not_plain(adapter: PeftAdapter) -> str | None:
    """Says why the fused decoder cannot reproduce an adapter exactly, or returns None if it can."""
    odd = (
        key
        for key, weight in _text_weights(adapter)
        if weight.ndim != 2 or not _HALF.fullmatch(key)
    )
    key = next(odd, None)
    return why_not_plain_lora(adapter, but="target_parameters") or (
        key and f"it holds {_PEFT}{key}"
    )


def to_lora(adapter: PeftAdapter, spec: ModelSpec) -> Lora:
    """Matches an adapter's weights with the model's projections.

    It is as strict as PEFT can be: the weights must be exactly those that the config calls for.
    """
    halves = [half for key, _ in _text_weights(adapter) if (half := _HALF.fullmatch(key))]
    root = halves[0]["root"] if halves else "model."
    if text_name(f"{root}layers") != "model.layers":
        raise adapter.misfit(f"its weights for {halves[0]['module']} match nothing")
    shapes = {  # The keys are the names that the adapter uses.
        root + name.removeprefix("model."): (outputs, linear.inputs)
        for linear in spec.projections
        for name, outputs in linear.whole_modules.items()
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
            pairs[text_name(module)] = low_rank(adapter, module, parameter, shapes.get(module))
        else:
            pairs[text_name(module)] = low_rank(adapter, module, module, shapes.get(module))
            modules.add(module)
    if adapter.config.target_modules not in (None, "all-linear"):
        known = (
            name for name in [*shapes, "lm_head"] if name in modules or ".experts." not in name
        )
        targets = {name for name in known if _is_target(adapter, name)}
        if odd := targets ^ modules:
            raise adapter.misfit(f"its config and its weights disagree about {min(odd)}")
    _split_joints(pairs, spec)
    for mixer in (layer.mixer for layer in spec.layers):
        if isinstance(mixer, DeltaRuleSpec) and mixer.tiled:
            _tile_heads(pairs, mixer)
    return Lora(adapter.digest, pairs)


def net_update(lora: Lora | None, merged: Lora | None, linear: LinearSpec) -> LowRank:
    """Returns `lora` minus `merged` as one update to a fused projection. Its rank may be 0."""
    added, undone = _stacked(lora, linear), _stacked(merged, linear)
    shrink = torch.cat([added.shrink, undone.shrink])
    return LowRank(shrink, torch.cat([added.expand, -undone.expand], dim=1))


def _stacked(lora: Lora | None, linear: LinearSpec) -> LowRank:
    """Joins the updates to the modules of a fused projection, such as Q, K and V, into one."""
    modules = lora.modules if lora else {}
    pairs = [
        modules.get(name) or LowRank(torch.empty(0, linear.inputs), torch.empty(outputs, 0))
        for name, outputs in linear.modules
    ]
    shrink = torch.cat([pair.shrink for pair in pairs])
    return LowRank(shrink, torch.block_diag(*(pair.expand for pair in pairs)))


def _text_weights(adapter: PeftAdapter) -> Iterator[tuple[str, Tensor]]:
    """Yields the adapter's weights except a vision or audio tower's, which text never reaches."""
    weights = ((key.removeprefix(_PEFT), weight) for key, weight in adapter.weights.items())
    return ((key, weight) for key, weight in weights if not is_tower_tensor(key))


def _unused_projections(spec: ModelSpec) -> set[str]:
    """Names the K and V projections of layers that read another layer's KV cache.

    Adapters are often saved with weights for them, although nothing uses those.
    """
    queries = (
        each.qkv.modules[0][0] for each in spec.attentions if each.kv_source_layer is not None
    )
    return {query.replace("q_proj", other) for query in queries for other in ("k_proj", "v_proj")}


def _is_target(adapter: PeftAdapter, name: str) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    # Some wrapped models name their modules differently in memory than on disk.
    in_memory = name.replace("language_model.model.", "model.language_model.")
    return any(check_target_module_exists(adapter.config, each) for each in (name, in_memory))


def _is_parameter(adapter: PeftAdapter, name: str) -> bool:
    return any(f".{name}".endswith(f".{each}") for each in adapter.config.target_parameters or ())


def low_rank(
    adapter: PeftAdapter, module: str, target: str, shape: tuple[int, int] | None, stacked: int = 1
) -> LowRank:
    """Reads, checks and scales the A and B matrices of `module`.

    `target` is the name that the config's rank and alpha patterns are matched with. `stacked` is
    the number of experts whose matrices are saved together.
    """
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
    """Splits an update to a stack of experts into one for each expert's projections.

    PEFT wraps a layer's `gate_up_proj` first and its `down_proj` second, so an inner `base_layer`
    is the former.
    """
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
    sizes = list(linears[0].whole_modules.values())
    first = "gate_up" if len(linears[0].modules) > 1 else "up"
    target = f"{stack}.{'down' if is_down else first}_proj"
    pair = low_rank(adapter, module, target, (sum(sizes), linears[0].inputs), len(linears))
    shrinks = pair.shrink.chunk(len(linears))
    return {
        name: LowRank(shrinks[index], expand[:, index :: len(linears)])
        for index, linear in enumerate(linears)
        for name, expand in zip(linear.whole_modules, pair.expand.split(sizes), strict=True)
    }


def _split_joints(pairs: dict[str, LowRank], spec: ModelSpec) -> None:
    """Replaces the update to each joint module by one to each of its parts."""
    for linear in spec.projections:
        wholes = {joint.name: pairs.pop(joint.name, None) for joint in linear.joints}
        for name, part in linear.parts.items():
            if pair := wholes[part.whole]:
                pairs[name] = LowRank(pair.shrink, pair.expand[part.rows()])


def _tile_heads(pairs: dict[str, LowRank], mixer: DeltaRuleSpec) -> None:
    """Reorders the value heads in a delta rule's updates, to match a GGUF file's weights."""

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
