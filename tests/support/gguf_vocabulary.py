"""Writes tokenizers into GGUF files, and makes text that is hard to tokenize."""

import io
import json
import random
import unicodedata
from functools import cache
from pathlib import Path

import gguf
import sentencepiece

from llmbus.model_files.gguf.file import read_gguf

Kind = gguf.TokenType
PASSAGES = Path(__file__).parents[2] / "benchmarks/passages.txt"


def add_tokenizer(writer, hf_tokenizer, pre, rows=0):
    """A byte-level BPE, padded with unused tokens to the `rows` of an embedding."""
    by_id = {i: token for token, i in hf_tokenizer.get_vocab().items()}
    ids = range(max(rows, len(by_id)))
    kinds = [Kind.NORMAL if i in by_id else Kind.UNUSED for i in ids]
    for i, token in hf_tokenizer.added_tokens_decoder.items():
        kinds[i] = Kind.CONTROL if token.special else Kind.USER_DEFINED
    merges = json.loads(hf_tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([by_id.get(i, f"[PAD{i}]") for i in ids])
    writer.add_token_types(kinds)
    # The writer leaves an empty list out, and llama.cpp wants the key.
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["never met"])
    writer.add_eos_token_id(hf_tokenizer.eos_token_id)
    if hf_tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(hf_tokenizer.bos_token_id)
    writer.add_add_bos_token(hf_tokenizer.encode("a")[0] == hf_tokenizer.bos_token_id)
    templates = hf_tokenizer.chat_template
    if isinstance(templates, dict):
        templates = [{"name": name, "template": source} for name, source in templates.items()]
    if templates:
        writer.add_chat_template(templates)


@cache
def train_sentencepiece(add_space_prefix=True):
    """The bytes of a small tokenizer.model, trained with Llama 2's options."""
    model = io.BytesIO()
    lines = [*PASSAGES.read_text().splitlines(), *random_texts(300)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=1500,
        character_coverage=0.98,
        byte_fallback=True,
        add_dummy_prefix=add_space_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def add_sentencepiece(writer, model, add_space_prefix=True):
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    tests = {Kind.UNKNOWN: pieces.is_unknown, Kind.CONTROL: pieces.is_control}
    tests |= {Kind.BYTE: pieces.is_byte, Kind.NORMAL: lambda _: True}
    ids = range(len(pieces))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([pieces.id_to_piece(i) for i in ids])
    writer.add_token_scores([pieces.get_score(i) for i in ids])
    writer.add_token_types([next(kind for kind, test in tests.items() if test(i)) for i in ids])
    writer.add_add_space_prefix(add_space_prefix)


def write_vocabulary(path, add, *arguments, **options):
    """Writes a file with no tensors, by `add_tokenizer` or its like, and returns its metadata."""
    writer = gguf.GGUFWriter(path, "llama")
    add(writer, *arguments, **options)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return read_gguf(path).metadata


_ALPHABETS = [
    " ",
    " \n",
    " \t\r\n\x0b\x0c\x1c\x85\xa0\u2003\u2028\u3000\u200b",
    "ab",
    "etaoin ",
    "aAbBéÉßǅſ",
    "'sStTrReEvVmMlLdD",
    "0123456789",
    "1٣²Ⅷ.,",
    "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
    "-=*.",
    "\0\x04\x06\x7f!",
    "приветМИР üöÀ▁",
    "東京的是ひらカナ한국。、！",
    "นี้हिन्दीe\u0301",
    "🙂👩\u200d🚀\ufe0f€©",
]


def random_texts(count, words=(), seed=0):
    """Runs from small alphabets, so that neighbours repeat; prose; `words`; and any character."""
    dice, prose = random.Random(seed), PASSAGES.read_text()
    words = list(words) or ["word"]

    def character():
        # Libraries follow different versions of Unicode, so take none that is recent.
        while True:
            found = chr(dice.randrange(0x10000))
            if unicodedata.ucd_3_2_0.category(found) not in ("Cn", "Cs", "Co"):
                return found

    def run():
        start = dice.randrange(len(prose))
        length = dice.choice([1, 2, 3, 5, 8, 40])
        letters = "".join(dice.choices(dice.choice(_ALPHABETS), k=length))
        choices = [letters, prose[start : start + length], dice.choice(words), character()]
        return dice.choices(choices, [6, 2, 1, 1])[0]

    return ["".join(run() for _ in range(dice.randrange(12))) for _ in range(count)]
