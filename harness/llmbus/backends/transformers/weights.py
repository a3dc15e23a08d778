"""Loads a model's weights as the flags say: type, quantization and placement."""

import logging
import sys
from typing import Any

import torch
import transformers

from llmbus.backends.resources import free_memory
from llmbus.protocol import StartupError
from llmbus.settings import Settings, parse_size

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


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


def choose_dtype(settings: Settings, device: torch.device, config: Any, *, fused_in_c: bool) -> Any:
    if settings.torch_dtype:
        return _DTYPES.get(settings.torch_dtype, "auto")
    if device.type != "cpu":
        return torch.float16
    # The C kernels widen bf16 for free. Torch needs the CPU's help, or bf16 is slower than fp32.
    halves_are_fast = fused_in_c or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if halves_are_fast and config.dtype != torch.float32 else torch.float32


def hub_options(settings: Settings) -> dict[str, Any]:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return {"trust_remote_code": settings.trust_remote_code}


def load_weights(settings: Settings, config: Any, device: torch.device, dtype: Any) -> Any:
    options = hub_options(settings) | placement(settings, device)
    if settings.bits:
        if getattr(config, "quantization_config", None):
            raise StartupError(f"{settings.model} is quantized already; leave out --bits")
        options["quantization_config"] = _quantization(settings, config, dtype, options)
    seq2seq = config.is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    if device.type == "cpu" and "device_map" not in options and not settings.bits:
        _check_memory(loader, config, dtype, settings)
    model = loader.from_pretrained(settings.model, config=config, dtype=dtype, **options)
    if device.type == "cpu":
        _avoid_cpu_repacking_faults(model)
    return model.eval().requires_grad_(False)


def placement(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Arguments for `from_pretrained`. One device needs no map, and none of its hooks."""
    limits = _memory_limits(settings, device)
    spread = settings.device == "auto" and device.type == "cuda"
    if not (limits or spread or settings.offload_folder):
        return {} if device.type == "cpu" else {"device_map": {"": device}}
    if not spread:  # keep to the device that was asked for
        own: dict[Any, int] = (
            {} if device.type == "cpu" else {device.index or 0: torch.cuda.mem_get_info(device)[0]}
        )
        limits = {
            place: limits.get(place, free) for place, free in {**own, "cpu": free_memory()}.items()
        }
    return {
        "device_map": "auto",
        "max_memory": limits or None,
        "offload_folder": settings.offload_folder,
    }


def _memory_limits(settings: Settings, device: torch.device) -> dict[Any, int]:
    limits: dict[Any, int] = {}
    for entry in (part for value in settings.max_memory for part in value.split(",")):
        place, _, size = entry.rpartition("=")
        try:
            if place:
                limits["cpu" if place == "cpu" else int(place.removeprefix("cuda:"))] = parse_size(
                    size
                )
            elif device.type == "cpu":
                limits["cpu"] = parse_size(size)
            else:
                limits |= dict.fromkeys(range(torch.cuda.device_count()), parse_size(size))
        except ValueError:
            raise StartupError(f"--max-memory {entry}: write 20GiB, 0=20GiB or cpu=64GiB") from None
    return {"cpu": free_memory()} | limits if limits else {}


def _quantization(settings: Settings, config: Any, dtype: Any, options: dict[str, Any]) -> Any:
    # bitsandbytes casts its input, and says so at every matrix product.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=settings.bits == 4,
        load_in_8bit=settings.bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=(config.dtype or torch.float32) if dtype == "auto" else dtype,
        llm_int8_enable_fp32_cpu_offload=options.get("device_map") == "auto",
    )


def _check_memory(loader: Any, config: Any, dtype: Any, settings: Settings) -> None:
    """Without this, the system would kill the process and leave no message."""
    with torch.device("meta"):
        skeleton = loader.from_config(config, trust_remote_code=settings.trust_remote_code)
    width = ((config.dtype or torch.float32) if dtype == "auto" else dtype).itemsize
    needed, free = skeleton.num_parameters() * width, free_memory()
    if needed > free and not getattr(config, "quantization_config", None):
        raise StartupError(
            f"{settings.model} needs {needed / 2**30:.1f} GiB and {free / 2**30:.1f} GiB are free; "
            "try --bits 4, --max-memory with --offload-folder, or a smaller model"
        )


def _avoid_cpu_repacking_faults(model: Any) -> None:
    """On AVX-512 BF16, bitsandbytes repacks 4-bit weights at first use and fails on odd shapes."""
    for module in model.modules():
        repacks = getattr(module, "support_avx512bf16_for_cpu", False)
        if repacks and (module.out_features % 32 or module.in_features % 64):
            module.support_avx512bf16_for_cpu = False
