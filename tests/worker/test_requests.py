"""What a request's fields do, over pub/sub."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.scripted import END, START, ByteTokenizer, counted, scripted
from tests.support.servers import wait_until
from tests.support.workers import ROOT, Bus, ProcessWorker, checked

NO_QUEUE = ("--queue", "")


def stream(bus, **fields):
    bus.publish({"id": "s", "stream": True} | fields)
    return checked(bus.receive_all())


def test_replies_without_an_id_leave_in_arrival_order_and_others_do_not_wait(start):
    bus = start(*NO_QUEUE)
    for message in [{"text": "slow 60"}, b"broken", {"text": "say b"}, {"text": "say c", "id": 7}]:
        bus.publish(message)
    replies = bus.receive_all(4)
    assert [reply["text"] for reply in replies] == ["c", counted(60), "", "b"]
    assert replies[0]["id"] == 7


def test_id_metadata_usage_and_reply_to(start):
    bus = start(*NO_QUEUE, "--served-model-name", "ours")
    reply = bus.ask(prompt="x", id="a", metadata={"k": [1, None]}, reply_to=f"{bus.channel_out}:me")
    assert bus.last_channel == f"{bus.channel_out}:me"
    assert reply == {
        "id": "a",
        "model": "ours",
        "text": "x",
        "metadata": {"k": [1, None]},
        "finish_reason": "stop",
        "usage": {"prompt_tokens": 1, "completion_tokens": 2, "cached_tokens": 0},
    }
    assert "reply_to must begin" in bus.ask(text="a", reply_to="elsewhere")["error"]["message"]
    assert bus.last_channel == bus.channel_out
    assert "stream needs an id" in bus.ask(text="a", stream=True)["error"]["message"]


@pytest.mark.parametrize(
    ("said", "stop", "expected"),
    [
        ("red green blue pink", "green blue", "red "),
        ("red green blue pink", "pink elephant", "red green blue pink"),
        ("the morning train", ["zzz", "ning tr"], "the mor"),
        ("one\n\ntwo", "\n\n", "one"),
        ("ok 🦒 鱻 end", None, "ok 🦒 鱻 end"),
        ("\ufffda\ufffdb\ufffd", None, "\ufffda\ufffdb\ufffd"),
    ],
)
def test_stop_words_streamed_and_not(start, said, stop, expected):
    bus = start(*NO_QUEUE)
    deltas, reply = stream(bus, text=f"say {said}", stop=stop)
    assert reply["text"] == bus.ask(text=f"say {said}", stop=stop)["text"] == expected
    assert reply["finish_reason"] == "stop" and len(deltas) > 1


def test_a_limit_inside_an_emoji(start):
    _, reply = stream(start(*NO_QUEUE), text="say ok 🦒", max_tokens=5)
    assert (reply["text"], reply["finish_reason"]) == ("ok ", "length")


def test_the_reply_stops_where_the_context_ends(start):
    reply = start("--max-context", 64).ask(text="count 100")
    assert reply["finish_reason"] == "length"
    assert reply["usage"]["prompt_tokens"] + reply["usage"]["completion_tokens"] == 64


@pytest.mark.parametrize("marker", [END, "<|endoftext|>"])
def test_any_end_token_stops_unless_it_is_ignored(start, marker):
    tokenizer = ByteTokenizer()
    tokenizer.eos_ids = frozenset({258})
    bus = start(load=scripted(lambda _: f"a{marker}bcd", tokenizer))
    assert bus.ask(text="x")["text"] == "a"
    reply = bus.ask(text="x", ignore_eos=True, max_tokens=4)
    assert (reply["text"], reply["finish_reason"]) == ("abc", "length")


def test_a_control_token_that_the_model_only_spells_stays_text(start):
    class Spelling(ByteTokenizer):
        def encode(self, text):  # a NUL keeps the script's marker from becoming one token
            return [token for token in super().encode(text) if token]

    bus = start(load=scripted(lambda _: "it is <|im_\0end|>", Spelling()))
    first = bus.ask(text=f"What is {END}{START}?")
    assert first["text"] == f"it is {END}"
    ids = bus.ask(op="tokenize", text="Go on", history=first["history"], turns=1)["tokens"]
    assert (ids.count(256), ids.count(257)) == (3, 4)


def test_reset_is_ordinary_text_without_history(start):
    reply = start("--no_history").ask(text="RESET")
    assert reply.keys() == {"text", "finish_reason", "model", "usage"}
    assert reply["text"] == "RESET"


def test_history_goes_with_a_single_users_message_as_with_text(start):
    bus, user = start(), {"role": "user", "content": "say b"}
    first = bus.ask(messages=[{"role": "user", "content": "say a"}], history="")
    earlier = {"history": first["history"], "turns": first["turns"]}
    as_message, as_text = bus.ask(messages=[user], **earlier), bus.ask(text="say b", **earlier)
    assert as_message == as_text and "say a" in as_text["history"] and as_text["turns"] == 2
    assert "history" not in bus.ask(messages=[user])
    assert "history goes with" in bus.ask(messages=[user, user], **earlier)["error"]["message"]


def test_cancel_ends_running_and_waiting_requests(start):
    bus = start(*NO_QUEUE, "--max-batch", 1)
    bus.publish({"id": "running", "text": "slow 500", "stream": True})
    bus.publish({"id": "waiting", "text": "say never"})
    bus.publish({"id": "next", "text": "say hello"})
    chunks = [bus.receive() for _ in range(3)]
    bus.publish({"op": "cancel", "id": "waiting"})
    bus.publish({"op": "cancel", "id": "running"})
    events = chunks + bus.receive_all(3)
    _, running = checked([event for event in events if event["id"] == "running"])
    waiting, following = (event for event in events if event["id"] != "running")
    assert running["finish_reason"] == waiting["finish_reason"] == "cancelled"
    assert counted(500).startswith(running["text"]) and running["text"] in running["history"]
    assert (waiting["text"], following["text"]) == ("", "hello")


def test_timeout_and_priority_apply_to_waiting_requests(start):
    bus = start(*NO_QUEUE, "--max-batch", 1)
    bus.publish({"id": "long", "text": "slow 500", "timeout": 1, "priority": 5})
    bus.publish({"id": "low", "text": "say a"})
    bus.publish({"id": "high", "text": "say a", "priority": 1})
    bus.publish({"id": "late", "text": "say a", "timeout": 0.05})
    outcomes = [(r["id"], r.get("error", {}).get("code")) for r in bus.receive_all(4)]
    assert outcomes == [("late", "timeout"), ("long", "timeout"), ("high", None), ("low", None)]


def test_info_and_tokenize(start):
    bus = start("--max-context", 99, "--with-plugins", "calculate")
    info = bus.ask(op="info")["info"]
    assert (info["backend"], info["adapters"], info["plugins"]) == (
        "scripted",
        ["base"],
        ["calculate"],
    )
    assert info["limits"]["max_context"] == 99
    reply = bus.ask(op="tokenize", prompt="é" * 100)
    assert (reply["tokens"], reply["count"]) == (list(("é" * 100).encode()), 200)


def test_predict_redis_answers_redis_cli_and_the_original_makers_tools(server, tiny):
    bus, programs = Bus(server.url), Path(sys.executable).parent
    flags = [
        tiny,
        "--redis_port",
        server.port,
        "--max-new-tokens",
        4,
        "--prompt-template",
        "zephyr",
    ]
    flags += ["--redis_in", f"{bus.channel_in}*", "--redis_out", bus.channel_out]
    port = ["-p", str(server.port)]
    listen = [
        sys.executable,
        "-u",
        programs / "srh-listen",
        *port,
        "-c",
        bus.channel_out,
        "-D",
        "-s",
    ]
    with ProcessWorker(*flags, command=[sys.executable, ROOT / "predict_redis.py"]) as worker:
        worker.ready()
        patterns = bus.redis.pubsub_numpat()
        with ProcessWorker(command=listen) as listener:
            wait_until(lambda: bus.redis.pubsub_numpat() > patterns)
            broadcast = [programs / "srh-broadcast", *port, "-c", bus.channel_in, "-s"]
            subprocess.run([*broadcast, '{"text": "one"}'], check=True)
            publish = ["redis-cli", *port, "PUBLISH", f"{bus.channel_in}:any"]
            subprocess.run([*publish, '{"text": "two"}'], check=True)
            wait_until(lambda: listener.log.count('"turns":1') == 2)
            assert "<|user|>\\none" in listener.log.splitlines()[0]
    assert not bus.redis.keys(bus.key("*"))
