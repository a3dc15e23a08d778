"""Random multi-token prediction (MTP) layers for Qwen3.5, and a reference in plain torch."""

import json
import random
import re
from pathlib import Path
from unittest import mock

import gguf
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import scaled_dot_product_attention, silu

from llmbus.backends.native.mtp.cost import StepBytes
from llmbus.engine.mtp_pacing import MtpCost
from tests.support.families import family_reference
from tests.support.gguf_models import Type, blocks_of, writer_for
from tests.support.models import load

_GGUF_MODULES = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}


def add_mtp(folder):
    """Gives a checkpoint a random MTP layer, since transformers saves none."""
    file, dice = Path(folder) / "model.safetensors", torch.Generator().manual_seed(1)
    weights, config = load_file(file), json.loads(file.with_name("config.json").read_text())
    text = config.get("text_config", config)
    width = text["hidden_size"]
    shapes = {f"{name}.weight": (width,) for name in _GGUF_MODULES}
    shapes["fc.weight"] = width, 2 * width
    attending = text["layer_types"].index("full_attention")
    for name, tensor in weights.items():
        if found := re.search(rf"layers\.{attending}\.(.*)", name):
            shapes[f"layers.0.{found[1]}"], dtype = tensor.shape, tensor.dtype
    for name, shape in sorted(shapes.items()):
        drawn = text["initializer_range"] * torch.randn(shape, generator=dice)
        weights[f"mtp.{name}"] = drawn.to(dtype)
    save_file(weights, saved := file.with_suffix(".new"), {"format": "pt"})
    saved.replace(file)
    text["mtp_num_hidden_layers"] = 1
    file.with_name("config.json").write_text(json.dumps(config))
    return str(folder)


