"""Reads a GGUF file's tokens and their roles, and infers from spelling what llama.cpp infers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from llmbus.protocol.errors import NotFused

MAX_TOKEN_LENGTH = 1024

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_DEFAULT_BOS_AND_EOS = {"llama": (1, 2), "gpt2": (11, 11), "gemma4": (-1, -1)}

# Tokens that end a reply, whatever the file calls them.
_ENDS = """
    </s> <eos> [EOS] <EOT> _<EOT> [EOT] <|eot|> <|eot_id|> <|eom_id|> <|end|> <|im_end|>
    <|ifm|im_end|> <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> <turn|>
    <|tool_response> <｜end▁of▁sentence｜> [e~[ <|return|> <|call|> <|calls|> <|flush|>
"""
# The markers of fill-in-the-middle: the keys that may give each one's id, and else its spellings.
_INFILL_MARKERS = {
    "prefix fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|>",
    "suffix fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|>",
    "middle fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> "
    "<|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_ENDING_INFILL_MARKERS = ("fim_pad", "fim_rep", "fim_sep")
_HARMONY_MARKERS = "<|start|> <|channel|> <|constrain|> <|message|>"
# PLaMo and Beam, whose other tokens llama.cpp treats in ways of their own.
_OTHER_FAMILIES = ("<|plamo:eos|>", '<rfl:parameter name="')


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    ids: dict[str, int]  # without the unused ids, which spell nothing
    special: dict[str, int]
    user_defined: dict[str, int]
    bos_id: int | None
    eos_id: int | None
    end_ids: set[int]

    @property
    def added(self) -> dict[str, int]:
        """The tokens that are matched whole, before the text is cut into words."""
        return self.special | self.user_defined


def read_key(metadata: Mapping[str, Any], name: str, kind: Any, default: Any = None) -> Any:
    """Returns the metadata's `tokenizer.NAME`, and raises NotFused unless it is of `kind`."""
    key = f"tokenizer.{name}"
    if key not in metadata:
        return default
    try:
        return msgspec.convert(metadata[key], kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise NotFused(f"its {key} is malformed ({error})") from None


def read_vocabulary(metadata: Mapping[str, Any], model: str) -> Vocabulary:
    tokens = _read_tokens(metadata)
    types = read_key(metadata, "ggml.token_type", list[int], [_NORMAL] * len(tokens))
    all_ids = {token: i for i, token in enumerate(tokens)}
    if len(all_ids) < len(tokens) or len(types) != len(tokens):
        raise NotFused("it has a token twice, or not one type for each token")
    if model == "gpt2" and _BYTE in types:
        raise NotFused("it mixes byte tokens into a byte-level BPE")
    if marker := next((token for token in _OTHER_FAMILIES if token in all_ids), None):
        raise NotFused(f"the family that has the token {marker} is not supported")

    def of_type(*wanted: int) -> set[int]:
        return {i for i, kind in enumerate(types) if kind in wanted}

    def spelled(spellings: str) -> set[int]:
        return {all_ids[token] for token in spellings.split() if token in all_ids}

    def stated(name: str, default: int = -1) -> set[int]:
        candidates = read_key(metadata, f"ggml.{name}_token_id", int, default), default
        return next(({i} for i in candidates if 0 <= i < len(tokens)), set())

    bos, eos = map(stated, ("bos", "eos"), _DEFAULT_BOS_AND_EOS[model])
    special = of_type(_CONTROL, _UNKNOWN) | spelled(_ENDS)
    ends = spelled(_ENDS) | eos | stated("eot") | stated("eom")
    for names, spellings in _INFILL_MARKERS.items():
        found = next(filter(None, map(stated, names.split())), None)
        if not found:
            found = spelled(spellings)
            special |= found
        if len(found) > 1:  # llama.cpp would take whichever its hash table lists first
            raise NotFused(f"it has several of the tokens {spellings}")
        if names in _ENDING_INFILL_MARKERS:
            ends |= found

    # In the Harmony format these lie inside a reply, and so does the end of a message.
    inside_replies = spelled(_HARMONY_MARKERS)
    if spelled("<|call|> <|calls|>") and spelled("<|return|> <|flush|>"):
        inside_replies |= spelled("<|end|>")
        ends -= spelled("<|end|>")
    special -= inside_replies
    user_defined = of_type(_USER_DEFINED) | inside_replies
    if spelled("<|tool_response>"):  # in Gemma 4, "</s>" is plain text
        special, ends, user_defined = (
            ids - spelled("</s>") for ids in (special, ends, user_defined)
        )

    def by_token(ids: set[int]) -> dict[str, int]:
        return {tokens[i]: i for i in sorted(ids)}

    return Vocabulary(
        tokens=tokens,
        ids=by_token(of_type(_NORMAL, _BYTE) | spelled("</s>") | special | user_defined),
        special=by_token(special),
        user_defined=by_token(user_defined),
        bos_id=min(bos, default=None),
        eos_id=min(eos, default=None),
        end_ids=ends,
    )


def _read_tokens(metadata: Mapping[str, Any]) -> list[str]:
    stored = read_key(metadata, "ggml.tokens", list[str])
    if not stored:
        raise NotFused("it has no tokens")
    if max(map(len, stored)) > MAX_TOKEN_LENGTH:
        raise NotFused(f"it has a token of more than {MAX_TOKEN_LENGTH:,} characters")
    try:
        "".join(stored).encode()
    except UnicodeError:
        raise NotFused("it has a token that is not UTF-8") from None
    # llama.cpp reads each as a C string, and names the empty ones.
    return [token.partition("\0")[0] or f"[EMPTY_{i}]" for i, token in enumerate(stored)]
