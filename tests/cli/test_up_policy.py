"""Which models `llmbus up` loads and unloads, on a simulated clock."""

import random

import pytest

from llmbus.supervisor.policy import Residence, decide


def ready(needs, used_at, **more):
    return Residence(needs, phase="ready", used_at=used_at, **more)


def test_the_model_unused_longest_makes_way_and_no_other():
    old, recent, wanted = ready(4, 10), ready(4, 20), Residence(4, wanted_since=30)
    assert decide([recent, old, wanted], 10, 300, now=30) == ([], [], [old])
    old.phase = "stopping"
    assert decide([recent, old, wanted], 10, 300, now=31) == ([], [], [])
    old.phase = "unloaded"
    assert decide([recent, old, wanted], 10, 300, now=32) == ([wanted], [], [])


def test_a_busy_model_has_its_turn_first():
    busy, wanted = ready(8, 12, is_busy=True, ready_at=10), Residence(8, wanted_since=11)
    assert decide([busy, wanted], 10, 300, now=29).make_way == []
    assert decide([busy, wanted], 10, 300, now=30).make_way == [busy]


def test_only_an_idle_model_expires_and_none_with_a_keep_alive_of_0():
    idle, busy = ready(1, 0), ready(1, 0, is_busy=True)
    assert decide([idle, busy], 10, 300, now=299).unload == []
    assert decide([idle, busy], 10, 300, now=300).unload == [idle]
    assert decide([idle, busy], 10, 0, now=1e9).unload == []


def test_a_cache_that_grows_pushes_out_another_model_but_never_the_last():
    old, grown = ready(4, 10), ready(4, 20, takes=11)
    assert decide([old, grown], 10, 0, now=30).make_way == [old]
    assert decide([grown], 10, 0, now=30).make_way == []


@pytest.mark.parametrize("seed", range(20))
def test_under_endless_load_memory_holds_and_no_model_starves(seed):
    chance, memory = random.Random(seed), 10
    models = [Residence(chance.randint(1, 12), wanted_since=0) for _ in range(6)]
    changes_at = {}
    for now in range(1, 2000):
        for model in [each for each, when in changes_at.items() if when == now]:
            if model.phase == "loading":
                model.phase, model.ready_at, model.is_busy = "ready", now, True
            else:
                model.phase, model.wanted_since = "unloaded", now
        for model in models:
            model.used_at = now if model.phase == "ready" else model.used_at
        load, _, make_way = decide(models, memory, 300, now)
        for model in load:
            model.phase, model.started_at, model.wanted_since = "loading", now, None
        for model in make_way:
            model.phase = "stopping"
        changes_at |= {model: now + chance.randint(1, 5) for model in [*load, *make_way]}
        present = [each.needs for each in models if each.phase != "unloaded"]
        assert len(present) <= 1 or sum(present) <= memory
        # Each of the others may load, have its turn and stop, once.
        assert all(now - each.wanted_since <= 5 * 21 for each in models if each.wanted_since)
        assert now < 200 or all(each.ready_at for each in models)
