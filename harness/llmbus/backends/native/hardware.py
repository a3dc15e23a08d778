"""Chooses the device and the kernels for a fused model, and checks that its weights fit."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from llmbus.backends.native.decoder import FusedDecoder
from llmbus.execution.devices import (
    choose_device,
    has_bf16,
    has_several_gpus,
    stays_on_one_gpu,
    weight_limits,
    why_unusable,
)
from llmbus.host_resources import free_memory
from llmbus.kernels.formats import Q8_0, Q8_N, QuantizedFormat
from llmbus.kernels.interface import Kernels
from llmbus.model_files.hub import LESS_MEMORY
from llmbus.protocol import LoadError
from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import collapse_spaces, shorten
from llmbus.settings import KernelName, ModelSettings

log = logging.getLogger(__name__)

_PACKED = 1.05  # Packing grows a GGUF file's weights by at most this factor.
_NOT_BUILT = "the C kernels were not built (install gcc, then reinstall llmbus)"


def device_for(settings: ModelSettings, *, gguf: bool) -> torch.device:
    """Chooses a device from the settings. Raises NotFused if another back end suits it better."""
    if gguf and settings.device != "cpu" and not settings.insists_on_fused and _llamacpp_has_gpu():
        raise NotFused("llama.cpp was built for a GPU")  # torch may not even see that GPU.
    if gguf and settings.device == "auto" and settings.kernels not in ("auto", "triton"):
        return torch.device("cpu")
    device = choose_device(settings)
    if device.type != "cpu" and settings.bits and not (gguf or settings.insists_on_fused):
        raise NotFused("--bits on a GPU means bitsandbytes, without --quantizer native")
    return device


def device_for_files(
    settings: ModelSettings, device: torch.device, files: Iterable[Path]
) -> torch.device:
    """Under `--device auto`, moves a GGUF model to the CPU if the GPU is too small or too old."""
    if device.type == "cpu" or settings.device != "auto":
        return device
    limits, size = weight_limits(settings, device), sum(file.stat().st_size for file in files)
    if limits and _PACKED * size <= limits[device.index] and has_bf16(device):
        return device
    log.warning("%s is too small or too old for the file, so it runs on the CPU", device)
    return torch.device("cpu")


def c_kernels(
    settings: ModelSettings, device: torch.device, *, integers: bool
) -> Kernels[Any] | None:
    """Returns the C kernels, or None if the model is to run in torch or Triton.

    `integers` says that the weights are quantized. torch is slow on those, so without the C kernels
    another back end gets the model.
    """
    name: KernelName = settings.kernels
    if name == "triton" and device.type != "cuda":
        raise LoadError("--kernels triton needs --device cuda")
    if name in ("torch", "triton") or (name == "auto" and device.type != "cpu"):
        return None
    if device.type != "cpu":
        raise LoadError(f"--kernels {name} needs --device cpu")
    try:
        from llmbus.kernels.c_kernels import CKernels, instruction_sets
    except ImportError:
        if name != "auto":
            raise LoadError(f"--kernels {name}: {_NOT_BUILT}") from None
        if integers and not settings.insists_on_fused:
            raise NotFused(_NOT_BUILT) from None
        log.warning("%s, so this is the slower path, in torch", _NOT_BUILT)
        return None
    usable = instruction_sets()
    if name != "auto" and name not in usable:
        raise LoadError(f"this CPU lacks --kernels {name}; it has {', '.join(usable)}")
    return CKernels(usable[0] if name == "auto" else name)


def use_triton(settings: ModelSettings, decoder: FusedDecoder) -> None:
    """Switches the decoder from the torch kernels to Triton's, if the two agree on this GPU."""
    try:
        from llmbus.backends.native.self_check import checked_kernels

        decoder.kernels = checked_kernels(decoder)
    except Exception as error:
        log.debug("the Triton kernels failed", exc_info=True)
        cause = shorten(collapse_spaces(str(error)), 300) or type(error).__name__
        # After a stray address, CUDA fails every call until the process ends.
        if settings.kernels == "triton" or why_unusable(decoder.device):
            raise LoadError(f"the Triton kernels failed: {cause}; use --kernels torch") from None
        log.warning("the Triton kernels failed, so a slower path runs the model: %s", cause)


def check_room(settings: ModelSettings, device: torch.device, size: int, *, gguf: bool) -> None:
    """Raises if `size` bytes of weights do not fit on the device.

    Without this check, the system would kill the process and leave no message.
    """
    if limits := weight_limits(settings, device):
        may_spread = has_several_gpus(settings, device) and not (gguf or settings.insists_on_fused)
        if may_spread and not stays_on_one_gpu(settings, device, size):
            raise NotFused("the weights are spread over several GPUs; see also --backend vllm")
        if size > limits["cpu" if device.type == "cpu" else device.index or 0]:
            raise NotFused(f"the weights do not fit on {device}")
    elif device.type == "cpu" and size > (free := free_memory()):
        sizes = f"needs {size / 2**30:.1f} GiB and {free / 2**30:.1f} GiB are free"
        if gguf:  # llama.cpp can still run it, by reading it from the disk at every step.
            raise NotFused(f"the file {sizes}")
        raise LoadError(f"{settings.model} {sizes}; {LESS_MEMORY}")


def _llamacpp_has_gpu() -> bool:
    try:
        import llama_cpp
    except ImportError:
        return False
    return bool(llama_cpp.llama_supports_gpu_offload())


def fastest_8_bits(kernels: Kernels[Any]) -> QuantizedFormat:
    """Returns the format for a model that is bound by arithmetic, as an encoder is.

    Q8_N is the faster on the instruction sets that have no dot product of bytes (VNNI).
    """
    return Q8_N if kernels.name in ("avx2", "avx512") else Q8_0
