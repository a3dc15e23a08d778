from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers

from llmbus.backends.choose import load_model
from llmbus.engine.jobs import Sampling
from llmbus.execution.gpu_sampling import NO_TOKEN
from llmbus.execution.penalties import Penalties
from llmbus.execution.sampling import _uniforms, sample_tokens
from tests.support.models import reference, tiny_tokenizer
from tests.support.workers import checked

DRAWS = 4000


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.2}, {"top_k": 40, "top_p": 0.75, "min_p": 0.01}],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_defines(options):
    logits = 4 * torch.randn(1, 16384, generator=torch.Generator().manual_seed(0))
    warped = logits / 0.7
    warpers = {"top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name, value in options.items():
        warped = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, warped)
    expected = warped.softmax(1)[0]

    sampling, counts = Sampling(temperature=0.7, **options), Counter()
    for first in range(0, DRAWS, 200):
        positions = range(first, first + 200)
        counts.update(sample_tokens(logits.repeat(200, 1), [sampling] * 200, positions).tolist())
    assert all(expected[token] > 0 for token in counts)
    for token in expected.topk(10).indices.tolist():
        assert counts[token] / DRAWS == pytest.approx(float(expected[token]), abs=0.03)


@pytest.mark.parametrize("spread", [0.01, 0.7, 4])
@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.95, 1])
def test_a_draw_over_a_large_vocabulary_is_that_of_a_plain_sort(spread, top_p):
    logits = spread * torch.randn(1, 100_003, generator=torch.Generator().manual_seed(0))
    logits[0, ::7] = -torch.inf
    weights = transformers.TopPLogitsWarper(top_p)(None, logits.double()).softmax(1)[0]
    running = weights.cumsum(0)
    for position in range(20):
        [token] = sample_tokens(logits, [Sampling(temperature=1, top_p=top_p, seed=5)], [position])
        [share] = _uniforms([5], [position])
        assert weights[token] > 0
        assert running[token] - weights[token] - 1e-4 < share < running[token] + 1e-4


def test_presence_and_frequency_count_the_output_and_not_the_prompt():
    row = torch.zeros(4)
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 2.0})
    Penalties(sampling, prompt_length=1).apply(row, tokens=[0, 1, 2, 2])
    assert row.tolist() == [0, -0.75, -1, 2]


def test_an_encoders_input_is_not_penalised_as_repetition():
    row = torch.ones(3)
    Penalties(Sampling(repetition_penalty=2, repetition_in_prompt=False), 1).apply(row, [0, 1])
    assert row.tolist() == [1, 0.5, 1]


def test_penalties_count_each_token_once_and_a_draft_only_for_its_own_row():
    penalties, tokens = Penalties(Sampling(frequency_penalty=1, repetition_penalty=2), 1), [0, 1]
    for new, drafted, wanted in [
        ([], (1, 2), [4, 2, 3, 8]),
        ([3], (), [4, 3, 8, 3]),
        ([3, 0], (), [3, 3, 8, 2]),
    ]:
        tokens += new
        penalties.apply(row := torch.full([4], 8.0), tokens, drafted)
        assert row.tolist() == wanted


def test_a_row_of_nans_fails_alone():
    logits = torch.tensor([[0.0, torch.nan], [0.0, 1.0], [-torch.inf, -torch.inf]])
    assert sample_tokens(logits, [Sampling()] * 3, [0] * 3).tolist() == [NO_TOKEN, 1, NO_TOKEN]


def test_repetition_penalty_equals_transformers(babbler, tiny):
    prompt = list(range(40, 70))
    options = {"repetition_penalty": 1.7, "max_new_tokens": 24}
    expected = reference(tiny).generate(torch.tensor([prompt]), do_sample=False, **options)
    reply = babbler.ask(prompt=prompt, temperature=0, logprobs=0, **options)
    assert [token["id"] for token in reply["logprobs"]] == expected[0, 30:].tolist()


def test_a_seed_gives_the_same_text_alone_and_in_any_company(smol):
    request = {"text": "Tell me a story.", "temperature": 0.9, "top_p": 1, "max_tokens": 14}
    alone = smol.ask(seed=7, **request)["text"]
    crowd = smol.ask_all([request, request | {"seed": 7}, request, request | {"seed": 7}, request])
    texts = [reply["text"] for reply in crowd]
    assert texts[1::2] == [alone, alone]
    assert len(set(texts[::2])) == 3


