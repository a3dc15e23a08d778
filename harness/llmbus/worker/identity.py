"""What a worker calls its model, and what tells it from another model of that name."""

import hashlib
from pathlib import PurePath

from llmbus.backends.interface import Model, PoolingModel
from llmbus.model_files.adapters.registry import named_sources
from llmbus.settings import Settings
from llmbus.text.compat.catalog import Catalog
from llmbus.text.prompters import Prompters

# With the same files, these still change the prompt, or how stored tokens are read.
_DECIDING = (
    *("bits", "engine_args", "logits_processors"),
    *("system", "bot_name", "chat_template_kwargs", "stop_words", "keep_stop_words"),
    *("with_plugins", "tool_dialect"),
)


def identity(settings: Settings) -> str:
    """All workers of a queue have the same."""
    # By last name alone, since the same model may lie at different paths on two machines.
    parts = [settings.model, named_sources(settings).get(None)]
    return settings.served_model_name or " + ".join(PurePath(part).name for part in parts if part)


def fingerprint(settings: Settings, model: Model, catalog: Catalog, prompters: Prompters) -> str:
    """Workers with the same one can go on with each other's replies."""
    template, system = settings.prompt_template, settings.system_template
    deciding = (
        model.digest,
        settings.bits and model.facts.get("dtype"),  # which tells the quantizers apart
        template if template in ("auto", "raw") else catalog.prompt_template(template),
        system and catalog.system_text(system),
        prompters.describe()["reasoning_markers"] and settings.reasoning,
        *(getattr(settings, name) for name in _DECIDING),
    )
    return _digest(deciding)


def pooling_fingerprint(model: PoolingModel) -> str:
    return _digest((model.digest, model.facts["dtype"], model.context))


def vector_space(model: PoolingModel, bits: int | None) -> str:
    """Names the embeddings that can be compared. The float type and the context do not matter."""
    return _digest((model.digest, bits))


def _digest(deciding: object) -> str:
    return hashlib.sha256(repr(deciding).encode()).hexdigest()[:12]
