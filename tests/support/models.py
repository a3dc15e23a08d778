"""Real and tiny models, and plain transformers as the reference."""

import os
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from llmbus.backends.choose import load_model
from llmbus.engine.jobs import Job
from llmbus.settings import Settings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = os.environ.get("LLMBUS_TEST_DEVICE", "cpu")  # `make test-gpu` sets cuda
TINY_VOCABULARY = 259
TINY_SIZES = {
    "vocab_size": TINY_VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_tokenizer(chat_template=CHATML):
    """A byte a token, after <|endoftext|>, <|im_start|> and <|im_end|> (the EOS)."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {
        t: i for i, t in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=chat_template
    )


def save_tiny(folder, model_type="llama", **overrides):
    """An override of `...` leaves that size out."""
    sizes = {key: value for key, value in (TINY_SIZES | overrides).items() if value is not ...}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    return save_random(folder, transformers.AutoModelForCausalLM, config)


def save_random(folder, loader, config):
    """Its norms, biases and scales are random too, so that a mix-up shows."""
    torch.manual_seed(0)
    model = loader.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.add_(0.1 * torch.randn_like(tensor))
        if name.endswith("A_log"):  # or a recurrent state would forget all within a token or two
            tensor.sub_(5)
        if name.endswith("_proj_bias"):  # Some of gpt-oss's gates then reach their limit.
            tensor.normal_(std=3 if "gate_up" in name else 0.1)
        if name.endswith("mixer.gate.weight"):  # Nemotron's router may start at zero.
            tensor.normal_(std=0.15)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@cache
def reference(name, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()


def reference_greedy(model, prompt, count):
    """`count` tokens, whatever the EOS."""
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": [-1], "pad_token_id": 0}
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def reference_logprobs(model, tokens):
    """Of each token but the first."""
    ids = torch.tensor([tokens])
    return model(input_ids=ids).logits[0, :-1].float().log_softmax(1).gather(1, ids.T[1:])[:, 0]


def load(name, **settings):
    usual = {"torch_dtype": "fp32", "device": DEVICE}
    usual["weight_cache"] = os.environ.get("LLMBUS_WEIGHT_CACHE")
    return load_model(Settings(model=str(name), **usual | settings))


def run_jobs(backend, jobs):
    """Each job's outputs, when all are added at once."""
    outputs = {job: [] for job in jobs}
    for job in jobs:
        backend.add(job)
    while not all(found and found[-1].last for found in outputs.values()):
        for output in backend.step():
            assert output.error is None, output.error
            outputs[output.job].append(output)
    return list(outputs.values())


def generate(backend, jobs):
    return [[t for out in outputs for t in out.tokens] for outputs in run_jobs(backend, jobs)]


def logprobs(backend, tokens, **fields):
    """Of each token but the first."""
    [outputs] = run_jobs(backend, [Job(tokens, 0, score_from=1, **fields)])
    return torch.tensor([score.logprob for output in outputs for score in output.scores])
