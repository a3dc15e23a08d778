"""Loads a model's weights with `from_pretrained`, and refuses what it would load wrongly."""

import logging
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from llmbus.backends.transformers.placement import placement, places
from llmbus.execution.devices import has_several_gpus, stays_on_one_gpu
from llmbus.host_resources import free_memory
from llmbus.model_files.adapters.peft_files import PeftAdapter, name_in_model
from llmbus.model_files.hub import LESS_MEMORY, pinned, read_json
from llmbus.model_files.hub_outlines import outline_of
from llmbus.model_files.quantized.stated import MODELOPT_FILE
from llmbus.model_files.tensor_names import first_unknown
from llmbus.model_files.tokenizer.loading import has_tokenizer
from llmbus.protocol import LoadError
from llmbus.protocol.values import shorten
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

_OTHERS = "serve the unquantized model, with --bits if need be, or try --backend vllm"
_WIDENED_ON_A_CPU = "fp8", "mxfp8", "mxfp4"  # transformers dequantizes these as it loads them.
_SCALE_BITS = 0.25  # The scales of quantized weights add about this much to each.


def load_weights(
    settings: ModelSettings,
    loader: Any,
    config: Any,
    device: torch.device,
    dtype: torch.dtype | None,
) -> Any:
    options = placement(settings, device)
    computes_in = dtype or config.dtype or torch.float32
    size = partial(_weight_bytes, settings, loader, config, computes_in)
    if (quantized := _is_quantized(settings, config)) and settings.bits:
        raise LoadError(f"{settings.model} is quantized already; leave out --bits")
    is_widened = _stated_quantization(config).get("quant_method") in _WIDENED_ON_A_CPU
    if (is_widened or not quantized) and device.type == "cpu" and "max_memory" not in options:
        _check_memory(settings, size())
    if has_several_gpus(settings, device) and stays_on_one_gpu(settings, device, size()):
        options = {"device_map": {"": device}}
    if settings.bits:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=settings.bits == 4,
            load_in_8bit=settings.bits == 8,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=computes_in,
        )
    if not (quantized or settings.trust_remote_code):  # Their code may need the real weights.
        _check_headers(settings, loader, config)
    try:
        model, report = loader.from_pretrained(
            settings.model,
            config=config,
            dtype=dtype or "auto",
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            **options,
            **pinned(settings.model, settings.revision),
        )
    except ImportError as error:  # transformers looks for a method's package before any download.
        if not quantized:
            raise
        needs = f"transformers needs a package ({shorten(' '.join(str(error).split()), 200)})"
        raise LoadError(f"{needs} for {settings.model}; install that, or {_OTHERS}") from None
    _check_tensors(settings, model, report)
    _copy_out_of_files(model)
    if "disk" in (found := places(model)) or (device.type != "cpu" and "cpu" in found):
        log.warning("some weights are offloaded, which is slow: they are on %s", ", ".join(found))
    _avoid_cpu_repacking_faults(model)
    return model.eval().requires_grad_(False)


