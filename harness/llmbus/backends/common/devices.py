"""Which device a model runs on, in which type, and how much of its memory it may take."""

from collections.abc import Collection

import torch

from llmbus.backends.common.resources import cache_bytes, free_memory, whole_pages
from llmbus.kernels.interface import PAGE_TOKENS
from llmbus.protocol import StartupError
from llmbus.settings import Settings, parse_size

Limits = dict[int | str, int]  # a GPU's number or "cpu" -> bytes, as accelerate takes them

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
MOST_PAGES = 1 << 22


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


def choose_dtype(
    settings: Settings, device: torch.device, saved: torch.dtype | None, *, in_c: bool = False
) -> torch.dtype | None:
    """None is the checkpoint's own."""
    if settings.torch_dtype:
        return _DTYPES.get(settings.torch_dtype)
    if device.type != "cpu":
        return torch.float16
    # The C kernels widen bf16 for free. Torch needs the CPU's help, or bf16 is slower than fp32.
    halves_are_fast = in_c or torch.cpu._is_avx512_bf16_supported()
    saved_in_halves = saved in (torch.float16, torch.bfloat16)
    return torch.bfloat16 if halves_are_fast and saved_in_halves else torch.float32


def weight_limits(settings: Settings, device: torch.device) -> Limits | None:
    """The room for weights in each place; None if they all go on `device`, whatever their size."""
    gpus = [device.index or 0] if device.type == "cuda" else []
    spread = bool(gpus) and settings.device == "auto"
    if spread:
        gpus = list(range(torch.cuda.device_count()))
    if not (spread or settings.max_memory or settings.offload_folder):
        return None
    # Accelerate's own figure for the CPU overlooks a container's limit.
    free: Limits = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}
    free["cpu"] = free_memory()
    given = _given_limits(settings, gpus)
    # A fifth is left for keys, values and activations.
    return {place: given.get(place, int(0.8 * size)) for place, size in free.items()}


def cache_memory(settings: Settings, gpus: Collection[torch.device], one_context: int) -> int:
    """Once the weights are in place."""
    if gpus and not settings.cache_memory:
        torch.cuda.empty_cache()  # what loading reserved would count as taken
        # The rest is for activations, and for the copy made when the cache grows.
        return int(0.7 * len(gpus) * min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus))
    return cache_bytes(settings, one_context)


def cache_pages(
    settings: Settings, gpus: Collection[torch.device], context: int, page_bytes: int
) -> int:
    memory = cache_memory(settings, gpus, -(-context // PAGE_TOKENS) * page_bytes)
    return min(whole_pages(memory, page_bytes), MOST_PAGES)


def _given_limits(settings: Settings, gpus: list[int]) -> Limits:
    limits: Limits = {}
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
