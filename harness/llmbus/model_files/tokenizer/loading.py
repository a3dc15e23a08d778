"""Loads a checkpoint's tokenizer, or the default adapter's if that brings one with more tokens."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmbus.model_files.hub import as_load_error, local_folder, pinned, read_json
from llmbus.model_files.tokenizer.from_transformers import EosIds, HfTokenizer
from llmbus.model_files.tokenizer.tokenizer_json import follow_file
from llmbus.protocol import LoadError
from llmbus.settings import ModelSettings

if TYPE_CHECKING:
    from llmbus.model_files.adapters.peft_files import PeftAdapter

_VOCABULARY_FILES = ("tokenizer.json", "*.model", "vocab.*")
_TOKENIZER_FILES = ("*.json", "*.txt", "*.jinja", "additional_chat_templates/*", *_VOCABULARY_FILES)


def read_tokenizer(source: str, *, trust_remote_code: bool, revision: str | None = None) -> Any:
    """Loads a tokenizer with transformers, and makes it follow tokenizer.json if there is one."""
    tokenizer = read_auto_tokenizer(source, trust_remote_code=trust_remote_code, revision=revision)
    follow_file(tokenizer, local_folder(source, ["tokenizer.json"], revision) / "tokenizer.json")
    return tokenizer


def read_auto_tokenizer(source: str, *, trust_remote_code: bool, revision: str | None) -> Any:
    """Loads AutoTokenizer's tokenizer, whose class may cut text otherwise than tokenizer.json."""
    import transformers  # it takes seconds, which a start from a stored tokenizer saves

    # Given tekken.json and mistral-common, transformers would make a class that lacks added tokens,
    # a chat template and the JSON that constraints need.
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source,
        trust_remote_code=trust_remote_code,
        mistral_format=False,
        **pinned(source, revision),
    )
    vocab_file = str(getattr(tokenizer, "vocab_file", ""))
    if vocab_file.endswith("tekken.json") and tokenizer.bos_token is None:
        # With no tokenizer_config.json beside it, AutoTokenizer finds no BOS, EOS or template.
        from transformers.integrations.mistral import convert_tekken_tokenizer

        tokenizer = convert_tekken_tokenizer(vocab_file)
        tokenizer.add_bos_token = True
    # Where the files are missing, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) - len(tokenizer.added_tokens_decoder) < 4:
        raise ValueError("it has no tokenizer; copy the tokenizer's files into its folder")
    tokenizer.chat_template = tokenizer.chat_template or _processors_template(source, revision)
    return tokenizer


def _processors_template(source: str, revision: str | None) -> str | None:
    """Returns the processor's chat template, the only one in models such as Mistral Small 3.1."""
    return read_json(source, "chat_template.json", revision).get("chat_template")


def load_tokenizer(
    settings: ModelSettings,
    adapter: "PeftAdapter | None",
    read: Callable[..., Any] = read_tokenizer,
) -> Any:
    source = str(adapter.folder) if adapter and has_tokenizer(adapter) else settings.model
    return read(source, trust_remote_code=settings.trust_remote_code, revision=settings.revision)


def auto_tokenizer(
    settings: ModelSettings, adapter: "PeftAdapter | None", eos_ids: EosIds, rows: int
) -> HfTokenizer:
    """Builds `Model.auto_tokenizer`."""
    with as_load_error(f"the tokenizer of {settings.model}"):
        return HfTokenizer(load_tokenizer(settings, adapter, read_auto_tokenizer), eos_ids, rows)


def check_tokens(settings: ModelSettings, adapter: "PeftAdapter", tokenizer: Any) -> None:
    """Refuses an adapter that was trained with other tokens, since a worker has one tokenizer."""
    if not has_tokenizer(adapter):
        return
    with as_load_error(f"the tokenizer of adapter {adapter.source}"):
        own = load_tokenizer(settings, adapter).get_vocab()
    if extra := own.items() - tokenizer.get_vocab().items():
        raise LoadError(
            f"adapter {adapter.source} has tokens that this worker lacks, such as "
            f"{min(extra)[0]!r}; make it a worker's default: --adapter PATH, without a name"
        )


def tokenizer_files(folder: Path) -> list[Path]:
    """Returns every file that transformers might build the folder's tokenizer from."""
    found = {file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern)}
    return sorted(file for file in found if file.is_file())


def has_tokenizer(adapter: "PeftAdapter") -> bool:
    return any(any(adapter.folder.glob(pattern)) for pattern in _VOCABULARY_FILES)
