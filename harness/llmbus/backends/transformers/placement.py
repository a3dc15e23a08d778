"""Which devices hold the weights."""

from typing import Any

import torch

from llmbus.backends.common.devices import weight_limits
from llmbus.settings import Settings


def placement(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Arguments for `from_pretrained`."""
    limits = weight_limits(settings, device)
    if limits is None:
        return {"device_map": {"": device}}  # unnamed, bitsandbytes would pick a GPU
    return {"device_map": "auto", "max_memory": limits, "offload_folder": settings.offload_folder}


def places(model: Any) -> list[str]:
    """Where the weights ended up: `cuda:0`, `cpu`, `disk`."""
    found = getattr(model, "hf_device_map", {"": model.device}).values()
    return sorted({f"cuda:{place}" if isinstance(place, int) else str(place) for place in found})


def input_device(model: Any) -> torch.device:
    """Offloaded weights have no device; their hooks move the input to where they compute."""
    weight = model.get_input_embeddings().weight
    return torch.device("cpu" if weight.is_meta else weight.device)
