"""Fits the embeddings to a default adapter that was trained with more tokens."""

from typing import Any

import torch

from llmbus.model_files.adapters.peft_files import PeftAdapter, name_in_model
from llmbus.model_files.tokenizer.loading import has_tokenizer
from llmbus.protocol import LoadError


def resize_embeddings(model: Any, adapter: PeftAdapter, tokenizer: Any) -> None:
    """Resizes the embeddings to what the adapter was trained with, padding included."""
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
