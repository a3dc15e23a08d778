from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from llmbus.model_files.tokenizer.spec import piece_bytes
from llmbus.text.codec import MARK, Codec
from llmbus.text.detokenizer import IncrementalDetokenizer
from llmbus.text.output_parser import OutputParser, ParserRules
from tests.support.scripted import END, START, ByteTokenizer

texts = st.text("ab \né🦒鱻\ufffd", max_size=40)


class Pieces(ByteTokenizer):
    """Its tokens are a text cut at arbitrary bytes."""

    def __init__(self, text, cuts):
        super().__init__()
        data = text.encode()
        bounds = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
        self.pieces = [data[a:b] for a, b in pairwise(bounds)]
        self.spellings = self.pieces


@settings(max_examples=500)
@given(texts, st.sets(st.integers(0, 120)), st.lists(st.text("ab é🦒", min_size=1, max_size=4)))
def test_the_text_before_the_first_stop_word_comes_out_however_it_is_cut(text, cuts, stop_words):
    tokenizer = Pieces(text, cuts)
    decoder, parser = IncrementalDetokenizer(tokenizer, []), OutputParser(ParserRules(stop_words))
    events = [e for token in range(len(tokenizer.pieces)) for e in parser.feed(decoder.push(token))]
    passed = "".join(event.text for event in events + parser.finish())

    # The stop word that a reader going a character at a time would be the first to complete.
    found = [(text.find(word) + len(word), text.find(word)) for word in stop_words if word in text]
    end, start = min(found, default=(len(text), len(text)))
    assert (passed, parser.length) == (text[:start], end)


@given(texts, st.integers(0, 120))
def test_a_limit_inside_a_character_leaves_no_replacement_character(text, limit):
    decoder = IncrementalDetokenizer(ByteTokenizer(), [])
    data = text.encode()[:limit]
    assert "".join(map(decoder.push, data)) == data.decode(errors="ignore")


@given(texts)
def test_sentencepiece_keeps_its_spaces_and_its_runs_of_bytes(text):
    vocabulary = {f"<0x{i:02X}>": i for i in range(256)} | {"▁": 256, "a": 257, "b": 258}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    context = tokenizer.encode("a鱻🦒").ids[:-4] + tokenizer.encode("鱻").ids
    ours = SimpleNamespace(
        decode=tokenizer.decode, token_bytes=lambda token: piece_bytes(tokenizer.id_to_token(token))
    )
    decoder = IncrementalDetokenizer(ours, context)
    assert "".join(map(decoder.push, tokenizer.encode(text.replace(" ", "▁")).ids)) == text


@given(st.lists(st.sampled_from([START, END, MARK, "<|", "im_end|>", "a", " "])).map("".join))
def test_escaped_text_reaches_the_model_unchanged_and_as_text(text):
    codec = Codec(ByteTokenizer(), "")
    assert codec.encode(START + codec.escape(text) + END) == [257, *text.encode(), 256]


@pytest.mark.parametrize(("token", "is_control"), [("<tool_call>", True), ("<gene>", False)])
def test_an_added_token_is_a_control_token_only_if_the_template_uses_it(token, is_control):
    tokenizer = ByteTokenizer((END, token))
    learned = SimpleNamespace(special_tokens={}, added_tokens={token: 257}, prefix=())
    assert (257 not in tokenizer.encode(Codec(learned, "<tool_call>").escape(token))) == is_control
