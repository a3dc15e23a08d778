"""Loads a model's weights in the type and the width that the flags ask for."""

import logging
from typing import Any

import torch
import transformers

from llmbus.backends.common.hub import LESS_MEMORY
from llmbus.backends.common.resources import free_memory
from llmbus.backends.transformers.placement import placement, places
from llmbus.protocol import LoadError
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)


def load_weights(
    settings: ModelSettings,
    loader: Any,
    config: Any,
    device: torch.device,
    dtype: torch.dtype | None,
) -> Any:
    options = placement(settings, device)
    computes_in = dtype or config.dtype or torch.float32
    if getattr(config, "quantization_config", None):
        if settings.bits:
            raise LoadError(f"{settings.model} is quantized already; leave out --bits")
    elif device.type == "cpu" and "max_memory" not in options:
        _check_memory(settings, loader, config, computes_in)
    if settings.bits:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=settings.bits == 4,
            load_in_8bit=settings.bits == 8,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=computes_in,
        )
    model, report = loader.from_pretrained(
        settings.model,
        config=config,
        dtype=dtype or "auto",
        trust_remote_code=settings.trust_remote_code,
        output_loading_info=True,
        **options,
    )
    # transformers fills those with random numbers. A bare encoder's pooler goes unread.
    unread = "pooler." if model.base_model is model else ()
    if missing := [key for key in report["missing_keys"] if not key.startswith(unread)]:
        raise LoadError(
            f"{settings.model} lacks {min(missing)}, which {type(model).__name__} needs; "
            "name a model that was trained for this task, or see --task"
        )
    if "disk" in (found := places(model)) or (device.type != "cpu" and "cpu" in found):
        log.warning("some weights are offloaded, which is slow: they are on %s", ", ".join(found))
    _avoid_cpu_repacking_faults(model)
    return model.eval().requires_grad_(False)


def generating_loader(config: Any, *, whole: bool) -> Any:
    """`whole` asks for a wrapped model's tower too, even where its text model can load alone."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    wraps_text = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if wraps_text and (whole or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _check_memory(settings: ModelSettings, loader: Any, config: Any, dtype: torch.dtype) -> None:
    """Without this, the system would kill the process and leave no message."""
    with torch.device("meta"):
        skeleton = loader.from_config(config, trust_remote_code=settings.trust_remote_code)
    needed = skeleton.num_parameters() * (settings.bits / 8 if settings.bits else dtype.itemsize)
    if needed > (free := free_memory()):
        sizes = f"needs {needed / 2**30:.1f} GiB and {free / 2**30:.1f} GiB are free"
        raise LoadError(f"{settings.model} {sizes}; {LESS_MEMORY}")


def _avoid_cpu_repacking_faults(model: Any) -> None:
    """On AVX-512 BF16, bitsandbytes repacks 4-bit weights at first use and fails on odd shapes."""
    for module in model.modules():
        repacks = getattr(module, "support_avx512bf16_for_cpu", False)
        if repacks and (module.out_features % 32 or module.in_features % 64):
            module.support_avx512bf16_for_cpu = False
