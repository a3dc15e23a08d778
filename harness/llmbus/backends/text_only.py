"""A model's tokenizer and chat template, without its weights."""

from llmbus.backends.common.gguf_paths import find_gguf, is_gguf
from llmbus.backends.common.hf_tokenizer import HfTokenizer
from llmbus.backends.common.hub import explained
from llmbus.backends.common.tokenizer_spec import SpecTokenizer
from llmbus.backends.common.vocabulary import read_tokenizer
from llmbus.backends.native.gguf_file import read_gguf
from llmbus.backends.native.gguf_tokenizer import spec_from_gguf
from llmbus.text.codec import Tokenizer


def load_tokenizer(model: str, revision: str | None = None) -> Tokenizer:
    with explained(model):
        if is_gguf(model):
            return SpecTokenizer(spec_from_gguf(read_gguf(find_gguf(model, revision)).metadata))
        return HfTokenizer(read_tokenizer(model, trust_remote_code=False, revision=revision))
