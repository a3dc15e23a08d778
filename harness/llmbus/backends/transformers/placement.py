"""Places a model's weights on devices, and estimates what else each device needs room for."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from llmbus.execution.devices import weight_limits
from llmbus.execution.kv_cache_memory import MemoryDemand
from llmbus.settings import ModelSettings


class LayerCache(NamedTuple):
    """Where one layer's KV cache lies, and the bytes that it takes for each token."""

    device: torch.device
    token_bytes: int


def placement(settings: ModelSettings, device: torch.device) -> dict[str, Any]:
    """Returns the arguments that tell `from_pretrained` where to put the weights."""
    limits = weight_limits(settings, device)
    if limits is None:
        return {"device_map": {"": device}}  # without a name, bitsandbytes would pick a GPU
    return {"device_map": "auto", "max_memory": limits, "offload_folder": settings.offload_folder}


def places(model: Any) -> list[str]:
    """Returns where the weights ended up, such as `cuda:0`, `cpu` and `disk`."""
    found = getattr(model, "hf_device_map", {"": model.device}).values()
    return sorted({f"cuda:{place}" if isinstance(place, int) else str(place) for place in found})


def facts(model: Any) -> dict[str, Any]:
    return {
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": ",".join(places(model)),
        "weight_bytes": model.get_memory_footprint(),
    }


def input_device(model: Any) -> torch.device:
    """Returns the device for input ids. It is the CPU if the embeddings are offloaded.

    Offloaded weights have no device, and their hooks move the input to where they compute.
    """
    weight = model.get_input_embeddings().weight
    return torch.device("cpu" if weight.is_meta else weight.device)


def layer_devices(model: Any, count: int) -> list[torch.device]:
    """Returns the device of each layer. An offloaded layer computes on the first GPU, if any."""
    stacks = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == count]
    first = min((p.device for p in model.parameters() if p.is_cuda), key=str, default=None)
    weights = [next(layer.parameters(), None) for layer in stacks[0]] if stacks else [None] * count
    usual = first or input_device(model)
    return [each.device if each is not None and each.is_cuda else usual for each in weights]


def demand(model: Any, layers: Sequence[LayerCache], context: int) -> MemoryDemand:
    """Estimates from the model's config what it needs besides its weights."""
    shares = Counter[torch.device]()
    for layer in layers:
        shares[layer.device] += layer.token_bytes
    config = model.config.get_text_config().to_dict()

    def largest(*fields: str) -> int:
        """Returns the largest value of the fields, any of which may be a list by layer."""
        values = (config.get(field) or 1 for field in fields)
        return max(max(each) if isinstance(each, list | tuple) else each for each in values)

    vocabulary, hidden = model.get_input_embeddings().weight.shape
    inner = max(4 * hidden, largest("intermediate_size", "ffn_dim", "d_ff"))
    widest = hidden + 2 * inner * largest("num_experts_per_tok", "moe_topk")
    moved = 4 * hidden * inner if getattr(model, "hf_quantizer", None) else 0
    if {"cpu", "disk"} & set(places(model)):
        moved = model.dtype.itemsize * hidden * max(vocabulary, inner)
    gathered = context * max(layer.token_bytes for layer in layers)
    return MemoryDemand(shares, widest, vocabulary, gathered, moved)
