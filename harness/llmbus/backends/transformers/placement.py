"""Which devices hold the weights."""

from typing import Any

import torch

from llmbus.backends.common.resources import free_memory
from llmbus.protocol import StartupError
from llmbus.settings import Settings, parse_size

_Limits = dict[int | str, int]  # a GPU's number or "cpu" -> bytes, as accelerate takes them


def choose_device(settings: Settings) -> torch.device:
    name = settings.device
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise StartupError(f"--device {name} is unknown; use auto, cpu, cuda or cuda:N") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        found = f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
        raise StartupError(f"--device {name}: {found}; check the driver, or use --device cpu")
    return device


def placement(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Arguments for `from_pretrained`."""
    gpus = [device.index or 0] if device.type == "cuda" else []
    spread = bool(gpus) and settings.device == "auto"
    if spread:
        gpus = list(range(torch.cuda.device_count()))
    if not (spread or settings.max_memory or settings.offload_folder):
        return {"device_map": {"": device}}  # unnamed, bitsandbytes would pick a GPU
    # Accelerate's own figure for the CPU overlooks a container's limit.
    free: _Limits = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}
    free["cpu"] = free_memory()
    limits = _limits(settings, gpus)
    return {
        "device_map": "auto",
        # A fifth is left for keys, values and activations.
        "max_memory": {place: limits.get(place, int(0.8 * size)) for place, size in free.items()},
        "offload_folder": settings.offload_folder,
    }


def places(model: Any) -> list[str]:
    """Where the weights ended up: `cuda:0`, `cpu`, `disk`."""
    found = getattr(model, "hf_device_map", {"": model.device}).values()
    return sorted({f"cuda:{place}" if isinstance(place, int) else str(place) for place in found})


def input_device(model: Any) -> torch.device:
    """Offloaded weights have no device; their hooks move the input to where they compute."""
    weight = model.get_input_embeddings().weight
    return torch.device("cpu" if weight.is_meta else weight.device)


def _limits(settings: Settings, gpus: list[int]) -> _Limits:
    limits: _Limits = {}
    for entry in (part for value in settings.max_memory for part in value.split(",")):
        place, _, size = entry.strip().rpartition("=")
        try:
            amount = parse_size(size)
            gpu = None if place in ("", "cpu") else int(place.removeprefix("cuda:"))
        except ValueError:
            raise StartupError(f"--max-memory {entry}: write 20GiB, 0=20GiB or cpu=64GiB") from None
        if gpu is not None and gpu not in gpus:
            raise StartupError(f"--max-memory {entry}: GPU {gpu} is not in use; see --device")
        if gpu is not None:
            limits[gpu] = amount
        elif place or not gpus:
            limits["cpu"] = amount
        else:
            limits = {**dict.fromkeys(gpus, amount), **limits}
    return limits
