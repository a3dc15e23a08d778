"""The tokenizer, which the default adapter may replace with one that has more tokens."""

from typing import Any

import torch
import transformers

from llmbus.backends.common.adapter_files import SavedAdapter, name_in_model
from llmbus.backends.common.hub import explained
from llmbus.protocol import StartupError
from llmbus.settings import Settings

_VOCABULARY_FILES = ("tokenizer.json", "*.model", "vocab.*")


def load_tokenizer(settings: Settings, adapter: SavedAdapter | None) -> Any:
    source = str(adapter.folder) if adapter and _has_tokenizer(adapter) else settings.model
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source, trust_remote_code=settings.trust_remote_code
    )
    # Where the files are missing, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < 4:
        raise ValueError("it has no tokenizer; copy the tokenizer's files into its folder")
    return tokenizer


def check_tokens(settings: Settings, adapter: SavedAdapter, tokenizer: Any) -> None:
    """A worker has one tokenizer, so an adapter that was trained with other tokens cannot run."""
    if not _has_tokenizer(adapter):
        return
    with explained(f"the tokenizer of adapter {adapter.source}"):
        own = load_tokenizer(settings, adapter).get_vocab()
    if extra := own.items() - tokenizer.get_vocab().items():
        raise StartupError(
            f"adapter {adapter.source} has tokens that this worker lacks, such as "
            f"{min(extra)[0]!r}; make it a worker's default: --adapter PATH, without a name"
        )


def resize_embeddings(model: Any, adapter: SavedAdapter, tokenizer: Any) -> None:
    """To the size that the adapter was trained with, which may be padded past its tokenizer's."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    rows = len(tables[0].weight)
    names = {f"{name}.weight" for name, module in model.named_modules() if module in tables}
    saved = [len(weight) for key, weight in adapter.weights.items() if name_in_model(key) in names]
    wanted = max(saved, default=max(rows, len(tokenizer)) if _has_tokenizer(adapter) else rows)
    if wanted == rows:
        return
    if any(table.weight.is_meta for table in tables):
        cure = "merge it into the model first, or raise --max-memory"
        raise StartupError(f"adapter {adapter.source} resizes embeddings that are on disk; {cure}")
    model.resize_token_embeddings(wanted, mean_resizing=False)
    # Not random: every worker must agree, and the bare model must not favour the new tokens.
    with torch.no_grad():
        for table in model.get_input_embeddings(), model.get_output_embeddings():
            table.weight[rows:] = table.weight[:rows].mean(0)


def _has_tokenizer(adapter: SavedAdapter) -> bool:
    return any(any(adapter.folder.glob(pattern)) for pattern in _VOCABULARY_FILES)
