"""Qwen3-Next: the layers of Qwen3.5 with experts, which it preceded, in another order of rows."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from llmbus.backends.native.families.family import ExpertCount
from llmbus.backends.native.families.qwen3_5 import Qwen35Moe
from llmbus.backends.native.spec import DeltaRuleSpec, JointModule
from llmbus.model_files.gguf.metadata import GgufMetadata


class Qwen3Next(Qwen35Moe, kw_only=True):
    num_experts: ExpertCount = 512
    num_experts_per_tok: ExpertCount = 10
    decoder_sparse_step: Literal[1] = 1
    use_sliding_window: Literal[False] = False

    MROPE: ClassVar = (), False
    GGUF_NAMES: ClassVar = Qwen35Moe.GGUF_NAMES | {
        "linear_attn.in_proj_q": "attn_qkv",
        "linear_attn.in_proj_k": "attn_qkv",
        "linear_attn.in_proj_v": "attn_qkv",
        "linear_attn.in_proj_qkvz": "ssm_in",  # Older converters left this one whole.
        "linear_attn.in_proj_ba": "ssm_ba",
    }

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        return super().config_from(header) | {"tiled_value_heads": False}

    def delta_rule(self, prefix: str) -> DeltaRuleSpec:
        """Describes a delta rule whose two input modules hold their rows key head by key head."""
        rule, module = super().delta_rule(prefix), f"{prefix}.linear_attn.in_proj"
        keys, values = rule.key_heads * rule.key_dim, rule.heads * rule.value_dim
        outputs = {"q": keys, "k": keys, "v": values, "z": values, "b": rule.heads, "a": rule.heads}
        in_proj = replace(
            rule.in_proj,
            modules=tuple((f"{module}_{part}", size) for part, size in outputs.items()),
            joints=tuple(
                JointModule(f"{module}_{parts}", len(parts), rule.key_heads)
                for parts in ("qkvz", "ba")
            ),
        )
        return replace(rule, in_proj=in_proj)
