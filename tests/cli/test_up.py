"""`llmbus up` as a process, with its own Redis. The workers are scripted where none is named."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from llmbus import Client, RequestError
from llmbus.cli import up_models
from llmbus.cli.worker_flags import parse_settings
from llmbus.client.address import DEFAULT_URL, default_url
from llmbus.supervisor.survey import Survey
from tests.support import web
from tests.support.commands import LLMBUS, SCRIPTED_UP, examples, llmbus, llmbus_here, up
from tests.support.scripted import counted
from tests.support.servers import RedisServer, all_gone, wait_until
from tests.support.workers import ProcessWorker

LONG = {"max_new_tokens": 15_000}


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def models(tmp_path):
    """Two folders, each of which seems to hold 1 GB of weights."""
    for name in "alpha", "beta":
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
        with (tmp_path / name / "model.safetensors").open("wb") as file:
            file.truncate(10**9)
    return tmp_path / "alpha", tmp_path / "beta"


def worker_of(own, model):
    def is_it(process):
        try:
            return process.cmdline()[-1:] == [str(model)]
        except psutil.Error:
            return False

    return next(filter(is_it, own.children()), None)


def state(client):
    return client.status().on_demand.state


def test_each_model_starts_at_its_first_request_and_commands_find_it(models):
    alpha, beta = models
    with up(alpha, beta) as own:
        client = web.connect(own.address)
        assert [model.id for model in client.models.list()] == [str(alpha), str(beta)]
        shown = llmbus_here("status")
        assert shown.returncode == 0
        assert f"{alpha} is unloaded" in shown.stdout and "queue beta: no workers" in shown.stdout
        assert not worker_of(own, alpha)

        asked = llmbus_here("ask", "say hello")
        assert asked.stdout == "hello\n" and "loading" in asked.stderr
        assert worker_of(own, alpha) and not worker_of(own, beta)
        for name in "beta", str(beta):
            answer = client.chat.completions.create(model=name, messages=web.user("say hi"))
            assert (answer.model, answer.choices[0].message.content) == (str(beta), "hi")
        assert "[beta] " in own.log
        reply = llmbus_here("ask", "--model", "beta", "--json", "Hi").stdout
        assert json.loads(reply)["model"] == str(beta)
        row = llmbus_here("batch", "-", "--model", "beta", stdin="say row\n").stdout
        assert (json.loads(row)["model"], json.loads(row)["text"]) == (str(beta), "row")
        assert llmbus_here("chat", "--model", alpha, stdin="say turn\n").stdout == "turn\n"

        # A request cannot name a download or a path.
        for name in "HuggingFaceTB/SmolLM2-135M-Instruct", str(alpha.parent):
            with pytest.raises(openai.NotFoundError):
                client.chat.completions.create(model=name, messages=web.user("Hi"))
        assert f"choose from {alpha}, {beta}" in llmbus_here("ask", "--model", "x", "Hi").stderr
    assert default_url() == DEFAULT_URL


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.extended)]
)
def test_it_leaves_no_process_and_the_next_finishes_what_was_accepted(models, number):
    with up(*models) as first, Client() as client, Client(queue="beta") as other:
        name = client.submit("slow 150", **LONG)
        wait_until(lambda: client.status().running)
        waiting, children = other.submit("say later"), first.children()
        first.process.send_signal(number)
        assert first.process.wait() == (0 if number == signal.SIGINT else -number)
        assert all_gone(children)
        with up(*models):  # The same clients go on, since Redis has its old address.
            assert client.result(name).text == counted(150)
            assert other.result(waiting).text == "later"


@pytest.mark.extended
def test_an_idle_model_is_unloaded_and_comes_back(models):
    with up(models[0], "--keep-alive", 1) as own, Client() as client:
        assert client.ask("slow 150", **LONG).text == counted(150)
        assert own.log.count("ready after") == 1
        wait_until(lambda: state(client) == "unloaded")
        assert not worker_of(own, models[0])
        assert client.ask("say again").text == "again"


@pytest.mark.extended
def test_a_model_makes_way_after_its_running_requests_and_its_backlog_waits(models):
    alpha, beta = models
    flags = alpha, beta, "--memory", "2GB"
    with up(*flags, LLMBUS_MAX_BATCH="1") as own, Client() as one, Client(queue="beta") as two:
        names = [one.submit("slow 400", **LONG), one.submit("say last")]
        wait_until(lambda: one.status().running)
        wanted = two.submit("say hello")
        wait_until(lambda: state(two) == "waiting for memory")
        wait_until(lambda: worker_of(own, beta))
        assert not worker_of(own, alpha)
        assert one.status().waiting == 1
        assert one.result(names[0]).text == counted(400)
        assert two.result(wanted).text == "hello"
        assert one.result(names[1]).text == "last"


@pytest.mark.extended
def test_a_killed_worker_and_a_killed_redis_are_restarted(models):
    with up(models[0]) as own, Client() as client:
        pieces = iter(client.stream("slow 150", **LONG))
        text = next(pieces)
        worker_of(own, models[0]).kill()
        [redis] = [child for child in own.children() if "server" in child.name()]
        redis.kill()
        assert text + "".join(pieces) == counted(150)
        assert "alpha has died (it was killed by signal 9)" in own.log


@pytest.mark.extended
def test_a_model_that_cannot_load_fails_its_requests_with_the_cause_and_no_others(models, tmp_path):
    config = tmp_path / "llmbus.toml"
    config.write_text(
        'keep_alive = 0\n[models.good]\nmodel = "alpha"\nmax-new-tokens = 3\n'
        '[models.bad]\nmodel = "beta"\nprompt_template = "vicunna"\n'
    )
    with up("--config", config) as own, Client(queue="bad") as client:
        for name in [client.submit("Hi") for _ in range(3)]:
            with pytest.raises(RequestError, match=r"bad did not start: .* did you mean vicuna"):
                client.result(name)
        answer = web.fetch(own.address, "/v1/chat/completions", {"messages": web.user("say hello")})
        assert json.loads(answer.text)["choices"][0]["message"]["content"] == "hel"


@pytest.mark.extended
def test_another_model_takes_the_default_queue_only_when_that_is_empty(models):
    alpha, beta = models
    with up(alpha), Client() as client:
        name = client.submit("slow 150", **LONG)
        second = llmbus(alpha, "--port", 0, command=SCRIPTED_UP)
        assert second.returncode == 1 and "another `llmbus up` is using" in second.stderr
        unfinished = client.submit("hang")
    refused = llmbus(beta, "--port", 0, command=SCRIPTED_UP)
    assert refused.returncode == 1
    assert f"unfinished requests for {alpha}" in refused.stderr
    with up(alpha), Client() as client:
        for each in name, unfinished:
            client.cancel(each)
        wait_until(lambda: not (client.status().waiting or client.status().running))
    with up(beta), Client() as client:
        assert client.ask("Hi").model == str(beta)


@pytest.mark.extended
def test_a_model_does_not_move_away_from_its_requests(models):
    alpha, beta = models
    with up(alpha, beta), Client(queue="beta") as client:
        client.submit("hang")
    assert "queue beta holds 1 unfinished" in llmbus(beta, "--port", 0, command=SCRIPTED_UP).stderr
    with up(alpha) as own:
        assert f"1 requests wait on the queue beta for {beta}" in own.log


@pytest.mark.extended
def test_adapters_are_listed_before_a_load_and_a_read_only_home_is_no_obstacle(models, tmp_path):
    (tmp_path / "file").touch()
    variables = {"XDG_STATE_HOME": str(tmp_path / "file"), "LLMBUS_ADAPTER": "lora=folder"}
    with up(models[0], "--data-dir", tmp_path / "data", **variables) as own:
        assert [each.id for each in web.connect(own.address).models.list()][1:] == ["lora"]
        assert "clients will need the Redis URL" in own.log


@pytest.mark.extended
def test_on_a_given_redis_it_starts_none_and_leaves_another_models_queue_alone(models, tmp_path):
    with RedisServer(tmp_path) as server:
        with ProcessWorker("other", "--redis-url", server.url) as other:
            other.ready()
            done = llmbus(models[0], "--redis-url", server.url, "--port", 0, command=SCRIPTED_UP)
            assert "queue default is served by other" in done.stderr
            other.process.terminate()
            assert other.process.wait() == 0
        with up(models[0], "--redis-url", server.url) as own, Client() as client:
            done = llmbus(models[1], "--redis-url", server.url, "--port", 0, command=SCRIPTED_UP)
            assert f"queue default is served by {models[0]}" in done.stderr
            with ProcessWorker("other", "--redis-url", server.url) as other:
                assert other.process.wait() == 1 and "keeps the queue default" in other.log
            assert client.ask("say hello").text == "hello"
            assert not [child for child in own.children() if "server" in child.name()]
            own.process.terminate()
            assert own.process.wait() == 0
            assert not client.status().is_served


@pytest.mark.extended
def test_real_models_answer_each_route_without_being_named():
    names = [
        "sentence-transformers/all-MiniLM-L6-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ]
    bodies = {
        "/v1/embeddings": {"input": "Paris"},
        "/v1/rerank": {"query": "The capital of France?", "documents": ["A cat.", "It is Paris."]},
        "/v1/chat/completions": {"messages": web.user("What is the capital of France?")},
    }
    with up(*names, command=(*LLMBUS, "up")) as own, ThreadPoolExecutor() as pool:
        assert "SmolLM2-135M-Instruct: can generate, on the queue default, with 0.27 GB" in own.log
        texts = pool.map(lambda path: web.fetch(own.address, path, bodies[path]).text, bodies)
        embedded, ranked, answer = map(json.loads, texts)
    assert len(embedded["data"][0]["embedding"]) == 384
    assert ranked["results"][0]["index"] == 1
    assert "Paris" in answer["choices"][0]["message"]["content"]


def test_names_and_queues():
    given = list(
        map(up_models.from_argument, ["a/embedder", "a/chat", "b/chat", "c/x y-GGUF:Q4_0"])
    )
    listed = up_models.listed(given, [Survey(("embed",)), *[Survey()] * 3])
    assert [(model.names, model.queue) for model in listed] == [
        (["a/embedder", "embedder"], "embedder"),
        (["a/chat"], "default"),
        (["b/chat"], "b/chat"),
        (["c/x y-GGUF:Q4_0", "x y-GGUF:Q4_0"], "x-y-GGUF:Q4_0"),
    ]


@pytest.mark.parametrize(
    "saved", [str.encode, lambda t: t.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_the_manuals_file_gives_the_flags_that_it_shows(tmp_path, saved):
    from llmbus.cli.up import _build_parser, _parse

    [text] = examples("several-models.md", "toml")
    (tmp_path / "llmbus.toml").write_bytes(saved(text))
    flags, models = _parse(_build_parser(), ["--config", str(tmp_path / "llmbus.toml"), "--port=1"])
    assert (flags.port, flags.keep_alive, flags.memory) == (1, 600, 12 << 30)
    chat = models[0].settings
    assert [model.name for model in models] == ["chat", "embed"]
    assert (chat.bits, chat.with_plugins) == (4, ("calculate", "solve"))
    assert json.loads(chat.chat_template_kwargs) == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[models.a]\nbits = 4", "[models.a]: it needs a line such as model ="),
        ('[models.a]\nmodel = "m"\nbitz = 4', "did you mean bits?"),
        ('[models.a]\nmodel = "m"\nbits = 5', "[models.a]: --bits"),
        ('[models.a]\nmodel = "m"\nno_history = "yes"', "true or false"),
        ('[models.a]\nmodel = "m"\nbits = [4, 8]', "one value"),
        ('[models.a]\nmodel = "m"\nredis_url = "redis://x"', "share one Redis"),
        ('[models.a]\nmodel = "m"\nqueue = ""', "needs one"),
        ('[models.qwen3.5]\nmodel = "m"', '[models."qwen3.5"]'),
        ('models = ["m"]', "[models.NAME]"),
        ("prot = 1", "did you mean port?"),
        ("[models.a]\nmodel = m", "line 2"),
        ('[models.a]\nmodel =\xa0"m"', "line 2, column 8): it has a NO-BREAK SPACE"),
        ("[models.a]\nmodel = “m”", "LEFT DOUBLE QUOTATION MARK"),
    ],
)
def test_a_fault_in_the_file_is_named(tmp_path, text, message):
    (tmp_path / "llmbus.toml").write_text(text, "utf-8")
    done = llmbus_here("up", "--config", tmp_path / "llmbus.toml")
    assert done.returncode == 1
    assert message in done.stderr and "llmbus.toml" in done.stderr


def test_each_model_gets_a_metrics_port_of_its_own(monkeypatch):
    monkeypatch.setenv("LLMBUS_METRICS_PORT", "9400")
    listed = up_models.listed(list(map(up_models.from_argument, "ab")), [Survey()] * 2)
    assert [parse_settings(model.flags).metrics_port for model in listed] == [9400, 9401]


@pytest.mark.extended
def test_ctrl_c_ends_open_http_requests_with_an_error(models):
    body = {"messages": web.user("slow 3000"), "max_tokens": 15_000}
    with up(models[0]) as own, Client() as client:
        links = [
            web.send(own.address, "/v1/chat/completions", body | {"stream": s})
            for s in (True, False)
        ]
        streamed = links[0].getresponse()
        wait_until(lambda: client.status().running == 2)
        own.process.send_signal(signal.SIGINT)
        *_, error, done = streamed.read().decode().strip().split("\n\n")
        assert '"code":"stopping"' in error.replace(" ", "") and done == "data: [DONE]"
        assert links[1].getresponse().status == 503
        assert own.process.wait() == 0