def test_bad_bias_keys_fail_alone(babbler):
    stream = babbler.submit(text="a", stream=True, ignore_eos=True, max_tokens=300)
    for reply in babbler.ask_all(
        {"text": "a", "logit_bias": {k: 1}} for k in ("9999999", "-1", "cat")
    ):
        assert "is not a token id from 0 to 258" in reply["error"]["message"]
    assert checked(list(babbler.follow(stream)))[1]["usage"]["completion_tokens"] == 300
    [token] = tiny_tokenizer().encode("z")
    assert babbler.ask(text="a", logit_bias={token: 100}, max_tokens=3)["text"] == "zzz"


def test_n_samples_differ_share_the_prompt_and_stream_by_index(babbler):
    request = {"text": "x" * 100, "n": 3, "seed": 5, "regex": "[a-z]{12}"}
    *chunks, reply = babbler.follow(babbler.submit(stream=True, **request))
    texts = [output["text"] for output in reply["outputs"]]
    assert ["".join(c["delta"] for c in chunks if c["index"] == i) for i in range(3)] == texts
    assert len(set(texts)) == 3 and reply["usage"]["completion_tokens"] == 36
    assert reply["text"] == texts[0] == babbler.ask(**request | {"n": 1})["text"]


@pytest.mark.parametrize(
    "constraint",
    [
        {},
        pytest.param(
            {"json_schema": {"type": "string", "minLength": 999}}, marks=pytest.mark.extended
        ),
    ],
)
def test_an_urgent_request_interrupts_a_stream_and_changes_nothing(start, tiny_flags, constraint):
    bus = start(*tiny_flags, "--max-batch", 1, load=load_model)
    request = {"text": "a", "seed": 3, "temperature": 1, "ignore_eos": True, "max_tokens": 900}
    expected = bus.ask(**request, **constraint)["text"]
    bus.publish({"id": "long", "stream": True} | request | constraint)
    events = [bus.receive()]
    bus.publish({"id": "urgent", "text": "b", "priority": 1, "max_tokens": 5})
    events += bus.receive_all(2)
    assert events[-1]["id"] == "long"
    assert checked([event for event in events if event["id"] == "long"])[1]["text"] == expected


@pytest.mark.extended
def test_with_a_time_slice_a_short_request_overtakes_a_full_batch(start, tiny_flags):
    bus = start(*tiny_flags, "--max-batch", 2, "--time-slice", 0.02, load=load_model)
    request = {"text": "a", "seed": 3, "temperature": 1, "ignore_eos": True, "max_tokens": 2000}
    for name in "abc":
        bus.publish(request | {"id": name})
    bus.publish({"id": "short", "text": "b", "max_tokens": 3})
    short, *long = bus.receive_all(4)
    assert short["id"] == "short"
    assert {reply["text"] for reply in long} == {bus.ask(request)["text"]}


def only_even_ids(tokens, logits):
    if tokens[0] == 99:
        raise ValueError("not this one")
    logits[1::2] = -torch.inf


def test_an_operators_logits_processor(start, tiny_flags):
    name = "tests.decoding.test_sampling:only_even_ids"
    bus = start(*tiny_flags, "--logits-processors", name, load=load_model)
    request = {"temperature": 5, "logprobs": 0, "ignore_eos": True, "max_tokens": 30}
    failed, reply = bus.ask_all([request | {"prompt": [99]}, request | {"prompt": [98]}])
    assert "not this one" in failed["error"]["message"]
    assert [token["id"] % 2 for token in reply["logprobs"]] == [0] * 30


def test_suppressed_tokens_are_never_sampled(start, tiny_flags, babbler):
    requests = [{"temperature": 0}, {"temperature": 1, "seed": 1}, {"num_beams": 2}]
    requests = [{"prompt": "abc", "max_tokens": 12, "regex": "[a-z]{12}"} | r for r in requests]
    usual = set("".join(reply["text"][:3] for reply in babbler.ask_all(requests)))
    ids = frozenset(tiny_tokenizer().encode("".join(usual)))
    bus = start(*tiny_flags, load=lambda flags: replace(load_model(flags), suppressed_ids=ids))
    requests += [requests[0] | {"logit_bias": dict.fromkeys(ids, 100)}]
    for reply in bus.ask_all(requests):
        assert len(reply["text"]) == 12 and not usual & set(reply["text"])


def test_only_requests_with_one_cache_salt_share_a_prefix(babbler):
    request = {"prompt": "A secret of forty-eight tokens, give or take one", "max_tokens": 1}

    def cached(salt):
        return babbler.ask(cache_salt=salt, **request)["usage"]["cached_tokens"]

    assert [cached(salt) for salt in ("ann", "bob", None)] == [0, 0, 0]
    assert [cached(salt) for salt in ("ann", "bob", None)] == [32, 32, 32]
