"""The regular expressions by which byte-level BPEs cut text into words, for `from_gguf.py`.

A GGUF file holds only the name of its rule, so these follow llama.cpp's.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    ignore_merges: bool = False  # a word that is a token is not built up from its bytes
    add_bos: bool = False  # unless the file says


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# llama.cpp tells the cases apart in ASCII only, and its ids are the ones to keep.
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


_LLAMA3 = _any_of(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES)
_QWEN2 = _any_of(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES)
_QWEN35 = _any_of(
    _CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES
)
_TEKKEN = _any_of(_CASED_WORD, r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACES)
_GPT4O = _any_of(
    f"{_CASED_WORD}(?:{_CONTRACTION})?", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*", _SPACES
)
_DEEPSEEK_V3 = _any_of(
    r"[!-/:-@\[-`{-~][A-Za-z]+",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    _SPACES,
)
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"

_RULES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo exaone4 granite-docling": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        (_LLAMA3,), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True),
    "gpt-4o llama4": PreTokenizer((_GPT4O,)),
    "deepseek-v3": PreTokenizer((r"\p{N}{1,3}", _HAN_AND_KANA, _DEEPSEEK_V3)),
}
PRE_TOKENIZERS = {name: rule for names, rule in _RULES.items() for name in names.split()}