def save_dense_gguf(path, folder, kind=lambda name: "F32"):
    """As llama.cpp's converter would, for a model with as many value heads as key heads."""
    config = json.loads((Path(folder) / "config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["linear_num_value_heads"]
    writer = writer_for(path, folder, config["head_dim"])
    values = {key.removeprefix("qwen3_5_text."): each for key, each in writer.kv_data[0].items()}
    writer.kv_data[0].clear()
    for key, each in values.items():
        is_general = key.startswith(("general.", "tokenizer."))
        writer.kv_data[0][key if is_general else f"qwen35.{key}"] = each
    writer.kv_data[0]["general.architecture"].value = "qwen35"
    for key, number in {
        "block_count": layers + 1,
        "nextn_predict_layers": 1,
        "rope.dimension_count": config["head_dim"] // 4,
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.group_count": heads,
        "ssm.time_step_rank": heads,
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.inner_size": heads * config["linear_value_head_dim"],
    }.items():
        writer.kv_data[0][f"qwen35.{key}"] = gguf.GGUFValue(number, gguf.GGUFValueType.UINT32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, layers + 1)
    for key, tensor in load_file(Path(folder) / "model.safetensors").items():
        weights = tensor.float().squeeze()
        if "norm" in key and "linear_attn" not in key:
            weights = weights + 1
        if key.endswith("A_log"):
            weights = -weights.exp()
        if own := _GGUF_MODULES.get(key.removeprefix("mtp.").removesuffix(".weight")):
            name = f"blk.{layers}.{own}.weight"
        else:
            renamed = key.replace("mtp.layers.0", f"model.layers.{layers}")
            name = names.get_name(renamed.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        own = "F32" if weights.ndim == 1 or "conv" in key else kind(name)
        writer.add_tensor(name, blocks_of(weights.numpy(), own), raw_dtype=Type[own])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class ReferenceMtp:
    """The layer on a whole text at once, without any cache. transformers runs the decoder."""

    def __init__(self, folder, model=None):
        self.model = model or family_reference(folder)
        self.config = self.model.config.get_text_config()
        self.decoder = self.model.get_decoder()
        stored = load_file(Path(folder) / "model.safetensors")
        self.weights = {
            re.sub(r"^mtp\.(layers\.0\.)?|\.weight$", "", name): tensor
            for name, tensor in stored.items()
            if name.startswith("mtp.")
        }

    @torch.no_grad()
    def decode(self, tokens, **inputs):
        """Returns what the decoder is given and gives: embeddings, rotations, hidden states."""
        found = {}
        hooks = [
            self.decoder.layers[0].register_forward_pre_hook(
                lambda _, given: found.update(embeddings=given[0][0])
            ),
            self.decoder.rotary_emb.register_forward_hook(
                lambda *call: found.update(turns=torch.cat(call[-1]))
            ),
            self.decoder.norm.register_forward_hook(lambda *call: found.update(out=call[-1][0])),
        ]
        self.model(input_ids=torch.tensor([tokens]), use_cache=False, **inputs)
        for hook in hooks:
            hook.remove()
        return found["embeddings"], found["turns"], found["out"]

    @torch.no_grad()
    def logits(self, decoded, known, draft):
        """Returns the logits for each token of a draft that follows the first `known` tokens."""
        embeddings, turns, hidden = decoded
        embeddings = embeddings[:known]
        before = torch.cat([torch.zeros_like(hidden[:1]), hidden[: known - 1]])
        rows = []
        for token in draft:
            last = self._layer(embeddings, before, turns[:, : len(before)])[-1:]
            rows.append(self.model.get_output_embeddings()(last))
            before = torch.cat([before, last])
            embeddings = torch.cat([embeddings, self.decoder.embed_tokens.weight[token, None]])
        return torch.cat(rows)

    def assert_drafts(self, text, drafts, allowed=lambda known: slice(None), **inputs):
        """`drafts` pairs a number of known tokens with their draft. Near ties may go either way."""
        assert drafts
        decoded = self.decode(text, **inputs)
        for known, draft in drafts:
            logits = self.logits(decoded, known, draft)
            chosen, best = logits[range(len(draft)), draft], logits[:, allowed(known)].amax(1)
            torch.testing.assert_close(chosen, best, atol=1e-3, rtol=0)

    def _layer(self, embeddings, before, turns):
        halves = (
            self._norm(embeddings, "pre_fc_norm_embedding"),
            self._norm(before, "pre_fc_norm_hidden"),
        )
        x = torch.cat(halves, 1) @ self.weights["fc"].T
        x = x + self._attention(self._norm(x, "input_layernorm"), turns)
        x = x + self._feed_forward(self._norm(x, "post_attention_layernorm"))
        return self._norm(x, "norm")

    def _norm(self, x, name):
        size = (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt()
        return x / size * (1 + self.weights[name])

    def _attention(self, x, turns):
        (cos, sin), dim, rotary = turns, self.config.head_dim, turns.shape[-1]

        def heads(part, width):
            rows = x @ self.weights[f"self_attn.{part}_proj"].T
            return rows.unflatten(1, (-1, width)).transpose(0, 1)

        def rotated(each):
            turned = each[..., :rotary]
            swapped = torch.cat([-turned[..., rotary // 2 :], turned[..., : rotary // 2]], -1)
            return torch.cat([turned * cos + swapped * sin, each[..., rotary:]], -1)

        queries, gates = heads("q", 2 * dim).chunk(2, -1)
        queries = rotated(self._norm(queries, "self_attn.q_norm"))
        keys = rotated(self._norm(heads("k", dim), "self_attn.k_norm"))
        mixed = scaled_dot_product_attention(
            queries, keys, heads("v", dim), is_causal=True, enable_gqa=True
        )
        gated = (mixed * gates.sigmoid()).transpose(0, 1).flatten(1)
        return gated @ self.weights["self_attn.o_proj"].T

    def _feed_forward(self, x):
        def mlp(name):
            gate, up, down = (self.weights[f"{name}.{p}_proj"].T for p in ("gate", "up", "down"))
            return (silu(x @ gate) * (x @ up)) @ down

        if "mlp.gate" not in self.weights:
            return mlp("mlp")
        scores, chosen = (x @ self.weights["mlp.gate"].T).topk(self.config.num_experts_per_tok)
        shares = torch.zeros(len(x), self.config.num_experts).scatter(1, chosen, scores.softmax(1))
        routed = sum(share[:, None] * mlp(f"mlp.experts.{e}") for e, share in enumerate(shares.T))
        gate = (x @ self.weights["mlp.shared_expert_gate"].T).sigmoid()
        return routed + gate * mlp("mlp.shared_expert")


def load_drafting(model, **flags):
    """Loads a tiny model with the costs of a real one, since its own would rule drafts out."""
    with mock.patch.object(StepBytes, "mtp_cost", return_value=MtpCost(0.05, 0.05)):
        return load(model, **flags)


class ForcedAcceptance:
    """Lets a back end's MTP layer draft, and then makes each token the right one at some rate.

    `texts` has what each job writes without drafts, after its prompt. `drafts` collects the layer's
    own for each job, with the number of tokens before each.
    """

    def __init__(self, backend, rate=0.7):
        self.rate, self.texts, self.drafts = rate, {}, {}
        self._sequences, self._dice = backend.scheduler.sequences, random.Random(0)
        self._draft, backend.mtp.draft = backend.mtp.draft, self._forced

    def expect(self, jobs, replies):
        for job, reply in zip(jobs, replies, strict=True):
            self.texts[job], self.drafts[job] = [*job.prompt, *job.generated, *reply], []

    def _forced(self, spans):
        forced = {}
        for span, draft in self._draft(spans).items():
            job, known = self._sequences[span.sequence].job, span.start + 1
            self.drafts.setdefault(job, []).append((known, draft))
            right = [*self.texts.get(job, ())[known:], *draft][: len(draft)]
            forced[span] = [t if self._dice.random() < self.rate else abs(t - 1) for t in right]
        return forced
