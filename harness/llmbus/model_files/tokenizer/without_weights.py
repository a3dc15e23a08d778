"""Loads a model's tokenizer and chat template without its weights, for `llmbus templates`."""

from llmbus.model_files.gguf.file import read_gguf
from llmbus.model_files.gguf.paths import find_gguf, is_gguf
from llmbus.model_files.hub import as_load_error
from llmbus.model_files.tokenizer.from_gguf import spec_from_gguf
from llmbus.model_files.tokenizer.from_transformers import HfTokenizer
from llmbus.model_files.tokenizer.loading import read_tokenizer
from llmbus.model_files.tokenizer.spec import SpecTokenizer
from llmbus.text.codec import Tokenizer


def load_tokenizer(model: str, revision: str | None = None) -> Tokenizer:
    with as_load_error(model):
        if is_gguf(model):
            return SpecTokenizer(spec_from_gguf(read_gguf(find_gguf(model, revision)).metadata))
        return HfTokenizer(read_tokenizer(model, trust_remote_code=False, revision=revision))
