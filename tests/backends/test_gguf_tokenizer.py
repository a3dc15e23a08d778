"""Our tokenizer for GGUF files against llama.cpp's, on the vocabularies that its source holds."""

import random
import re
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import gguf
import llama_cpp as llama
import pytest
import transformers

from llmbus.backends.llamacpp.tokenizer import GgufTokenizer
from llmbus.model_files.gguf.file import read_gguf
from llmbus.model_files.tokenizer.from_gguf import spec_from_gguf
from llmbus.model_files.tokenizer.gguf_pre_tokenizers import PRE_TOKENIZERS
from llmbus.model_files.tokenizer.spec import SpecTokenizer
from llmbus.protocol.errors import NotFused
from tests.backends.prepare import LLAMA_CPP, SMOL
from tests.support.gguf_vocabulary import (
    add_sentencepiece,
    add_tokenizer,
    random_texts,
    train_sentencepiece,
    write_vocabulary,
)
from tests.support.models import tiny_tokenizer

WITH_EXAMPLES = ["command-r", "gpt-2", "llama-bpe", "llama-spm"]
WITH_EXAMPLES += ["mpt", "qwen2", "qwen35", "refact", "starcoder", "gemma-4", "phi-3"]
TOOL = {"name": "now", "description": "The time", "parameter_definitions": {}}
TOOL["function"] = TOOL | {"parameters": {}}
FACTS = ["special_tokens", "added_tokens", "eos_ids", "size", "prefix", "suffix", "chat_template"]


def stock(name):
    return LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"


def ours_for(path):
    return SpecTokenizer(spec_from_gguf(read_gguf(path).metadata))


@contextmanager
def theirs_for(path):
    options = llama.llama_model_default_params()
    options.vocab_only = True
    handle = llama.llama_model_load_from_file(bytes(path), options)
    assert handle
    try:
        yield GgufTokenizer(
            SimpleNamespace(handle=handle, vocab=llama.llama_model_get_vocab(handle))
        )
    finally:
        llama.llama_model_free(handle)


