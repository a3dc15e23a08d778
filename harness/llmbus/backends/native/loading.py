"""Loads a decoder onto the native back end. `backends/choose.py` calls `load`.

The config becomes a spec, the weights are packed into a file, and that file is mapped. Everything
that can rule a model out is checked before any packing.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from llmbus.backends.interface import Model
from llmbus.backends.native import hardware, packed_cache
from llmbus.backends.native.builder import DecoderBuilder, facts_of
from llmbus.backends.native.gguf_source import GgufSource
from llmbus.backends.native.lora import to_lora, why_not_plain
from llmbus.backends.native.mtp.loading import load_mtp
from llmbus.backends.native.safetensors_source import SafetensorsSource
from llmbus.backends.native.source import DecoderSource
from llmbus.backends.native.vision.loading import load_tower
from llmbus.engine.jobs import Adapter
from llmbus.execution.budgets import fitting_context, step_budget
from llmbus.execution.image_encoder import ImageEncoder
from llmbus.execution.step_loop import SteppedBackend, import_processors
from llmbus.grammars.masks import GrammarCompiler
from llmbus.host_resources import thread_count
from llmbus.model_files.adapters.peft_files import PeftAdapter, read_adapter
from llmbus.model_files.adapters.registry import BASE, Adapters, named_sources
from llmbus.model_files.disk_cache import DiskCache, disk_cache
from llmbus.model_files.gguf.paths import find_gguf, is_gguf
from llmbus.model_files.hub import as_load_error, local_folder
from llmbus.model_files.tokenizer.loading import check_tokens, has_tokenizer
from llmbus.model_files.tokenizer.spec import SpecTokenizer
from llmbus.protocol import LoadError
from llmbus.protocol.errors import NotFused
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)


def load(settings: ModelSettings) -> Model:
    """Loads the model, tokenizer and adapters. Raises NotFused if another back end should try."""
    if settings.quantizer == "bitsandbytes":
        raise NotFused("bitsandbytes runs only in a model's own forward")
    torch.set_num_threads(thread_count(settings))
    processors = import_processors(settings)
    gguf = is_gguf(settings.model)
    device = hardware.device_for(settings, gguf=gguf)
    disk = disk_cache(settings)
    with as_load_error(settings.model):
        source: DecoderSource = (
            GgufSource(find_gguf(settings.model, settings.revision))
            if gguf
            else SafetensorsSource(settings)
        )
        spec, builder = source.spec, DecoderBuilder(settings, source, device)
        peft_adapters = _read_adapters(settings)
        tokenizer = _load_tokenizer(settings, source, peft_adapters, disk)
        suppressed_ids = source.suppressed_ids(tokenizer.size)
        loras = {name: to_lora(adapter, spec) for name, adapter in peft_adapters.items()}

        # The default adapter is merged into float weights. Quantizing would lose most of its
        # update, so quantized weights stay as they are.
        merged = None if builder.precision.quantized else loras.pop(None, None)
        decoder = builder.decoder(merged)
        failed = builder.wants_triton and decoder.kernels.name != "triton"
        if failed and gguf and settings.device == "auto":  # torch is slow on integer weights
            del decoder
            torch.cuda.empty_cache()
            return load(replace(settings, device="cpu"))
        tower = load_tower(settings, source, decoder, tokenizer)
        images = ImageEncoder(tower) if tower else None
        decoder.needs.whole_image_tokens = tower.family.whole_image_tokens if tower else 0
        mtp = load_mtp(settings, source, builder, decoder)
        runner = builder.runner(decoder, tokenizer.eos_ids, images)
        runner.mtp = mtp.allocate(runner.cache) if mtp else None

    def load_adapter(folder: Path) -> Adapter:
        adapter = read_adapter(folder)
        check_tokens(settings, adapter, tokenizer)
        if why := why_not_plain(adapter):
            cure = "a worker that names it in --adapter can run it"
            raise LoadError(f"{why}, which the fused decoder lacks; {cure}")
        with as_load_error(f"adapter {folder}"):
            prepared = decoder.prepare_lora(to_lora(adapter, spec), merged)
            if tower:
                tower.adapt(prepared, adapter)
            return prepared

    adapters: dict[str | None, Adapter | None] = {
        None: None,
        BASE: merged and decoder.prepare_lora(None, merged),
        **{name: decoder.prepare_lora(lora, merged) for name, lora in loras.items()},
    }
    if tower:
        for name, trained in peft_adapters.items():
            tower.adapt(adapters[name], trained)
    facts = facts_of(builder.packer, decoder.kernels, decoder.device)
    log.info("running the fused decoder in %s on %s kernels", facts["dtype"], decoder.kernels.name)
    facts["weight_bytes"] += sum(part.size for part in (tower, mtp) if part)
    torch.set_num_threads(thread_count(settings, weight_bytes=facts["weight_bytes"]))
    vocabulary = min(tokenizer.size, spec.vocabulary)
    budget = step_budget(settings, on_cpu=decoder.device.type == "cpu")
    return Model(
        backend=SteppedBackend(runner, budget, vocabulary, processors, images, mtp),
        tokenizer=tokenizer,
        context=fitting_context(builder.context, runner.cache.tokens),
        adapters=Adapters(adapters, settings.adapter_dir, load_adapter),
        compile=GrammarCompiler(tokenizer.for_constraints),
        facts=facts,
        suppressed_ids=suppressed_ids,
        auto_tokenizer=source.auto_tokenizer(peft_adapters.get(None)),
        vision=tower,
    )


def _read_adapters(settings: ModelSettings) -> dict[str | None, PeftAdapter]:
    """Reads the adapters that the flags name. The default adapter has the key None."""
    peft_adapters = {}
    for name, source in named_sources(settings).items():
        if is_gguf(settings.model) and (is_gguf(source) or not _saved_by_peft(source)):
            raise NotFused(f"adapter {source} is not one that PEFT saved")
        peft_adapters[name] = read_adapter(source)
        if why := why_not_plain(peft_adapters[name]):
            raise NotFused(f"adapter {source} needs PEFT ({why})")
    return peft_adapters


def _saved_by_peft(source: str) -> bool:
    with as_load_error(f"adapter {source}"):
        return (local_folder(source, ["adapter_config.json"]) / "adapter_config.json").is_file()


def _load_tokenizer(
    settings: ModelSettings,
    source: DecoderSource,
    peft_adapters: Mapping[str | None, PeftAdapter],
    disk: DiskCache | None,
) -> SpecTokenizer:
    default = peft_adapters.get(None)
    with_tokenizer = default if default and has_tokenizer(default) else None
    # A model's own code may make another tokenizer of the same files.
    spec = packed_cache.load_tokenizer(
        source, with_tokenizer, None if settings.trust_remote_code else disk
    )
    if with_tokenizer and spec.id_count > source.spec.vocabulary:
        raise NotFused(f"adapter {with_tokenizer.source} adds tokens")
    tokenizer = SpecTokenizer(spec)
    for adapter in peft_adapters.values():
        check_tokens(settings, adapter, tokenizer)
    return tokenizer
