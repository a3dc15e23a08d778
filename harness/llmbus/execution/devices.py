"""Chooses a model's device and dtype, and how much memory its weights may take on each device."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from llmbus.host_resources import free_memory
from llmbus.protocol import LoadError
from llmbus.settings import ModelSettings, parse_size

log = logging.getLogger(__name__)

Limits = dict[int | str, int]  # a GPU's number or "cpu" -> bytes, as accelerate takes them

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_OVERFLOWS_FP16 = re.compile(r"gemma[2-9]|glm4|plamo2|(long|m|um)?t5")
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_FOR_WEIGHTS = 0.8  # A fifth of the free memory is left for keys, values and activations.
_FOR_WEIGHTS_AND_CACHE = 0.9  # Beside a cache of a given size, a tenth is left for activations.


def choose_device(settings: ModelSettings) -> torch.device:
    """Returns the device that the settings name. For `auto`, that is the GPU with the most room."""
    name = settings.device
    try:
        device = torch.device("cuda" if name == "auto" else name)
    except RuntimeError:
        raise LoadError(f"--device {name} is unknown; use auto, cpu, cuda or cuda:N") from None
    if device.type != "cuda":
        return device
    for gpu in _roomiest_first(settings, _allowed_gpus(settings, device)):
        if not (cause := why_unusable(device := torch.device("cuda", gpu))):
            # cuDNN's attention builds a plan for each new length of text, and so at every step.
            torch.backends.cuda.enable_cudnn_sdp(False)
            return device
    if name != "auto":
        raise LoadError(f"--device {name}: {cause}, or use --device cpu")
    if _NVIDIA_DRIVER.exists():
        log.warning("running on the CPU, though this machine has a GPU: %s", cause)
    return torch.device("cpu")


def why_unusable(gpu: torch.device) -> str | None:
    """Returns why torch cannot use the GPU and how to mend that, or None if it can."""
    build = f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return f"{build} has no CUDA; install a build that has"
        needs = f"a driver for CUDA {torch.version.cuda}"
        return f"{build} sees no GPU; check CUDA_VISIBLE_DEVICES, and that there is {needs}"
    if gpu.index >= torch.cuda.device_count():
        return f"{build} sees {torch.cuda.device_count()} GPUs; name one of them"
    try:
        torch.ones(1, device=gpu).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"{build} cannot use {gpu} ({cause}); free its memory, install a torch built for it"
    return None


def has_bf16(gpu: torch.device) -> bool:
    return bool(torch.cuda.get_device_properties(gpu).major >= 8)


def choose_dtype(
    settings: ModelSettings,
    device: torch.device,
    saved: torch.dtype | None,
    family: str,
    *,
    in_c: bool = False,
) -> torch.dtype | None:
    """Returns the dtype to run the model in, or None for the checkpoint's own.

    `saved` is the checkpoint's dtype, and `family` its model type or GGUF architecture. `in_c` says
    that the C kernels will run it.
    """
    if device.type != "cpu":
        dtype = _DTYPES.get(settings.torch_dtype or "fp16")
        overflows = (dtype or saved) == torch.float16 and _OVERFLOWS_FP16.match(family)
        return _in_place_of_fp16(settings, device, family) if overflows else dtype
    if settings.torch_dtype:
        return _DTYPES.get(settings.torch_dtype)
    # The C kernels widen bf16 for free. Torch needs the CPU's help, or bf16 is slower than fp32.
    halves_are_fast = in_c or torch.cpu._is_avx512_bf16_supported()
    saved_in_halves = saved in (torch.float16, torch.bfloat16)
    return torch.bfloat16 if halves_are_fast and saved_in_halves else torch.float32


def weight_limits(settings: ModelSettings, device: torch.device) -> Limits | None:
    """Returns the bytes for weights on each device, or None to put them all on `device`."""
    gpus = _allowed_gpus(settings, device)
    if not ((gpus and settings.device == "auto") or settings.max_memory or settings.offload_folder):
        return None
    # Accelerate's own figure for the CPU overlooks a container's limit.
    free: Limits = {gpu: _free_on(gpu) for gpu in gpus}
    free["cpu"] = free_memory()
    given = _given_limits(settings, gpus)
    return {place: given.get(place, int(_FOR_WEIGHTS * size)) for place, size in free.items()}


def has_several_gpus(settings: ModelSettings, device: torch.device) -> bool:
    return len(_allowed_gpus(settings, device)) > 1


def stays_on_one_gpu(settings: ModelSettings, gpu: torch.device, size: int) -> bool:
    """Returns whether `size` bytes of weights stay on `gpu`, rather than spread over all GPUs.

    Spread layers run one after another, and not on the fused decoder, so one GPU is the faster.
    """
    named = {place for place, _ in _max_memory(settings)} - {None}
    limits = weight_limits(settings, gpu)
    if len(named) > 1 or (limits and size > limits[gpu.index]):
        return False
    cache = settings.cache_memory
    return not cache or size + cache <= _FOR_WEIGHTS_AND_CACHE * _free_on(gpu.index)


def _allowed_gpus(settings: ModelSettings, device: torch.device) -> list[int]:
    if device.type != "cuda":
        return []
    every = range(torch.cuda.device_count()) if settings.device == "auto" else ()
    return list(every) or [device.index or 0]


def _roomiest_first(settings: ModelSettings, gpus: list[int]) -> list[int]:
    """Sorts GPUs by their room for weights, and those that --max-memory ties by free memory."""
    if len(gpus) == 1:
        return gpus
    given, free = _given_limits(settings, gpus), {gpu: _free_on(gpu) for gpu in gpus}
    room = {gpu: min(given.get(gpu, size), size) for gpu, size in free.items()}
    return sorted(gpus, key=lambda gpu: (room[gpu], free[gpu]), reverse=True)


def _free_on(gpu: int) -> int:
    try:
        return torch.cuda.mem_get_info(gpu)[0]
    except RuntimeError:  # Even asking fails on a GPU that is full, or exclusive to a process.
        return 0


def _in_place_of_fp16(settings: ModelSettings, device: torch.device, family: str) -> torch.dtype:
    if not has_bf16(device):
        cause = f"{family} models overflow in fp16, and {device} has no bf16"
        raise LoadError(f"{cause}; use --torch-dtype fp32")
    level = logging.WARNING if settings.torch_dtype == "fp16" else logging.INFO
    log.log(level, "%s models overflow in fp16, so this one runs in bf16", family)
    return torch.bfloat16


def _given_limits(settings: ModelSettings, gpus: list[int]) -> Limits:
    """Applies --max-memory. A bare size is for every GPU, or for the CPU if there is no GPU."""
    limits: Limits = {}
    for place, size in _max_memory(settings):
        if isinstance(place, int) and place not in gpus:
            raise LoadError(f"--max-memory: GPU {place} is not in use; see --device")
        if place is not None:
            limits[place] = size
        elif gpus:
            limits = {**dict.fromkeys(gpus, size), **limits}
        else:
            limits["cpu"] = size
    return limits


def _max_memory(settings: ModelSettings) -> Iterator[tuple[int | str | None, int]]:
    """Parses --max-memory into places and bytes. A bare size has no place."""
    for entry in (part for value in settings.max_memory for part in value.split(",")):
        name, _, size = entry.strip().rpartition("=")
        try:
            place = (name or None) if name in ("", "cpu") else int(name.removeprefix("cuda:"))
            yield place, parse_size(size)
        except ValueError:
            raise LoadError(f"--max-memory {entry}: write 20GiB, 0=20GiB or cpu=64GiB") from None