def compare(path, texts=1000, edit=str):
    ours = ours_for(path)
    with theirs_for(path) as theirs:
        for fact in FACTS:
            assert getattr(ours, fact) == getattr(theirs, fact), fact
        for text in map(edit, random_texts(texts, [*ours.special_tokens, *ours.added_tokens])):
            ids = theirs.encode(text)
            assert ours.encode(text) == ids, text
            assert ours.decode(ids) == theirs.decode(ids), text
        for token in range(ours.size):
            expected = theirs.decode([token])
            # llama.cpp writes a complaint in place of a token that is not byte-level.
            assert ours.decode([token]) == expected or "[UNK_BYTE_" in expected, token
        for tools in [None, [TOOL]] if ours.chat_template else []:
            chat = [{"role": "user", "content": "Hi"}]
            expected = theirs.render_chat(chat, tools, prompt=True)
            assert ours.render_chat(chat, tools, prompt=True) == expected


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_of_llama_cpp(name):
    path = stock(name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    expected = [list(map(int, line.split())) for line in lines]
    assert list(map(ours_for(path).encode, texts[: len(expected)])) == expected


@pytest.mark.parametrize("name", [*WITH_EXAMPLES, "aquila", "gpt-neox"])
def test_real_vocabularies(name):
    # After Phi-3's special tokens llama.cpp strips ASCII spaces; its own tokenizer and ours, any.
    compare(stock(name), edit=partial(re.sub, r"(?![\t-\r])\s", " ") if name == "phi-3" else str)


def test_gemma_3_rebuilt_from_the_vocabulary_of_gemma_4(tmp_path):
    """Its file ranks pieces by score, and has tags and runs of white space as added tokens."""
    stored = read_gguf(stock("gemma-4")).metadata
    tokens, types = stored["tokenizer.ggml.tokens"], stored["tokenizer.ggml.token_type"]
    scores = [-float(i) for i in range(len(tokens))]
    for i, token in enumerate(tokens):
        if types[i] == 1 and token != "▁" and (i < 238 or re.fullmatch(r"<unused\d+>|\t+", token)):
            tokens[i], types[i], scores[i] = token.replace("▁", " "), 4, -1000.0

    def add(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        writer.add_token_scores(scores)
        writer.add_add_space_prefix(False)

    write_vocabulary(tmp_path / "v.gguf", add)
    compare(tmp_path / "v.gguf")


@pytest.mark.parametrize("name", ["baichuan", "bert-bge", "deepseek-coder", "falcon"])
def test_vocabularies_that_stay_with_llama_cpp(name):
    with pytest.raises(NotFused):
        spec_from_gguf(read_gguf(stock(name)).metadata)


@pytest.mark.parametrize("name", ["gpt-neox", "llama-spm", "qwen2"])
def test_constraints_see_the_same_bytes(name):
    ours = ours_for(stock(name))
    with theirs_for(stock(name)) as theirs:
        found, expected = ours.for_constraints(), theirs.for_constraints()
        assert (found.vocab_size, found.eos_tokens) == (expected.vocab_size, expected.eos_tokens)
        ids = range(ours.size)
        assert [i for i in ids if found.decode_bytes([i]) != expected.decode_bytes([i])] == []


def test_smollm_which_lacks_some_bytes(tmp_path):
    source = transformers.AutoTokenizer.from_pretrained(SMOL)
    write_vocabulary(tmp_path / "v.gguf", add_tokenizer, source, "smollm", rows=49200)
    compare(tmp_path / "v.gguf")


@pytest.mark.parametrize("add_space_prefix", [True, False])
def test_a_trained_sentencepiece(tmp_path, add_space_prefix):
    model = train_sentencepiece(add_space_prefix)
    write_vocabulary(tmp_path / "v.gguf", add_sentencepiece, model, add_space_prefix)
    compare(tmp_path / "v.gguf", texts=5000)


@pytest.fixture(scope="module")
def unsplit():
    """A BPE trained on whole texts. Its merges span words, so a wrong cut changes the ids."""
    source = tiny_tokenizer()
    source.backend_tokenizer.pre_tokenizer.use_regex = False
    trained = source.train_new_from_iterator(random_texts(2000), 6000, show_progress=False)
    trained.bos_token = "<|endoftext|>"
    return trained


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer(tmp_path, unsplit, pre):
    def add(writer):
        add_tokenizer(writer, unsplit, pre)
        del writer.kv_data[0][gguf.Keys.Tokenizer.ADD_BOS]

    write_vocabulary(tmp_path / "v.gguf", add)
    compare(tmp_path / "v.gguf", texts=400)


MARKERS = """
    </s> <eos> [EOS] <EOT> [EOT] <|eot|> <|eot_id|> <|eom_id|> <|end|> <|ifm|im_end|> <turn|>
    <|end_of_text|> <end_of_turn> <end_of_utterance> <｜end▁of▁sentence｜> <|return|> <|call|>
    <|calls|> <|flush|> <|start|> <|channel|> <|constrain|> <|message|> <|fim_prefix|> ▁<SUF>
    <｜fim▁end｜> [PAD] <|repo_name|> <|file_sep|> <think> <unused0>
"""


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_roles_that_are_inferred_from_spelling(tmp_path, model, seed):
    dice = random.Random(seed)

    def add(writer):
        if model == "gpt2":
            templates = {"default": "{{ bos_token }}", "tool_use": "{{ eos_token }}", "rag": "r"}
            add_tokenizer(writer, tiny_tokenizer(templates), "gpt-2")
        else:
            add_sentencepiece(writer, train_sentencepiece())
        stored = {key.split(".")[-1]: field.value for key, field in writer.kv_data[0].items()}
        for marker in dice.sample(MARKERS.split(), 16):
            if marker not in stored["tokens"]:
                stored["tokens"].append(marker)
                stored["token_type"].append(dice.choice([3, 4, 5]))
                stored.get("scores", []).append(-1000.0)
        for name in dice.sample(["eot", "eom", "fim_pad", "fim_sep", "fim_pre", "middle"], 2):
            writer.add_uint32(f"tokenizer.ggml.{name}_token_id", dice.choice([100, 10**6]))

    write_vocabulary(tmp_path / "v.gguf", add)
    compare(tmp_path / "v.gguf", texts=100)
