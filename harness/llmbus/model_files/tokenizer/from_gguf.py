"""Rebuilds a GGUF file's tokenizer as the JSON of the `tokenizers` library.

The result gives exactly llama.cpp's ids. Where that cannot be promised, it raises NotFused.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from tokenizers.pre_tokenizers import ByteLevel

from llmbus.model_files.tokenizer.gguf_pre_tokenizers import PRE_TOKENIZERS
from llmbus.model_files.tokenizer.gguf_vocabulary import Vocabulary, read_key, read_vocabulary
from llmbus.model_files.tokenizer.spec import TokenizerSpec, added_token, reads_as_bytes
from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import shorten

Json = dict[str, Any]
Pair = tuple[str, str]

_SPACE = "▁"  # as SentencePiece writes it
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
_KEEP_SPACES_IN_PHI3 = "<unk>", "<s>", "<|endoftext|>"
_BYTE_ALPHABET = frozenset(ByteLevel.alphabet())
_NEVER_IN_UTF8 = frozenset(map(chr, [0xC0, 0xC1, *range(0xF5, 0x100)]))


def spec_from_gguf(metadata: Mapping[str, Any]) -> TokenizerSpec:
    model = read_key(metadata, "ggml.model", str, "none")
    if model not in _KINDS:
        raise NotFused(f"its tokenizer, {shorten(model)!r}, is not supported")
    name = str(metadata.get("general.name")).lower()
    if "modern-bert" in name:
        raise NotFused("llama.cpp strips the spaces beside this model's special tokens")
    vocabulary = read_vocabulary(metadata, model)
    pipeline, usually_bos = _KINDS[model](metadata, vocabulary)
    _refuse_overlaps(sorted(vocabulary.added))
    is_phi3 = "phi-3" in name or "phi3" in name  # whose tokens swallow the spaces after them
    pipeline["added_tokens"] = [
        added_token(token, i, special=token in vocabulary.special)
        | {"rstrip": is_phi3 and token not in _KEEP_SPACES_IN_PHI3}
        for token, i in vocabulary.added.items()
    ]

    bos, eos = vocabulary.bos_id, vocabulary.eos_id
    add_bos = read_key(metadata, "ggml.add_bos_token", bool, usually_bos) or model == "gemma4"
    templates = {
        "default": read_key(metadata, "chat_template", str),
        "tool_use": read_key(metadata, "chat_template.tool_use", str),
    }
    return TokenizerSpec(
        tokenizer_json=msgspec.json.encode(pipeline).decode(),
        id_count=len(vocabulary.tokens),
        size=len(vocabulary.tokens),
        special_tokens=vocabulary.special,
        added_tokens=vocabulary.user_defined,
        eos_ids=sorted(vocabulary.end_ids),
        prefix=[bos] if add_bos and bos is not None else [],
        suffix=[],
        chat_templates={name: source for name, source in templates.items() if source},
        template_variables={
            "bos_token": "" if bos is None else vocabulary.tokens[bos],
            "eos_token": "" if eos is None else vocabulary.tokens[eos],
        },
        literal_words=_literal_words(vocabulary) if model == "gpt2" else {},
    )


def _byte_level(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> tuple[Json, bool]:
    """Returns a byte-level BPE's pipeline, and whether it adds a BOS unless the file says."""
    name = read_key(metadata, "ggml.pre", str) or "default"
    if name not in PRE_TOKENIZERS:
        raise NotFused(f"its pre-tokenizer, {shorten(name)!r}, is not supported")
    if read_key(metadata, "ggml.metaspace.prepend_scheme", str, "never") != "never":
        raise NotFused("it puts a SentencePiece space before a byte-level BPE")
    rule = PRE_TOKENIZERS[name]
    splits = [*(_split(pattern, "Isolated") for pattern in rule.patterns), _BYTE_LEVEL]
    # A byte without a token is dropped, and must still keep its neighbours from merging.
    if missing := _BYTE_ALPHABET - _NEVER_IN_UTF8 - vocabulary.ids.keys():
        if rule.ignore_merges:
            raise NotFused(f"it lacks tokens for some bytes, which {name} needs")
        splits.append(_split(f"[{_literal(sorted(missing))}]", "Removed"))

    merges = _stored_merges(metadata, vocabulary)
    if words := set(_literal_words(vocabulary).values()):
        # The BPE would give such a word's id for other bytes too, so no decoder could tell which.
        made = _BYTE_ALPHABET - _NEVER_IN_UTF8 | {left + right for left, right in merges}
        if both := words & made:
            raise NotFused(f"its added token {shorten(min(both))!r} stands for other bytes too")
    pipeline = {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "model": _bpe(vocabulary, merges, ignore_merges=rule.ignore_merges),
        "decoder": _BYTE_LEVEL,
    }
    return pipeline, rule.add_bos


