"""A long text is tokenized in pieces, and no further than is of use."""

import random

import pytest
import transformers

from llmbus.model_files.tokenizer.from_transformers import HfTokenizer
from llmbus.text import codec
from llmbus.text.codec import Codec
from tests.support.gguf_vocabulary import random_texts, train_sentencepiece
from tests.support.models import SMOL
from tests.support.scripted import END, START, ByteTokenizer, scripted


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    if request.param == "byte-level":
        return HfTokenizer(transformers.AutoTokenizer.from_pretrained(SMOL))
    folder = tmp_path_factory.mktemp("pieces")
    (folder / "tokenizer.model").write_bytes(train_sentencepiece())
    return HfTokenizer(transformers.LlamaTokenizer.from_pretrained(folder))


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(codec, "LONG_CHARACTERS", 100)
    monkeypatch.setattr(codec, "_PIECE_CHARACTERS", 64)


def test_a_text_that_just_fits_gets_the_tokenizers_own_tokens(tokenizer, short_pieces):
    parts, chance = list(random_texts(300, tokenizer.special_tokens)), random.Random(0)
    texts = ["".join(chance.sample(parts, 30)) for _ in range(40)]
    ours = Codec(tokenizer, "")
    for text in [*texts, *(unit * 700 for unit in ("1", " ", "\n", "the", "鱻", "a\n\n", "<["))]:
        expected = tokenizer.encode(text)
        assert ours.encode(text) == ours.encode(text, max_tokens=len(expected)) == expected
        assert len(ours.encode(text, max_tokens=len(expected) // 2)) > len(expected) // 2


def test_pieces_that_end_with_words_add_up_to_the_whole(tokenizer, short_pieces, monkeypatch):
    """Which is all that a text gets that is too long to tokenize whole."""
    ours, chance = Codec(tokenizer, ""), random.Random(0)
    control = next(iter(tokenizer.special_tokens))
    words = [
        "the",
        "Zürich,",
        "12345",
        "鱻🦒",
        "end.\n\n",
        " ",
        f"a{control}b",
        ours.escape(control),
    ]
    texts = [" ".join(chance.choices(words, k=400)) for _ in range(20)]
    whole = [ours.encode(text) for text in texts]
    monkeypatch.setattr(codec, "MAX_EXACT_TOKENS", 0)
    assert [ours.encode(text) for text in texts] == whole


class Counting(ByteTokenizer):
    prefix = (258,)

    def __init__(self):
        super().__init__((END, START, "<s>"))
        self.characters = 0

    def encode(self, text):
        self.characters += len(text)
        return super().encode(text)


def test_a_huge_text_is_refused_on_its_first_tokens(start):
    tokenizer = Counting()
    error = start(load=scripted(tokenizer=tokenizer)).ask(text="1" * 4_000_000)["error"]
    assert error["code"] == "context_overflow" and "at least" in error["message"]
    assert tokenizer.characters < 40_000


@pytest.mark.parametrize("truncate", ["error", "middle"])
@pytest.mark.parametrize("repeats", [0, 2, 40_000, 1_300_000])
def test_any_number_of_bos_tokens_is_one(start, repeats, truncate):
    tokenizer = Counting()
    load = scripted(tokenizer=tokenizer)
    assert "error" not in start(load=load).ask(prompt="<s>" * repeats + "hi", truncate=truncate)
    assert list(load.backend.jobs[-1].prompt) == [258, *b"hi"]
    assert tokenizer.characters < 1000


def test_the_oldest_turns_of_a_long_conversation_are_dropped_and_counted(start):
    bus = start("--max-context", 1000, "--max-new-tokens", 10)
    messages = [{"role": ("user", "assistant")[i % 2], "content": "x" * 200} for i in range(301)]
    whole = bus.ask(op="tokenize", messages=messages)
    reply = bus.ask(messages=messages, truncate="oldest")
    assert 500 < reply["usage"]["prompt_tokens"] <= 990
    assert reply["usage"]["prompt_tokens"] + reply["truncated"] == whole["count"]
