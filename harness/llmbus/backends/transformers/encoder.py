"""The pooling back end's encoder for any model that transformers loads."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from llmbus.backends.pooling.backend import HiddenStates, LoadedEncoder, no_kv_cache
from llmbus.backends.pooling.heads import Head
from llmbus.backends.pooling.recipe import Recipe
from llmbus.backends.transformers import placement, weights
from llmbus.engine.jobs import Pooling
from llmbus.engine.step_batch import StepBatch
from llmbus.execution.devices import choose_device, choose_dtype
from llmbus.model_files.offline_import import import_bitsandbytes
from llmbus.protocol import RequestError
from llmbus.protocol.values import shorten
from llmbus.settings import ModelSettings


class TransformersEncoder:
    """Runs a model's own forward on one text at a time, so that no text is padded."""

    def __init__(self, model: Any, max_batch: int, *, classifies: bool, has_types: bool) -> None:
        self.cache = no_kv_cache(max_batch)
        self._model = model
        self._classifies = classifies
        self._device = placement.input_device(model)
        # GPT-2 takes token types too, and would add a word's embedding for each.
        takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self._gives_types = has_types and takes_types

    def read(self, batch: StepBatch, poolings: Sequence[Pooling]) -> list[HiddenStates]:
        results: list[HiddenStates] = []
        for span, pooling in zip(batch.spans, poolings, strict=True):
            both = torch.tensor([span.tokens, pooling.token_types], device=self._device)
            results += map(self._forward, both.split(list(pooling.lengths), dim=1))
        return results

    def _forward(self, text: Tensor) -> HiddenStates:
        """Maps a text's ids and token types [2, tokens] to its hidden states [tokens, hidden].

        A classifier gives its logits [1, labels] in their place.
        """
        ids, types = text[:, None]
        more = {"token_type_ids": types} if self._gives_types else {}
        try:
            output = self._model(input_ids=ids, attention_mask=torch.ones_like(ids), **more)
        except (IndexError, ValueError) as error:  # it has no cache, so other texts are unharmed
            return RequestError(
                "unsupported", f"the model refuses a text: {shorten(str(error), 200)}"
            )
        rows: Tensor = output.logits if self._classifies else output[0][0]
        return rows.float().cpu()


def load(settings: ModelSettings, recipe: Recipe, config: Any, tokenizer: Any) -> LoadedEncoder:
    device, text = choose_device(settings), config.get_text_config()
    if settings.bits or hasattr(config, "quantization_config"):
        import_bitsandbytes()
    loader = transformers.AutoModel
    if recipe.classifies:
        loader = transformers.AutoModelForSequenceClassification
    elif config.model_type in ("t5", "mt5", "umt5"):
        loader = transformers.AutoModelForTextEncoding  # which leaves the decoder out
    config.use_cache = False
    dtype = choose_dtype(settings, device, config.dtype, text.model_type)
    model = weights.load_weights(settings, loader, config, device, dtype)
    facts = {"backend": "transformers", "path": "own forward", **placement.facts(model)}
    has_types = "token_type_ids" in tokenizer.model_input_names
    return LoadedEncoder(
        TransformersEncoder(
            model, settings.max_batch, classifies=recipe.classifies, has_types=has_types
        ),
        _positions(model, text, recipe),
        len(model.get_input_embeddings().weight),
        facts,
        Head(["cls"]) if recipe.classifies else None,
    )


def _positions(model: Any, config: Any, recipe: Recipe) -> int:
    """Returns the most tokens that the model can read, or 0 if nothing says.

    RoBERTa and its relatives number their positions from after the padding index, and so have
    fewer.
    """
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    stated = getattr(config, "max_position_embeddings", None) or 0
    if getattr(config, "rope_parameters", None):  # RoPE has no last position
        return max(stated, recipe.max_tokens or 0)
    return max(0, stated if padding is None else stated - padding - 1)
