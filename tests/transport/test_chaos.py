import pytest

from benchmarks import chaos, rollout


@pytest.mark.extended
@pytest.mark.parametrize("flags", ["--requests 200 --faults 8", "--requests 60 --faults 4 --up"])
def test_a_short_chaos_run(flags):
    assert chaos.main(flags.split()) == 0


@pytest.mark.extended
def test_a_short_rollout():
    assert rollout.main(["--requests", "40"]) == 0


CHUNKS = [{"delta": "a", "seq": 0}, {"delta": "b", "seq": 1}]
FINAL = {"text": "ab", "finish_reason": "stop"}


@pytest.mark.parametrize(
    "events",
    [[], CHUNKS, [*CHUNKS, FINAL, FINAL], [CHUNKS[1], FINAL], [CHUNKS[0], *CHUNKS, FINAL], [FINAL]],
)
def test_the_check_notices_a_lost_or_repeated_event(events):
    assert chaos.verdict([*CHUNKS, FINAL], "ab") == "right" != chaos.verdict(events, "ab")
