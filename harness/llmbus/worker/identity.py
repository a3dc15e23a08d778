"""The names and hashes by which workers tell whether they serve the same model.

A worker announces them in its heartbeat. transport/admission.py uses them to decide who may share a
queue, and the fingerprint also decides who may continue another worker's reply.
"""

import hashlib
from pathlib import PurePath

from llmbus.backends.interface import Model, PoolingModel
from llmbus.model_files.adapters.registry import named_sources
from llmbus.settings import Settings
from llmbus.text.compat.catalog import TemplateCatalog
from llmbus.text.prompters import Prompters

# Even with the same model files, these settings change the prompt or how stored tokens are read.
_FINGERPRINTED_SETTINGS = (
    *("bits", "engine_args", "logits_processors"),
    *("system", "bot_name", "chat_template_kwargs", "stop_words", "keep_stop_words"),
    *("with_plugins", "tool_dialect"),
)


def identity(settings: Settings) -> str:
    """Returns the model's name, which must be the same for all workers of a queue."""
    # Only a path's last part counts, since a model may lie at different paths on two machines.
    parts = [settings.model, named_sources(settings).get(None)]
    return settings.served_model_name or " + ".join(PurePath(part).name for part in parts if part)


def fingerprint(
    settings: Settings, model: Model, catalog: TemplateCatalog, prompters: Prompters
) -> str:
    """Returns a hash of the model's files, and of the settings that shape its replies.

    Workers with the same fingerprint can continue each other's replies.
    """
    template, system = settings.prompt_template, settings.system_template
    values = (
        model.digest,
        settings.bits and model.facts.get("dtype"),  # the dtype tells the quantizers apart
        template if template in ("auto", "raw") else catalog.prompt_template(template),
        system and catalog.system_text(system),
        prompters.describe()["reasoning_markers"] and settings.reasoning,
        *(getattr(settings, name) for name in _FINGERPRINTED_SETTINGS),
    )
    return _digest(values)


def pooling_fingerprint(model: PoolingModel) -> str:
    """Returns the fingerprint of a model that embeds, reranks or classifies."""
    return _digest((model.digest, model.facts["dtype"], model.context))


def vector_space(model: PoolingModel, bits: int | None) -> str:
    """Returns a hash that two workers share if their embeddings can be compared.

    Unlike the fingerprint, it does not depend on the dtype or the context length.
    """
    return _digest((model.digest, bits))


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]
