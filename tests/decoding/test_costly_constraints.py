"""A constraint that is slow to compile or to follow costs its own request alone."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import transformers
from llguidance import LLMatcher

from llmbus.engine.jobs import Job
from llmbus.grammars import compiling, masks, matcher
from llmbus.grammars.masks import GrammarCompiler
from llmbus.grammars.trial_process import to_grammar
from llmbus.model_files.tokenizer.from_transformers import HfTokenizer
from llmbus.tools import processes
from tests.decoding.test_constraints import SCHEMAS
from tests.support.actors import Says, acting, tokenizer_for
from tests.support.models import CHATML, SMOL, load
from tests.support.servers import wait_until
from tests.support.workers import PATIENCE

HUGE = "(?i)" + r"[\w\W]" * 25_000  # takes minutes to compile
AMBIGUOUS = "start: a\na: a a | a a a | /./"
# After its first letter, it forces 8**8 * 10,000 more.
DOUBLING = "start: /[xy]/ r0\nr8: /a{10000}/\n" + "".join(
    f"r{i}:{f' r{i + 1}' * 8}\n" for i in range(8)
)


def actor():
    return acting(Says("yes"), tokenizer_for(CHATML))


@pytest.fixture
def spawned(monkeypatch):
    """The processes that workers start."""
    found, spawn = [], processes.ProcessPool._spawn

    async def recorded(self):
        found.append(await spawn(self))
        return found[-1]

    monkeypatch.setattr(processes.ProcessPool, "_spawn", recorded)
    return found


def alive(spawned):
    return [process for process in spawned if process.returncode is None]


def test_huge_regexes_hold_up_no_other_and_end_with_their_requests(start, spawned, monkeypatch):
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 3600)
    bus = start(load=actor())
    assert bus.ask(text="x", regex="yes|no")["text"] == "yes"
    names = [bus.submit(text="x", regex=HUGE + end, id=end) for end in "ab"]
    wait_until(lambda: len(spawned) == 3 and len(alive(spawned)) == 1, PATIENCE)
    [trial] = alive(spawned)
    for pattern in "yes|no", "yes|never":  # one that is kept, and a new one
        assert bus.ask(text="x", regex=pattern)["text"] == "yes"
    assert os.getsid(trial.pid) == os.getsid(0)  # or Linux would ignore its low priority
    assert trial.returncode is None and not any(map(bus.stored, names))
    for name in reversed(names):
        bus.submit(op="cancel", id=name)
        assert bus.result(name)["finish_reason"] == "cancelled"
    wait_until(lambda: trial.returncode is not None, PATIENCE)


def test_a_compilation_is_killed_at_its_limit_and_not_tried_again(start, spawned, monkeypatch):
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 0.05)
    bus = start(load=actor())
    for reply in [*bus.ask_all([{"text": "x", "regex": HUGE}] * 2), bus.ask(text="x", regex=HUGE)]:
        assert reply["error"]["code"] == "too_large" and "simplify" in reply["error"]["message"]
    assert len(spawned) == 2 and not alive(spawned)


def test_a_process_that_does_not_start_is_no_verdict_on_the_constraint(start, monkeypatch):
    bus = start(load=actor())
    with monkeypatch.context() as patch:
        patch.setattr(processes, "_START_SECONDS", 0)
        assert bus.ask(text="x", regex="yes")["error"]["code"] == "overloaded"
    assert bus.ask(text="x", regex="yes")["text"] == "yes"


def test_preparing_the_vocabulary_counts_against_no_limit(start, monkeypatch):
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 0.05)
    monkeypatch.setattr(masks, "MASK_SECONDS", 0.05)
    tokenizer = HfTokenizer(tokenizer_for(CHATML))
    began, may_end = threading.Event(), threading.Event()

    def prepare():
        began.set()
        may_end.wait(PATIENCE)
        sum(range(20_000_000))  # more processor time than any of the limits
        return tokenizer.for_constraints()

    bus = start(load=lambda settings: replace(actor()(settings), compile=GrammarCompiler(prepare)))
    first = bus.submit(text="x", regex="yes|no")
    assert began.wait(PATIENCE) and bus.ask(text="x")["text"] == "yes"
    may_end.set()
    assert bus.result(first)["text"] == "yes"


def test_the_size_of_a_constraint_at_its_edge(babbler):
    def error(grammar):
        return babbler.ask(text="x", grammar=grammar, max_tokens=1).get("error", {}).get("code")

    lark = "start: /a/ //".ljust((256 << 10) - len('""'), "x")
    assert (error(lark), error(lark + "x")) == (None, "too_large")
    gbnf = 'root ::= "a"\n' + "".join(f'r{i} ::= "a"\n' for i in range(499))
    assert (error(gbnf), error(gbnf + 'last ::= "a"')) == (None, "too_large")


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny)


def ambiguous_job(model, **fields):
    return Job([5, 6], 4, constraint=model.compile("grammar", AMBIGUOUS), **fields)


def run_until_last(backend, job):
    outputs = []
    while not any(output.job is job and output.last for output in outputs):
        outputs += backend.step()
    return outputs


@pytest.mark.parametrize("generated", [[], [70, 71]])
def test_a_slow_mask_is_made_beside_the_model_and_changes_no_token(model, monkeypatch, generated):
    backend = model.backend
    monkeypatch.setattr(masks, "_SLOW", 3600)
    backend.add(usual := ambiguous_job(model, generated=generated))
    expected = [token for output in run_until_last(backend, usual) for token in output.tokens]

    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(masks, "_SLOW", -1e-9)
        monkeypatch.setattr(masks, "_MASK_POOLS", (pool, pool))
        slow, neighbour = ambiguous_job(model, generated=generated), Job([7, 8], 20)
        slow.constraint.cost, may_go_on = 1, threading.Event()
        pool.submit(may_go_on.wait, PATIENCE)
        backend.add(slow)
        backend.add(neighbour)
        meanwhile = run_until_last(backend, neighbour)
        may_go_on.set()
        assert {output.job for output in meanwhile} == {neighbour}
        assert [t for output in run_until_last(backend, slow) for t in output.tokens] == expected


def test_a_mask_over_its_limit_fails_its_own_job(model, monkeypatch):
    monkeypatch.setattr(masks, "MASK_SECONDS", -1)
    failing, neighbour = ambiguous_job(model), Job([7, 8], 5)
    model.backend.add(failing)
    model.backend.add(neighbour)
    outputs = run_until_last(model.backend, neighbour)
    [error] = [output.error for output in outputs if output.error]
    assert error.code == "too_large" and "less ambiguous" in error.message
    assert outputs[-1].finish == "length"


@pytest.mark.parametrize(
    ("fields", "beginning"),
    [
        ({"grammar": DOUBLING}, "aaa"),
        ({"grammar": DOUBLING + '%llguidance {"no_forcing": false}'}, "aaa"),
        ({"regex": "[xy]a{1000000000}"}, "aaa"),
        (
            {"json_schema": {"items": {"const": "a" * 9999}, "minItems": 10**6, "type": "array"}},
            '"aa',
        ),
    ],
    ids=["rules", "rules with options", "regex", "schema"],
)
def test_a_constraint_that_forces_gigabytes_is_followed_token_by_token(babbler, fields, beginning):
    reply = babbler.ask(text="x", max_tokens=4, **fields)
    assert (reply["text"][1:], reply["finish_reason"]) == (beginning, "length")


def test_the_longest_stretch_that_is_forced(model):
    def forced(length):
        grammar = model.compile("regex", to_grammar("regex", f"a{{{length}}}[xy]"))
        cursor = grammar.follow([], [2])
        cursor.forbidden(model.tokenizer.size)
        return len(cursor._next_tokens().result().forced)

    assert (forced(matcher.MAX_FORCED_TOKENS), forced(matcher.MAX_FORCED_TOKENS + 1)) == (512, 0)


@pytest.mark.extended
def test_masks_and_forced_tokens_are_llguidances_own(monkeypatch):
    monkeypatch.setattr(masks, "_SLOW", 3600)
    tokenizer = HfTokenizer(transformers.AutoTokenizer.from_pretrained(SMOL))
    compiler, chance, width = (
        GrammarCompiler(tokenizer.for_constraints),
        random.Random(0),
        tokenizer.size,
    )
    cases = [("json_schema", schema) for schema in [*SCHEMAS, {}, {"type": "number"}]]
    cases += [("regex", r"\d\d is the end"), ("regex", "positive|possible|鱻 🦒")]
    cases += [("grammar", 'start: "I say " /[a-z]{2,5}/ <|im_start|> "and then" // no more')]
    for kind, value in cases * 3:
        source = to_grammar(kind, value)
        ours = compiler(kind, source).follow([], tokenizer.eos_ids)
        theirs = LLMatcher(compiler._tokenizer, source)
        for _ in range(30):
            assert ours.forced() == theirs.compute_ff_tokens()
            bits = np.frombuffer(theirs.compute_bitmask(), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(bits, count=width, bitorder="little"))
            assert np.array_equal(np.flatnonzero(~ours.forbidden(width)), allowed)
            if (token := int(chance.choice(allowed))) in tokenizer.eos_ids:
                break
            ours.advance(token)
            theirs.consume_token(token)
            assert ours.complete == theirs.is_stopped()
