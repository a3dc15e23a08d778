"""Which of a checkpoint's tensors may go unread. Any other might change what the model computes."""

import re
from collections.abc import Iterable

# Older versions of transformers saved these, and now derive them from the config.
_DERIVED = re.compile(
    r"""(^|\.)(
        inv_freq | (cos|sin)_cached | position_ids | token_type_ids | _float_tensor | version
        | (attn|attention)\.(bias|causal_mask) | masked_bias
    )$""",
    re.VERBOSE,
)
# Whole parts with another job: the heads of other tasks, and the layers that guess further tokens.
_OTHER_PART = re.compile(
    r"""(model\.)?(\w+\.(?=pooler))?(?P<part>
        lm_head | score | (pre_)?classifier | pooler | cls | head | decoder | qa_outputs
        | vocab_(transform|layer_norm|projector) | (\w+_)?predictions | sop_classifier
        | (v|value|multiple_choice)_head | mtp\w*
    )\.""",
    re.VERBOSE,
)


def first_unknown(unread: Iterable[str], read: Iterable[str]) -> str | None:
    """A part may go unread as a whole, but no tensor of a part that runs may."""
    running = {_part(name) for name in read}

    def is_known(name: str) -> bool:
        is_idle = (part := _part(name)) is not None and part not in running
        return is_idle or is_of_a_tower(text_name(name)) or bool(_DERIVED.search(name))

    return min((name for name in unread if not is_known(name)), default=None)


def _part(name: str) -> str | None:
    found = _OTHER_PART.match(name)
    return found["part"] if found else None


_TEXT_MODEL = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
_TOWER = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_tower|embed_(vision|audio)|multi_modal_projector|connector)\."
)


def text_name(key: str) -> str:
    """What the text model alone, saved with its head, would call it."""
    key = _TEXT_MODEL.sub("", key)
    return key if key.startswith(("model.", "lm_head.")) else f"model.{key}"


def is_of_a_tower(key: str) -> bool:
    return bool(_TOWER.match(key))