def generating_loader(config: Any, *, whole: bool) -> Any:
    """Returns the auto class that loads the model for generation.

    `whole` asks for a multimodal model's towers too, even where its text model can load alone.
    """
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    wraps_text = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if wraps_text and (whole or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def resize_embeddings(model: Any, adapter: PeftAdapter, tokenizer: Any) -> None:
    """Resizes the embeddings to what a default adapter was trained with, padding included."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    rows = len(tables[0].weight)
    names = {f"{name}.weight" for name, module in model.named_modules() if module in tables}
    saved = [len(weight) for key, weight in adapter.weights.items() if name_in_model(key) in names]
    wanted = max(saved, default=max(rows, len(tokenizer)) if has_tokenizer(adapter) else rows)
    if wanted == rows:
        return
    if any(table.weight.is_meta for table in tables):
        cure = "merge it into the model first, or raise --max-memory"
        raise LoadError(f"adapter {adapter.source} resizes embeddings that are on disk; {cure}")
    model.resize_token_embeddings(wanted, mean_resizing=False)
    # The new rows are the mean, and not random, since every worker must agree and the base model
    # must not favour the new tokens.
    with torch.no_grad():
        for table in model.get_input_embeddings(), model.get_output_embeddings():
            table.weight[rows:] = table.weight[:rows].mean(0)


def _stated_quantization(config: Any) -> dict[str, Any]:
    levels = config, config.get_text_config(decoder=True)
    return next(filter(None, (getattr(c, "quantization_config", None) for c in levels)), {})


def _is_quantized(settings: ModelSettings, config: Any) -> bool:
    """Returns whether the checkpoint is quantized, and refuses a method that transformers lacks.

    transformers would take such a checkpoint's integer codes for the weights themselves.
    """
    if stated := _stated_quantization(config):
        by_bitsandbytes = stated.get("load_in_4bit") or stated.get("load_in_8bit")
        method = stated.get("quant_method")
        if by_bitsandbytes or method in AUTO_QUANTIZATION_CONFIG_MAPPING:
            return True
        how = shorten(str(method)) if method else "a method that its config does not name"
    elif read_json(settings.model, MODELOPT_FILE, settings.revision):
        how = "modelopt, as its hf_quant_config.json says"
    else:
        return False
    problem = f"was quantized by {how}, which transformers cannot run"
    cure = "leave out --backend, " * (settings.backend == "transformers") + _OTHERS
    raise LoadError(f"{settings.model} {problem}; {cure}")


def _check_headers(settings: ModelSettings, loader: Any, config: Any) -> None:
    """Refuses a checkpoint on the hub for what its headers show, before it is downloaded."""
    with outline_of(settings.model, settings.revision) as outline:
        if outline is None:
            return
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # The real load reports the same.
        try:
            model, report = loader.from_pretrained(
                outline, config=deepcopy(config), device_map="meta", output_loading_info=True
            )
        except SafetensorError as error:
            raise ValueError(f"a file of weights is cut short or damaged ({error})") from None
        except Exception:  # A model may fail only because it has no real weights here.
            log.debug("the headers of %s cannot be checked", settings.model, exc_info=True)
            return
        finally:
            transformers.logging.set_verbosity(verbosity)
        _check_tensors(settings, model, report)


def _check_tensors(settings: ModelSettings, model: Any, report: dict[str, Any]) -> None:
    """Refuses missing and unknown tensors, which transformers would randomise or drop."""
    kind = type(model).__name__
    unread = "pooler." if model.base_model is model else ()  # a bare encoder's pooler is never used
    if missing := [key for key in report["missing_keys"] if not key.startswith(unread)]:
        cure = "name a model that was trained for this task, or see --task"
        raise LoadError(f"{settings.model} lacks {min(missing)}, which {kind} needs; {cure}")
    read = (name for name, _ in model.named_parameters(remove_duplicate=False))
    if unknown := first_unknown(report["unexpected_keys"], read):
        problem = f"has the tensor {shorten(unknown, 200)}, which {kind} would leave out"
        cure = (
            f"check that config.json belongs to these weights, or if they are quantized, {_OTHERS}"
        )
        raise LoadError(f"{settings.model} {problem}; {cure}")


def _copy_out_of_files(model: Any) -> None:
    """Copies the weights that are still memory-mapped, since they would change with their file."""
    for tensor in (*model.parameters(), *model.buffers()):
        is_plain = type(tensor.data) is torch.Tensor and tensor.is_cpu
        if is_plain and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def _weight_bytes(settings: ModelSettings, loader: Any, config: Any, dtype: torch.dtype) -> int:
    """Estimates from the config alone what the weights will take.

    Quantizing leaves the embeddings, the head and stacked experts as they are. A checkpoint whose
    config states no width counts as unquantized, since some methods widen it on loading.
    """
    with torch.device("meta"):
        skeleton = loader.from_config(config, trust_remote_code=settings.trust_remote_code)
    size: int = skeleton.num_parameters() * dtype.itemsize
    stated = _stated_quantization(config)
    widths = (bits for bits in (4, 8) if stated.get(f"load_in_{bits}bit"))
    if bits := settings.bits or stated.get("bits") or next(widths, None):
        head, linear = skeleton.get_output_embeddings(), (torch.nn.Linear, transformers.Conv1D)
        quantized = (m for m in skeleton.modules() if isinstance(m, linear) and m is not head)
        saved = dtype.itemsize - (bits + _SCALE_BITS) / 8
        size -= int(saved * sum(module.weight.numel() for module in quantized))
    return size


def _check_memory(settings: ModelSettings, needed: int) -> None:
    """Refuses a model that does not fit, before the system kills the process without a message."""
    if needed > (free := free_memory()):
        sizes = f"needs {needed / 2**30:.1f} GiB and {free / 2**30:.1f} GiB are free"
        raise LoadError(f"{settings.model} {sizes}; {LESS_MEMORY}")


def _avoid_cpu_repacking_faults(model: Any) -> None:
    """Turns off bitsandbytes' AVX-512 BF16 repacking of 4-bit weights, for shapes it fails on."""
    for module in model.modules():
        repacks = getattr(module, "support_avx512bf16_for_cpu", False)
        if repacks and (module.out_features % 32 or module.in_features % 64):
            module.support_avx512bf16_for_cpu = False
