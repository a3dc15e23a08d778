"""The device and the kernels that the fused decoder gets."""

import logging
from typing import Any

import torch

from llmbus.backends.common.devices import choose_device, weight_limits
from llmbus.backends.common.hub import LESS_MEMORY
from llmbus.backends.common.resources import free_memory
from llmbus.backends.interface import NotFused
from llmbus.kernels.in_torch import TorchKernels
from llmbus.kernels.interface import Kernels
from llmbus.protocol import StartupError
from llmbus.settings import KernelName, Settings

log = logging.getLogger(__name__)

_NOT_BUILT = "the C kernels were not built (install gcc, then reinstall llmbus)"


def device_for(settings: Settings, *, gguf: bool) -> torch.device:
    """On a GPU, integer weights run in plain torch, which other libraries beat."""
    no_kernels = NotFused("it has no integer kernels for a GPU")
    if gguf and settings.device == "auto":
        if not settings.insists_on_fused and _llamacpp_has_gpu():
            raise NotFused("llama.cpp was built for a GPU")
        return torch.device("cpu")
    if gguf and settings.device != "cpu" and not settings.insists_on_fused:
        raise no_kernels  # without asking torch, which may not see a GPU that llama.cpp does
    device = choose_device(settings)
    if device.type != "cpu" and settings.bits and not settings.insists_on_fused:
        raise no_kernels
    return device


def choose_kernels(settings: Settings, device: torch.device, *, integers: bool) -> Kernels[Any]:
    name: KernelName = settings.kernels
    if name == "torch" or (name == "auto" and device.type != "cpu"):
        return TorchKernels(device)
    if device.type != "cpu":
        raise StartupError(f"--kernels {name} needs --device cpu")
    try:
        from llmbus.kernels.in_c import CKernels, instruction_sets
    except ImportError:
        if name != "auto":
            raise StartupError(f"--kernels {name}: {_NOT_BUILT}") from None
        if integers and not settings.insists_on_fused:
            raise NotFused(_NOT_BUILT) from None
        log.warning("%s, so this is the slower path, in torch", _NOT_BUILT)
        return TorchKernels(device)
    usable = instruction_sets()
    if name != "auto" and name not in usable:
        raise StartupError(f"this CPU lacks --kernels {name}; it has {', '.join(usable)}")
    return CKernels(usable[0] if name == "auto" else name)


def check_room(settings: Settings, device: torch.device, size: int, *, gguf: bool) -> None:
    """Without this, the system would kill the process and leave no message."""
    if limits := weight_limits(settings, device):
        if len(limits) > 2 and not settings.insists_on_fused:
            raise NotFused("the weights are spread over several GPUs")
        if size > limits["cpu" if device.type == "cpu" else device.index or 0]:
            raise NotFused(f"the weights do not fit on {device}")
    elif device.type == "cpu" and size > (free := free_memory()):
        sizes = f"needs {size / 2**30:.1f} GiB and {free / 2**30:.1f} GiB are free"
        if gguf:  # llama.cpp can read it from the disk at every step
            raise NotFused(f"the file {sizes}")
        raise StartupError(f"{settings.model} {sizes}; {LESS_MEMORY}")


def _llamacpp_has_gpu() -> bool:
    try:
        import llama_cpp
    except ImportError:
        return False
    return bool(llama_cpp.llama_supports_gpu_offload())
