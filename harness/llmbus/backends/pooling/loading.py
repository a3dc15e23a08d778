"""Loads a pooling model, on llmbus's own kernels if they run it exactly, else on transformers."""

import logging
import sys
from dataclasses import replace
from typing import Any, Literal

import torch
import transformers

from llmbus.backends.interface import PoolingModel
from llmbus.backends.native import pooling as native
from llmbus.backends.pooling.backend import LoadedEncoder, PoolingBackend
from llmbus.backends.pooling.heads import head_of
from llmbus.backends.pooling.recipe import Recipe
from llmbus.backends.transformers import encoder
from llmbus.engine.jobs import Job, Pooling
from llmbus.execution.budgets import fitting_context, step_budget
from llmbus.host_resources import thread_count
from llmbus.model_files.hub import as_load_error, pinned
from llmbus.model_files.tokenizer.from_transformers import HfTokenizer, frames_from_hf
from llmbus.model_files.tokenizer.loading import load_tokenizer
from llmbus.protocol import LoadError
from llmbus.protocol.errors import NotFused
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 512


def load(settings: ModelSettings, recipe: Recipe) -> PoolingModel:
    if settings.adapter or settings.adapter_dir:
        raise LoadError(f"{settings.model} does not generate; merge the adapter into it instead")
    torch.set_num_threads(thread_count(settings))
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with as_load_error(settings.model):
        settings = replace(settings, model=recipe.model)
        config = transformers.AutoConfig.from_pretrained(
            settings.model,
            trust_remote_code=settings.trust_remote_code,
            **pinned(settings.model, settings.revision),
        )
        tokenizer, modules = load_tokenizer(settings, None), head_of(recipe)
        loaded = _load_weights(settings, recipe, config, tokenizer)
        context = _context(settings, recipe.max_tokens or tokenizer.model_max_length, loaded)
        budget = step_budget(settings, on_cpu=loaded.facts["device"] == "cpu")
        backend = PoolingBackend(loaded.encoder, loaded.head or modules, budget, loaded.vocabulary)
        text, frames = HfTokenizer(tokenizer), frames_from_hf(tokenizer)
        width = _width(backend, *frames.single.around([text.encode("a")]))

    labels = [str(config.id2label[i]) for i in range(width)] if recipe.classifies else []
    does = (
        f"{width} labels" if labels else f"{width} dimensions by {'+'.join(recipe.modes)} pooling"
    )
    log.info("%s, from up to %d tokens, on %s", does, context, loaded.facts["path"])
    return PoolingModel(
        backend=backend,
        tokenizer=text,
        frames=frames,
        context=context,
        facts=loaded.facts,
        width=width,
        dimensions=min(width, recipe.dimensions or width),
        packs_sequences=not loaded.encoder.cache.chunked_prefill,
        labels=labels,
        activation=_activation(config) if labels else "none",
        normalizes=recipe.normalizes,
        lowercases=recipe.lowercases,
        prompts=recipe.prompts,
        default_prompt=recipe.default_prompt,
        pools_prompt=recipe.pools_prompt,
    )


def _load_weights(
    settings: ModelSettings, recipe: Recipe, config: Any, tokenizer: Any
) -> LoadedEncoder:
    if settings.backend == "transformers":
        return encoder.load(settings, recipe, config, tokenizer)
    try:
        return native.load(settings, recipe)
    except NotFused as reason:
        why = f"llmbus's own kernels cannot run {settings.model}: {reason}"
        if settings.insists_on_fused:
            cure = "leave out --backend, --quantizer and --kernels, which ask for them"
            raise LoadError(f"{why}; {cure}") from None
    log.info("%s", why)
    return encoder.load(settings, recipe, config, tokenizer)


def _context(settings: ModelSettings, suggested: int, loaded: LoadedEncoder) -> int:
    """Returns the context length: --max-context, or else what the checkpoint suggests.

    A checkpoint may suggest fewer tokens than it has positions for, and the flag may go past that.
    """
    if settings.max_context and 0 < loaded.positions < settings.max_context:
        raise LoadError(f"--max-context can be at most {loaded.positions}, the model's own")
    stated = [limit for limit in (suggested, loaded.positions) if 0 < limit < 2**24]
    wanted = settings.max_context or min(stated, default=_UNSTATED_CONTEXT)
    return fitting_context(wanted, loaded.encoder.cache.tokens)


def _width(backend: PoolingBackend, ids: list[int], token_types: list[int]) -> int:
    """Returns the vectors' width by running one text, so that a misfit fails at start-up."""
    backend.add(Job(ids, 1, pooling=Pooling([len(ids)], token_types)))
    while not (outputs := backend.step()):
        pass
    if error := outputs[0].error:
        raise ValueError(error.message)
    return len(outputs[0].vectors[0]) // 4


def _activation(config: Any) -> Literal["softmax", "sigmoid", "none"]:
    """Chooses how logits become scores, as transformers' text-classification pipeline does."""
    if config.problem_type == "regression":
        return "none"
    is_each_apart = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if is_each_apart else "softmax"
