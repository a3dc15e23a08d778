"""Our renderer against transformers', on the real templates that llama.cpp's source holds."""

from llmbus.model_files.tokenizer.from_transformers import HfTokenizer
from tests.backends.prepare import LLAMA_CPP
from tests.support.chats import rendered_by_both
from tests.support.models import tiny_tokenizer


def test_real_templates():
    usable = 0  # a few are for speech, or need variables of their own
    for path in sorted((LLAMA_CPP / "models/templates").glob("*.jinja")):
        source = tiny_tokenizer(path.read_text())
        source.bos_token = "<|endoftext|>"
        found, expected = rendered_by_both(HfTokenizer(source), source)
        assert found == expected, path.name
        usable += any(isinstance(text, str) for text in found)
    assert usable > 70
