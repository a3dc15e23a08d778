"""Chooses the back end for a model, and loads the model on it. `load_model` is the entry point.

The native back end is tried first. A model that it cannot run exactly goes to transformers, or to
llama.cpp if it is a GGUF file. Each back end is imported only when it is chosen.
"""

import atexit
import gc
import importlib
import logging
import os
import sys
from dataclasses import replace
from functools import partial
from types import ModuleType

from huggingface_hub.utils.tqdm import disable_progress_bars

from llmbus.backends.interface import AnyModel, Model, PoolingModel
from llmbus.backends.pooling.recipe import Recipe, find_recipe
from llmbus.model_files import generation_config
from llmbus.model_files.file_watch import FilesChanged, FileWatch
from llmbus.model_files.gguf.mmproj_paths import find_mmproj
from llmbus.model_files.gguf.paths import is_gguf, is_on_disk
from llmbus.model_files.hub import as_load_error, read_json
from llmbus.model_files.hub_snapshot import remember_newer_commits
from llmbus.model_files.quantized.stated import stated_quantization
from llmbus.protocol import LoadError
from llmbus.protocol.errors import NotFused
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

# The settings that only some back ends honour. The others refuse them rather than ignore them.
_SUPPORTED_BY = {
    "adapter_dir": ("native", "transformers", "vllm"),
    "bits": ("native", "transformers"),
    "device": ("native", "transformers", "llamacpp"),
    "engine_args": ("vllm",),
    "gpu_layers": ("llamacpp",),
    "kernels": ("native", "transformers"),
    "logits_processors": ("native", "transformers", "llamacpp"),
    "max_image_tokens": ("native",),
    "max_memory": ("native", "transformers"),
    "mmproj": ("native",),
    "offload_folder": ("native", "transformers"),
    "quantizer": ("native", "transformers"),
    "time_slice": ("native", "transformers", "llamacpp"),
    "torch_dtype": ("native", "transformers", "vllm"),
}
_MAX_LOAD_ATTEMPTS = 3  # attempts, when the model's files keep changing
_LOAD_ONCE = ("llamacpp", "vllm")  # these never free a model, so they cannot try again

# The libraries report every object as leaked that is still frozen when the process ends.
atexit.register(gc.unfreeze)


def load_model(settings: ModelSettings) -> AnyModel:
    """Loads the model that the settings name, or raises a LoadError that says what to change."""
    # These are set before the libraries read them, so that they fetch no code from the hub and
    # start no thread pool.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        disable_progress_bars()
    if settings.quantizer != "auto" and not settings.bits:
        raise LoadError("--quantizer needs --bits 4 or --bits 8")
    if settings.revision and is_on_disk(settings.model):
        raise LoadError(f"{settings.model} is not on the hub; leave out --revision")
    if settings.backend == "transformers" and settings.insists_on_fused:
        cure = "leave out --backend, or --kernels and --quantizer"
        raise LoadError(f"the transformers back end runs none of llmbus's own kernels; {cure}")
    if settings.backend == "transformers" and is_gguf(settings.model):
        raise LoadError("the transformers back end reads no GGUF file; leave out --backend")
    return _load_one_version(settings)


def _load_one_version(settings: ModelSettings, loads_left: int = _MAX_LOAD_ATTEMPTS) -> AnyModel:
    """Loads the model, and starts over if its files change meanwhile.

    The weights, the tokenizer and the digest so all come from one version of the files.
    """
    from llmbus.model_files.digests import (  # only a worker has xxhash installed
        changeable_files,
        files_digest,
    )

    def check() -> None:
        before.check(*before.stamps, *changeable_files(settings))

    before, model = FileWatch(changeable_files(settings)), None
    try:
        try:
            model = _load_any(settings)
            model = replace(model, digest=files_digest(settings))
        finally:
            check()  # after a failure too, which the change may have caused
        remember_newer_commits()
        return model
    except FilesChanged as change:
        backend = model.facts["backend"] if model else settings.backend
        if loads_left == 1 or backend in _LOAD_ONCE:
            raise
        log.warning("loading again, since %s has changed", change.file)
    del model
    gc.collect()
    return _load_one_version(settings, loads_left - 1)


