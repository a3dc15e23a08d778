"""Real and tiny models that embed or classify, and sentence-transformers as the reference."""

import torch
import transformers
from tokenizers import processors

from tests.support.models import TINY_VOCABULARY, save_random, tiny_tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "The moon pulls on the sea, and so the tide comes in.",
    "Hi",
    "",
    "Naïve café prices: 3½ €, 好 🙂\n\tand a second line",
    " ".join(f"Sentence {n} goes on about nothing much." for n in range(70)),
]
_SIZES = {
    "vocab_size": TINY_VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 200,
    "initializer_range": 0.15,
    "pad_token_id": 1,
}
_OWN = {
    "distilbert": {"hidden_dim": 100, "intermediate_size": None},
    "modernbert": {"local_attention": 24}
    | dict.fromkeys(["bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"], 0),
    "qwen3": {"num_key_value_heads": 2, "head_dim": 12},
    "t5": {"d_ff": 100, "d_kv": 12},
}


def save_encoder(folder, model_type, *, labels=0, **overrides):
    """A classifier, if it has labels."""
    fields = _SIZES | _OWN.get(model_type, {}) | overrides | {"num_labels": labels or None}
    given = {name: value for name, value in fields.items() if value is not None}
    loader = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    save_random(folder, loader, transformers.AutoConfig.for_model(model_type, **given))

    tokenizer = tiny_tokenizer(chat_template=None)
    tokenizer.pad_token, tokenizer.model_max_length = "<|im_start|>", 150
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A <|im_end|>",
        pair="<|endoftext|> $A <|im_end|> $B:1 <|im_end|>:1",
        special_tokens=[("<|endoftext|>", 0), ("<|im_end|>", 2)],
    )
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (
        model_type in ("bert", "electra")
    )
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    return str(folder)


def reference_vectors(model, texts, **options):
    from sentence_transformers import SentenceTransformer

    loaded = SentenceTransformer(str(model), device="cpu")
    return loaded.encode(texts, batch_size=1, convert_to_tensor=True, **options)


@torch.no_grad()
def reference_logits(model, texts):
    """Of texts, or of pairs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(model).eval()
    columns = ([[each]] if isinstance(each, str) else [[part] for part in each] for each in texts)
    inputs = (tokenizer(*each, truncation=True, return_tensors="pt") for each in columns)
    return torch.cat([loaded(**each).logits for each in inputs])


def assert_within(actual, expected, limit=1e-4):
    torch.testing.assert_close(torch.tensor(actual), expected, rtol=0, atol=limit)


def by_label(labels):
    return [[one.score for one in sorted(found, key=lambda one: one.label)] for found in labels]
