"""Pictures, tiny models that see, and transformers with its own processor as the reference."""

import base64
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.models import TINY_SIZES, save_random, tiny_tokenizer

PARTS = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def picture(width, height, seed=0):
    """Blotches of colour, which differ from patch to patch at any scale."""
    noise = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def lettered(text, width, height):
    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).text((width // 20, height // 4), text, "black", font_size=height // 3)
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_url(image):
    return f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"


def on_the_wire(messages):
    """Messages whose content is a list of texts and Pillow images, as a worker takes them."""
    return _with_parts(messages, lambda i: {"type": "image_url", "image_url": {"url": as_url(i)}})


def asks(*content):
    return [{"role": "user", "content": list(content)}]


def _with_parts(messages, part_for):
    def part(each):
        return {"type": "text", "text": each} if isinstance(each, str) else part_for(each)

    return [
        m | {"content": list(map(part, m["content"]))} if isinstance(m["content"], list) else m
        for m in messages
    ]


def tokenizer_with(special, image_markup):
    """A byte a token, and these special ones. Its template writes `image_markup` for an image."""
    tokenizer = tiny_tokenizer(PARTS.replace("IMAGE", image_markup))
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    tokenizer.pad_token = "<|endoftext|>"
    return tokenizer


def save_idefics3(folder):
    """Returns the processor. Tiles have 32 pixels and 4 tokens, and a picture has up to 3 by 3."""
    places = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer = tokenizer_with(special + places, "<image>")
    tower = {"hidden_size": 40, "intermediate_size": 72, "num_hidden_layers": 2}
    tower |= {"num_attention_heads": 4, "image_size": 32, "patch_size": 8, "initializer_range": 0.1}
    text = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **TINY_SIZES}
    config = transformers.Idefics3Config(
        text_config=text | {"vocab_size": len(tokenizer)},
        vision_config=tower,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    save_random(folder, transformers.AutoModelForImageTextToText, config)
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    processor = transformers.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)
    processor.save_pretrained(folder)
    return processor


def reference_model(name):
    loader = transformers.AutoModelForImageTextToText
    return loader.from_pretrained(name, dtype=torch.float32).eval()


def expected(model, processor, messages, count, **settings):
    """The prompt's ids, and `count` greedy tokens with their log-probabilities."""
    found = []
    parts = _with_parts(messages, lambda image: found.append(image) or {"type": "image"})
    text = processor.apply_chat_template(parts, add_generation_prompt=True, tokenize=False)
    images = {"images": [found]} if found else {}
    inputs = processor(
        text=[text], add_special_tokens=False, return_tensors="pt", **images, **settings
    )
    options = {"do_sample": False, "eos_token_id": [-1], "pad_token_id": 0, "output_logits": True}
    output = model.generate(**inputs, max_new_tokens=count, return_dict_in_generate=True, **options)
    prompt = inputs["input_ids"][0].tolist()
    tokens = output.sequences[0, len(prompt) :].tolist()
    logprobs = [
        row[0].log_softmax(0)[t].item() for row, t in zip(output.logits, tokens, strict=True)
    ]
    return prompt, tokens, logprobs


def greedy(messages, count, **fields):
    """A request whose reply has each token with its log-probability."""
    fields = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": count} | fields
    return {"messages": on_the_wire(messages), **fields}


def assert_like_transformers(bus, model, processor, conversations, count=6, tolerance=1e-3):
    """Sends all the conversations at once, so that they share batches. Returns the replies."""
    replies = bus.ask_all([greedy(messages, count) for messages in conversations])
    for messages, reply in zip(conversations, replies, strict=True):
        assert "error" not in reply, reply
        prompt, tokens, logprobs = expected(model, processor, messages, count)
        assert bus.ask(op="tokenize", messages=on_the_wire(messages))["tokens"] == prompt
        assert [each["id"] for each in reply["logprobs"]] == tokens
        found = [each["logprob"] for each in reply["logprobs"]]
        assert found == pytest.approx(logprobs, abs=tolerance)
    return replies
