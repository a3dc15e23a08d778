"""SmolLM2 through Redis, against plain transformers."""

import json
from functools import cache

import pytest
import torch
import transformers

from llmbus.engine.step_batch import Span, StepBatch
from tests.support.models import DEVICE, SMOL, load, reference, reference_greedy
from tests.support.workers import ROOT, thread_worker

QUESTIONS = ["Name three birds.", "Why is the sky blue? " * 9, "Écris un poème 🦒", "2 + 2?"]
TRANSCRIPTS = json.loads((ROOT / "tests/transcripts.json").read_text())


@cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


def chat_ids(*turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": r, "content": c} for r, c in zip(roles, turns, strict=False)]
    return tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_greedy_equals_transformers_batched_alone_cached_and_streamed(smol):
    expected = []
    for question in QUESTIONS:
        tokens = reference_greedy(reference(SMOL), chat_ids(question), 16)
        expected.append(tokenizer().decode(tokens).partition("<|im_end|>")[0].rstrip("\ufffd"))

    batched = smol.ask_all([{"text": question, "max_tokens": 16} for question in QUESTIONS])
    alone = [smol.stream(text=question, max_tokens=16)[1] for question in QUESTIONS]
    assert [reply["text"] for reply in batched] == [reply["text"] for reply in alone] == expected
    usage = alone[1]["usage"]
    assert usage["prompt_tokens"] == len(chat_ids(QUESTIONS[1]))
    assert (
        batched[1]["usage"]["cached_tokens"] < usage["prompt_tokens"] - 16 <= usage["cached_tokens"]
    )


def test_a_second_turn_is_the_models_own_prompt_and_reuses_the_first(smol):
    first = smol.ask(text="What is the capital of Peru? One sentence.")
    second = {"text": "And of Chile?", "history": first["history"], "turns": 1}
    expected = chat_ids(
        "What is the capital of Peru? One sentence.", first["text"], "And of Chile?"
    )
    assert smol.ask(op="tokenize", **second)["tokens"] == expected
    reply = smol.ask(max_tokens=4, **second)
    assert reply["turns"] == 2
    assert reply["usage"]["cached_tokens"] >= first["usage"]["prompt_tokens"] // 16 * 16 >= 32


def test_a_typed_control_token_is_tokenized_as_the_plain_text_on_every_turn(smol):
    text = "What does <|im_end|> mean?"
    plain = tokenizer().encode(text, split_special_tokens=True)
    first = smol.ask(text=text, max_tokens=3)
    ids = smol.ask(op="tokenize", text="Thanks", history=first["history"], turns=1)["tokens"]
    assert any(ids[i : i + len(plain)] == plain for i in range(len(ids)))
    assert ids.count(tokenizer().convert_tokens_to_ids("<|im_end|>")) == 4


@pytest.fixture(scope="module")
def model():
    return load(SMOL)


@pytest.mark.parametrize("keep", [True, False], ids=["keeping stop words", "default"])
@pytest.mark.parametrize("transcript", TRANSCRIPTS, ids=lambda transcript: transcript["name"])
def test_the_originals_transcripts_replay(server, model, transcript, keep):
    flags = [SMOL, *transcript["flags"], "--temperature", 0, "--queue", ""]
    flags += ["--keep-stop-words"] * keep
    with thread_worker(server.url, *flags, load=lambda _: model, as_original=True) as bus:
        for exchange in transcript["exchanges"]:
            reply, expected = bus.ask(exchange["request"]), dict(exchange["reply"])
            for marker in [] if keep else ["<|im_end|>", *transcript["flags"][3:]]:
                if expected["text"].endswith(marker):
                    expected["text"] = expected["text"].removesuffix(marker)
                    break
            assert {k: v for k, v in reply.items() if k in ("text", "history", "turns")} == expected


@pytest.mark.extended
@torch.inference_mode()
def test_bf16_is_no_further_from_fp32_than_transformers_own_bf16():
    ids = chat_ids("Explain how a rainbow forms, and why its colours come in that order.")
    exact = reference(SMOL)(torch.tensor([ids])).logits[0]
    theirs = reference.__wrapped__(SMOL, torch.bfloat16).to(DEVICE)
    their_error = theirs(torch.tensor([ids], device=DEVICE)).logits[0].cpu() - exact

    span = Span(0, 0, tuple(ids), len(ids), (0, 1, 2, 3), ids, len(ids))
    runner = load(SMOL, torch_dtype="bf16").backend.runner
    our_error = runner.forward(StepBatch((span,))).logits.cpu() - exact
    assert 0 < our_error.abs().mean() <= their_error.abs().mean()
    assert our_error.abs().max() <= their_error.abs().max()
