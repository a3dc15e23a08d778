"""`--message-format plain`, as the clients of the original's sibling images use it."""

import io
import json
import logging

import pytest
from PIL import Image

from llmbus.backends.choose import load_model
from llmbus.protocol import StartupError
from tests.support.scripted import counted
from tests.support.workers import PATIENCE, encode

PLAIN = "--message-format", "plain"


def exchange(bus, *messages):
    """Publishes the messages at once, and returns the bytes of as many replies."""
    with bus.redis.pubsub() as listener:
        listener.subscribe(bus.channel_out)
        listener.get_message(timeout=PATIENCE)
        for message in messages:
            bus.redis.publish(bus.channel_in, encode(message))
        return [listener.get_message(timeout=PATIENCE)["data"] for _ in messages]


def picture(colour, size=64, kind="PNG"):
    Image.new("RGB", (size, size), colour).save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_every_message_gets_bare_text_in_order(start, caplog):
    bus = start(*PLAIN)
    cases = [
        ({"prompt": "slow 20"}, counted(20)),
        (b"not JSON", ""),
        ({"text": "say h\u00e9"}, "h\u00e9"),
        ({"prompt": "RESET"}, "RESET"),
        ({"prompt": "say kept", "id": "a", "stream": True, "reply_to": "elsewhere"}, "kept"),
        ({"prompt": "say cut short", "max_new_tokens": 3}, "cut"),
        ({"prompt": "say %PDF-1.7"}, "%PDF-1.7"),
        (b'\xef\xbb\xbf{"Prompt": "say saved"}\r\n', "saved"),
        ({"promt": "Hi"}, ""),
        ({"prompt": "Hi", "temperature": -1, "id": "b"}, ""),
        (picture("red"), ""),
        ({"prompt": "x" * 20_000}, ""),
    ]
    with caplog.at_level(logging.WARNING):
        replies = exchange(bus, *(message for message, _ in cases))
    assert [reply.decode() for reply in replies] == [wanted for _, wanted in cases]
    causes = " ".join(getattr(record, "facts", {}).get("cause", "") for record in caplog.records)
    for cause in "not JSON", '{"prompt"', "temperature", "--image-prompt", "the context holds":
        assert cause in causes
    assert bus.ask_all([{"text": "say queued"}])[0]["text"] == "queued"  # The queue keeps JSON.


def test_an_image_prompt_needs_a_model_that_sees(start):
    with pytest.raises(StartupError, match="--image-prompt needs a model that sees"):
        start(*PLAIN, "--image-prompt", "What is this?").publish({})


@pytest.mark.extended
def test_a_classifier_answers_with_its_best_label(start):
    bus = start(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", *PLAIN, load=load_model
    )
    good, bad = map(json.loads, exchange(bus, {"text": "A lovely film."}, {"text": "Awful."}))
    assert good == {"label": "POSITIVE", "score": pytest.approx(1, abs=0.01)}
    assert bad["label"] == "NEGATIVE"


@pytest.mark.extended
def test_an_images_bytes_are_asked_the_image_prompt(start):
    flags = "--image-prompt", "What colour is this?", "--max-image-tokens", 64, "--temperature", 0
    bus = start("HuggingFaceTB/SmolVLM-256M-Instruct", *PLAIN, *flags, load=load_model)
    large = picture("blue", 1400, "BMP")  # This is over the limit on a message of JSON.
    red, damaged, blue = exchange(bus, picture("red"), picture("red")[:40], large)
    assert b"red" in red.lower() and damaged == b"" and b"blue" in blue.lower()
