"""Tokenizers from GGUF files, against their originals. tests/backends compares with llama.cpp."""

import contextlib
import random
import re

import pytest
import sentencepiece
import transformers

from llmbus.grammars.masks import GrammarCompiler
from llmbus.grammars.trial_process import to_grammar
from llmbus.model_files.tokenizer.from_gguf import spec_from_gguf
from llmbus.model_files.tokenizer.spec import SpecTokenizer
from llmbus.protocol.errors import NotFused
from tests.support.chats import rendered_by_both
from tests.support.gguf_vocabulary import (
    add_sentencepiece,
    add_tokenizer,
    random_texts,
    train_sentencepiece,
    write_vocabulary,
)
from tests.support.models import SMOL, tiny_tokenizer

CONTROL, USER_DEFINED, UNUSED = 3, 4, 5


@pytest.fixture
def tiny(tmp_path):
    return write_vocabulary(tmp_path / "t.gguf", add_tokenizer, tiny_tokenizer(), "gpt-2", rows=264)


@pytest.fixture
def pieces(tmp_path):
    return write_vocabulary(tmp_path / "p.gguf", add_sentencepiece, train_sentencepiece())


def changed(metadata, **values):
    """None takes a key out."""
    merged = metadata | {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return {key: value for key, value in merged.items() if value is not None}


def extended(metadata, types, score=-1e9):
    more = {
        "tokens": list(types),
        "token_type": list(types.values()),
        "scores": [score] * len(types),
    }
    return changed(
        metadata, **{k: metadata.get(f"tokenizer.ggml.{k}", []) + v for k, v in more.items()}
    )


def tokenizer(metadata):
    return SpecTokenizer(spec_from_gguf(metadata))


def test_an_added_word_outside_ascii(tiny):
    ours = tokenizer(extended(tiny, {"für": USER_DEFINED}))
    ids = ours.encode("süß für 東")
    assert ids.count(264) == 1
    assert ours.decode(ids) == b"".join(map(ours.token_bytes, ids)).decode() == "süß für 東"
    constrained = ours.for_constraints()
    assert constrained.decode_bytes(constrained.tokenize_str("für")) == "für".encode()


@pytest.mark.extended
def test_smollm(tmp_path):
    # Not AutoTokenizer, which drops the rule for digits that tokenizer.json and llama.cpp have.
    source = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)
    ours = tokenizer(write_vocabulary(tmp_path / "v.gguf", add_tokenizer, source, "smollm"))
    assert ours.special_tokens == source.get_added_vocab()
    assert (ours.size, ours.prefix) == (len(source), [])
    ends = {"<|im_end|>", "<|endoftext|>", "<reponame>"}
    assert {ours.decode([token]) for token in ours.eos_ids} == ends
    whole = [
        t for t in random_texts(1000, ours.special_tokens) if source.decode(source.encode(t)) == t
    ]
    assert len(whole) > 500
    for text in whole:
        assert ours.encode(text) == source.encode(text)
        assert ours.decode(ours.encode(text)) == text
    # It has no token for this byte, and llama.cpp does not merge across it as transformers does.
    assert ours.encode("!\x04!") == 2 * source.encode("!")
    found, expected = rendered_by_both(ours, source)
    assert found == expected


@pytest.mark.parametrize("add_space_prefix", [True, False])
def test_sentencepiece(tmp_path, add_space_prefix):
    model = train_sentencepiece(add_space_prefix)
    source = sentencepiece.SentencePieceProcessor(model_proto=model)
    ours = tokenizer(
        write_vocabulary(tmp_path / "v.gguf", add_sentencepiece, model, add_space_prefix)
    )
    assert (ours.prefix, ours.eos_ids) == ([source.bos_id()], {source.eos_id()})
    assert ours.special_tokens == {"<unk>": 0, "<s>": 1, "</s>": 2}
    assert ours.encode("a</s>b") == [*source.encode("a"), 2, *source.encode("b")]
    for text in random_texts(1000):
        assert ours.encode(text) == source.encode(text)
        assert ours.decode(ours.encode(text)) == text.replace("▁", " ")


def test_added_tokens_keep_their_spelling_and_unused_ones_have_none(tiny, pieces):
    types = {"<think>": USER_DEFINED, "<語>": USER_DEFINED, "<a▁b>": CONTROL, "<spare>": UNUSED}
    for metadata in (tiny, pieces):
        ours = tokenizer(extended(metadata, types))
        ids = list(range(ours.size - 4, ours.size))
        assert ours.added_tokens == {"<think>": ids[0], "<語>": ids[1]}
        assert ours.encode("<think><語><a▁b>") == ids[:3]
        assert ours.decode(ids) == "<think><語><a▁b>"
        assert ids[3] not in ours.encode("<spare>")


