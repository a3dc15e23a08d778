"""Back ends run jobs on token ids. Each is imported only when it is chosen."""

import gc
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from llmbus.backends.interface import Model
from llmbus.protocol import StartupError
from llmbus.settings import Settings

_EXTRAS = {"transformers": "worker", "llamacpp": "llamacpp", "vllm": "vllm"}
# The settings that only some back ends honour. The others refuse them rather than ignore them.
_HONOURED_BY = {
    "adapter_dir": ("transformers", "vllm"),
    "bits": ("transformers",),
    "device": ("transformers", "llamacpp"),
    "engine_args": ("vllm",),
    "gpu_layers": ("llamacpp",),
    "kernels": ("transformers",),
    "logits_processors": ("transformers", "llamacpp"),
    "max_memory": ("transformers",),
    "offload_folder": ("transformers",),
    "time_slice": ("transformers", "llamacpp"),
    "torch_dtype": ("transformers", "vllm"),
}


def load_model(settings: Settings) -> Model:
    # Before the libraries read them: no code fetched from the hub, and no thread pool of theirs.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    model: Model = _import(choose_backend(settings)).load(settings)
    return model


def _import(name: str) -> ModuleType:
    module = f"llmbus.backends.{name}.loading"
    if module in sys.modules:  # freezing again would keep an earlier model's garbage for good
        return sys.modules[module]
    # The libraries make 300,000 objects that never die. Kept from the garbage collector, they cost
    # neither a tenth of the start-up nor a pause in every stream at each full collection.
    gc.disable()
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        cure = f"pip install '.[{_EXTRAS[name]}]' in the llmbus checkout"
        raise StartupError(f"the {name} back end needs {error.name}: {cure}") from None
    finally:
        gc.freeze()
        gc.enable()


def choose_backend(settings: Settings) -> str:
    name = settings.backend
    if name == "auto":
        name = "llamacpp" if _is_gguf(settings.model) else "transformers"
    for setting, backends in _HONOURED_BY.items():
        if name not in backends and getattr(settings, setting) != getattr(Settings, setting):
            flag, others = "--" + setting.replace("_", "-"), " or ".join(backends)
            raise StartupError(f"the {name} back end has no {flag}; leave it out, or use {others}")
    return name


def _is_gguf(model: str) -> bool:
    """A file, a folder of such files, OWNER/NAME-GGUF, OWNER/NAME:Q4_K_M or OWNER/NAME/X.gguf."""
    path = Path(model).expanduser()
    if path.is_dir():
        return any(path.glob("*.gguf")) and not (path / "config.json").exists()
    return path.is_file() or "gguf" in path.name.lower() or ":" in path.name