def _load_any(settings: ModelSettings) -> AnyModel:
    if recipe := find_recipe(settings):
        return _load_pooling(settings, recipe)
    name = fallback_backend(settings)
    if settings.backend in ("native", "auto") and settings.gpu_layers is None:
        try:
            return _load("native", settings)
        except NotFused as reason:
            why = f"the fused decoder cannot run {settings.model}: {reason}"
            if settings.insists_on_fused:
                cure = "leave out --backend, --quantizer and --kernels, which ask for it"
                raise LoadError(f"{why}; {cure}") from None
        if name == "llamacpp":
            try:
                _check_flags(name, settings)
                _import(name)
            except LoadError as error:
                raise LoadError(f"{why}; and {error}") from None
        log.info("%s", why)
        if name == "transformers" and _is_quantized(settings):
            try:
                return _load(name, settings)
            except FilesChanged:
                raise
            except LoadError as error:  # Only `why` names the variant that is in the way.
                raise LoadError(f"{why}; and {error}") from None
    return _load(name, settings)


def _is_quantized(settings: ModelSettings) -> bool:
    with as_load_error(settings.model):
        config = read_json(settings.model, "config.json", settings.revision)
        return bool(stated_quantization(config, settings.model, settings.revision))


def fallback_backend(settings: ModelSettings) -> str:
    """Returns the back end that runs the model if the native one cannot."""
    if settings.backend != "auto":
        return settings.backend
    return "llamacpp" if is_gguf(settings.model) else "transformers"


def _load(name: str, settings: ModelSettings) -> Model:
    _check_flags(name, settings)
    backend = _import(name)
    if name == "native":
        from llmbus.backends.native.preflight import check_headers

        check_headers(settings)
    model: Model = backend.load(settings)
    if not model.vision and _has_tower(settings):
        log.warning("%s is served for text only, and refuses images", settings.model)
    return replace(
        model,
        generation_config=partial(
            generation_config.generation_config, settings.model, settings.revision
        ),
        response_template=generation_config.response_template(settings.model, settings.revision),
    )


def _has_tower(settings: ModelSettings) -> bool:
    with as_load_error(settings.model):
        if is_gguf(settings.model):
            return bool(find_mmproj(settings.model, settings.revision, None))
        return bool(
            read_json(settings.model, "config.json", settings.revision).get("vision_config")
        )


def _load_pooling(settings: ModelSettings, recipe: Recipe) -> PoolingModel:
    _check_flags("native", settings)
    model: PoolingModel = _import("pooling").load(settings, recipe)
    return model


def _import(name: str) -> ModuleType:
    """Imports a back end's loader, or raises a LoadError that names the extra to install."""
    module = f"llmbus.backends.{name}.loading"
    if module in sys.modules:  # freezing again would keep an earlier model's garbage for good
        return sys.modules[module]
    # The libraries make 300,000 objects that never die. Kept from the garbage collector, they cost
    # neither a tenth of the start-up nor a pause in every stream at each full collection.
    gc.disable()
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        extra = name if name in ("llamacpp", "vllm") else "worker"
        cure = f"pip install '.[{extra}]' in the llmbus checkout"
        raise LoadError(f"the {name} back end needs {error.name}: {cure}") from None
    finally:
        gc.freeze()
        gc.enable()


def _check_flags(name: str, settings: ModelSettings) -> None:
    for setting, backends in _SUPPORTED_BY.items():
        if name not in backends and getattr(settings, setting) != getattr(ModelSettings, setting):
            flag, others = "--" + setting.replace("_", "-"), " or ".join(backends)
            raise LoadError(f"the {name} back end has no {flag}; leave it out, or use {others}")