def test_the_ends_of_a_reply_and_the_bos(tiny):
    ours = tokenizer(changed(extended(tiny, {"<|eot_id|>": 1}), eom_token_id=7, bos_token_id=1))
    assert ours.eos_ids == {0, 2, 7, 264} and ours.special_tokens["<|eot_id|>"] == 264
    unstated = changed(tiny, bos_token_id=1, add_bos_token=None)
    assert tokenizer(unstated).prefix == []
    assert tokenizer(changed(unstated, pre="llama-bpe")).prefix == [1]
    assert tokenizer(changed(unstated, pre="llama-bpe", add_bos_token=False)).prefix == []


@pytest.mark.parametrize("kind", ["tiny", "pieces"])
def test_any_tokens_that_a_constraint_allows_spell_a_match(request, kind):
    ours = tokenizer(extended(request.getfixturevalue(kind), {"xyz": UNUSED, "東京": USER_DEFINED}))
    pattern, dice = r"[a-z]{3} (ü|東京|🙂)[ \n]\d", random.Random(0)
    grammar = GrammarCompiler(ours.for_constraints)("regex", to_grammar("regex", pattern))
    for _ in range(100):
        cursor, ids = grammar.follow([], ours.eos_ids), []
        while not cursor.complete:
            ids.append(dice.choice((~cursor.forbidden(ours.size)).nonzero()[0].tolist()))
            cursor.advance(ids[-1])
        assert re.fullmatch(pattern, ours.decode(ids))


def without_bytes(metadata):
    types = metadata["tokenizer.ggml.token_type"]
    return changed(metadata, token_type=[UNUSED if each == 6 else each for each in types])


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("tiny", lambda m: changed(m, model="bert"), "'bert'"),
        ("tiny", lambda m: changed(m, pre="kimi-k2"), "'kimi-k2'"),
        ("tiny", lambda m: changed(m, tokens=None), "no tokens"),
        ("tiny", lambda m: changed(m, tokens=[1]), "tokens is malformed"),
        ("tiny", lambda m: changed(m, token_type=[1]), "one type for each"),
        ("tiny", lambda m: changed(m, merges=None), "no merges"),
        ("tiny", lambda m: changed(m, merges=["a b"]), "merges 'ab'"),
        ("tiny", lambda m: changed(m, **{"metaspace.prepend_scheme": "first"}), "space before"),
        ("tiny", lambda m: extended(m, {"a": 1}), "a token twice"),
        ("tiny", lambda m: extended(m, {"\udcff": 1}), "not UTF-8"),
        ("tiny", lambda m: extended(m, {"a" * 1025: 1}), "1,024 characters"),
        (
            "tiny",
            lambda m: extended(changed(m, merges=["Ã ¼"]), {"Ã¼": USER_DEFINED}),
            "other bytes",
        ),
        ("tiny", lambda m: extended(m, {"<0x00>": 6}), "byte tokens"),
        ("tiny", lambda m: extended(m, {"<a>": CONTROL, ">bc>": CONTROL}), "overlap"),
        ("tiny", lambda m: extended(m, {"<PAD>": 1, "[PAD]": 1}), "several"),
        ("tiny", lambda m: extended(m, {"<|plamo:eos|>": CONTROL}), "family"),
        ("pieces", lambda m: m | {"general.name": "modern-bert"}, "strips"),
        ("pieces", lambda m: changed(m, scores=None), "lacks a score"),
        ("pieces", lambda m: changed(m, scores=[-1000.0] * 1500), "do not rank"),
        ("pieces", without_bytes, "some bytes"),
        ("pieces", lambda m: extended(m, {"a𓀀": 1}), "half of it"),
    ],
)
def test_what_cannot_be_exact_is_refused(request, kind, change, reason):
    with pytest.raises(NotFused) as refusal:
        spec_from_gguf(change(request.getfixturevalue(kind)))
    assert reason in str(refusal.value)


def test_odd_metadata_is_refused_or_works(tiny, pieces):
    odd = [
        None,
        -1,
        2**40,
        True,
        0.5,
        "",
        "x",
        [],
        [[]],
        ["\udcff"],
        ["", " ", "a "],
        [float("nan")],
    ]
    more = ["tokenizer.ggml.eot_token_id", "tokenizer.ggml.fim_pad_token_id", "general.name"]
    for metadata in (tiny, pieces):
        for key in [*metadata, *more]:
            for value in odd:
                with contextlib.suppress(NotFused):
                    ours = tokenizer(metadata | {key: value})
                    assert ours.decode(ours.encode("a b")) == "a b"