def _literal_words(vocabulary: Vocabulary) -> dict[int, str]:
    """Returns the added tokens that a byte-level decoder would misread as encoded bytes."""
    return {i: token for token, i in vocabulary.added.items() if reads_as_bytes(token)}


def _sentencepiece(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> tuple[Json, bool]:
    """Returns a SentencePiece BPE's pipeline, and True, since it adds a BOS by default."""
    scores = read_key(metadata, "ggml.scores", list[float], [])
    if len(scores) != len(vocabulary.tokens) or any(map(math.isnan, scores)):
        raise NotFused("it lacks a score for some tokens")
    prefix = read_key(metadata, "ggml.add_space_prefix", bool, True)
    merges = _merges_by_score(vocabulary, scores)
    return _with_byte_fallback(vocabulary, merges, prefix=prefix), True


def _gemma4(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> tuple[Json, bool]:
    """Returns Gemma 4's pipeline: SentencePiece's spelling, with merges that stop at newlines."""
    pipeline = _with_byte_fallback(vocabulary, _stored_merges(metadata, vocabulary), prefix=False)
    return pipeline | {"pre_tokenizer": _split(r"\n+", "Isolated")}, True


_KINDS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}


def _with_byte_fallback(vocabulary: Vocabulary, merges: list[Pair], *, prefix: bool) -> Json:
    if any(f"<0x{byte:02X}>" not in vocabulary.ids for byte in range(256)):
        raise NotFused("it lacks tokens for some bytes")
    normalizers = [_replace(" ", _SPACE)]
    respellings = [_keep_spelling(token) for token in vocabulary.added if _SPACE in token]
    decoders = [_replace(_SPACE, " "), *respellings, {"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": _bpe(vocabulary, merges, byte_fallback=True),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _stored_merges(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> list[Pair]:
    stored = read_key(metadata, "ggml.merges", list[str])
    if stored is None:
        raise NotFused("it has no merges")
    halves = (merge.partition(" ") for merge in dict.fromkeys(stored))
    return _reachable(((left, right) for left, _, right in halves), vocabulary)


def _merges_by_score(vocabulary: Vocabulary, scores: list[float]) -> list[Pair]:
    """Derives a ranked list of BPE merges from SentencePiece's scores.

    SentencePiece joins the two neighbours that make the best token, and the leftmost pair in a tie.
    A list of merges cannot express a tie. The usual ties are runs of spaces, where putting the
    longest first gives the same result. Any other tie is refused.
    """
    score = dict(zip(vocabulary.tokens, scores, strict=True))
    added = vocabulary.added  # which are cut out before any merging, unless spaces spell them
    mergeable = (token for token in vocabulary.tokens if token not in added or _SPACE in token)
    ranked = sorted(mergeable, key=lambda token: (-score[token], -len(token)))
    pairs = ((token[:i], token[i:]) for token in ranked for i in range(len(token) - 1, 0, -1))
    merges = _reachable(pairs, vocabulary)
    made = {left + right for left, right in merges}
    counts = Counter(score[token] for token in made)
    if any(counts[score[token]] > 1 and token.strip(_SPACE) for token in made):
        raise NotFused("its tokens' scores do not rank them")
    return merges


def _reachable(pairs: Iterable[Pair], vocabulary: Vocabulary) -> list[Pair]:
    """Returns the merges whose halves can occur: each is a token, or a character of the text."""
    ids, merges = vocabulary.ids, []
    for left, right in pairs:
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
        elif (left in ids or len(left) == 1) and (right in ids or len(right) == 1):
            raise NotFused(f"it merges {shorten(left + right)!r}, but lacks it or a half of it")
    return merges


def _refuse_overlaps(tokens: list[str]) -> None:
    """Refuses added tokens where the end of one begins another.

    In a text that has both, llama.cpp matches the longer token, and `tokenizers` the earlier.
    """
    for token in tokens:
        for start in range(1, len(token)):
            ending = token[start:]
            place = bisect_left(tokens, ending + "\0")  # the first that goes on from there
            while place < len(tokens) and (other := tokens[place]).startswith(ending):
                # Runs of one character are cut alike either way.
                if other != token and len(other) >= len(token) and len(set(token + other)) > 1:
                    raise NotFused(f"its tokens {shorten(token)!r} and {shorten(other)!r} overlap")
                place += 1


def _bpe(vocabulary: Vocabulary, merges: list[Pair], **options: bool) -> Json:
    return {"type": "BPE", "vocab": vocabulary.ids, "merges": merges, **options}


def _split(pattern: str, behavior: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _keep_spelling(token: str) -> Json:
    """Returns a decoder stage that gives one added token its SentencePiece spaces back."""
    decoded = _literal(token.replace(_SPACE, " "))
    return {"type": "Replace", "pattern": {"Regex": rf"\A{decoded}\z"}, "content": token}


def _literal(characters: Iterable[str]) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in characters)
