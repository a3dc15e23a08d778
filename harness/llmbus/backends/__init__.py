"""Back ends run jobs on token ids. Each is imported only when it is chosen."""

import importlib
import os

from llmbus.backends.interface import Model
from llmbus.protocol import StartupError
from llmbus.settings import Settings

_EXTRAS = {"transformers": "worker", "llamacpp": "llamacpp", "vllm": "vllm"}


def load_model(settings: Settings) -> Model:
    # Before the libraries read them: no code fetched from the hub, and no thread pool of theirs.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    name = settings.backend
    if name == "auto":
        name = "llamacpp" if "gguf" in settings.model.lower().rpartition("/")[2] else "transformers"
    try:
        module = importlib.import_module(f"llmbus.backends.{name}.loading")
    except ModuleNotFoundError as error:
        cure = f"pip install 'llmbus[{_EXTRAS[name]}]'"
        raise StartupError(f"the {name} back end needs {error.name}: {cure}") from None
    model: Model = module.load(settings)
    return model
