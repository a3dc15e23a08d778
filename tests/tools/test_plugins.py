import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from llmbus.protocol import StartupError
from llmbus.tools.plugins import find_plugins
from llmbus_plugins import web_search
from llmbus_plugins.calculator import calculate
from llmbus_plugins.solver import solve


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("1234 * 5678", "7006652"),
        ("2^10;1/4", "1024;0.25"),
        ("-2^2", "-4"),
        ("2(3+4)", "14"),
        ("1,234,567 × 2 =", "2469134"),
        ("math.sqrt(16) + log(100, 10)", "6"),
        ("0.1 + 0.2", "0.3"),
        ("1e3 + 007", "1007"),
        ("2pi", "6.28318530717959"),
        ("factorial(20) % 1000003", str(2432902008176640000 % 1000003)),
    ],
)
def test_calculate(expression, expected):
    assert calculate(expression) == expected


@pytest.mark.parametrize(
    ("equation", "expected"),
    [
        ("2x+3=7", "x = 2"),
        ("3x + 7 = 31", "x = 8"),
        ("x^2 == 4", "x = -2\nor x = 2"),
        ("x+y=3, x-y=1; x*y", "x = 2, y = 1, x*y = 2"),
        ("0.5(a+1) = 1/3", "a = -1/3"),
    ],
)
def test_solve(equation, expected):
    assert solve(equation) == expected


@pytest.mark.parametrize("tool", [calculate, lambda text: solve(f"x = {text}")])
@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "(1).real",
        "[1][0]",
        "lambda: 1",
        "sqrt('4')",
        "",
        "(" * 500,
        "1+" * 2000,
    ],
    ids=lambda text: text[:12],
)
def test_anything_but_mathematics_is_refused(tool, text):
    with pytest.raises(ValueError):
        tool(text)


@pytest.fixture
def service(monkeypatch):
    state = SimpleNamespace(status=200, body={}, requests=[], answer=threading.Event())
    state.answer.set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            state.requests.append((self.path, self.headers.get("X-API-KEY"), sent))
            state.agent = self.headers.get("User-Agent")
            state.answer.wait()
            self.send_response(state.status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            body = state.body
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.delenv("SEARXNG_URL", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("SERPER_URL", state.url)
        monkeypatch.setenv("SERPER_API_KEY", "key")
        yield state
        state.answer.set()
        server.shutdown()


def test_serper(service):
    organic = [{"title": "Only a title"}, None, *({"snippet": f"{i} " * 999} for i in range(20))]
    service.body = {"answerBox": {"answer": "42"}, "organic": organic}
    hits = web_search.search('a "b" & c')
    assert hits[:2] == ["42", "Only a title"] and len(hits) == 10 and len(hits[2]) == 400
    assert service.requests == [("/", "key", b'{"q": "a \\"b\\" & c"}')]
    service.body = {"organic": None}
    assert web_search.search("nothing") == []


def test_searxng(service, monkeypatch):
    monkeypatch.setenv("SEARXNG_URL", service.url + "/")
    service.body = {"answers": [{"answer": "yes"}], "results": [{"content": "one\n two"}]}
    assert web_search.search("a&format=csv") == ["yes", "one two"]
    [(path, key, _)] = service.requests
    assert (parse_qs(urlsplit(path).query), key) == (
        {"q": ["a&format=csv"], "format": ["json"]},
        None,
    )
    assert service.agent == "llmbus"  # its limiter refuses any with "Python" in it
    for service.status, cure in [(403, r"search\.formats"), (429, "pass_ip")]:
        with pytest.raises(ValueError, match=cure):
            web_search.search("x")


@pytest.mark.parametrize(
    ("status", "body", "problem"),
    [
        (403, {}, "SERPER_API_KEY"),
        (400, {}, "credit"),
        (429, {}, "too many"),
        (302, {}, "302"),
        (200, b"<html>", "JSON object"),
        (200, b" " * (3 << 20), "more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_search_errors_name_their_cause(service, status, body, problem):
    service.status, service.body = status, body
    with pytest.raises(ValueError, match=problem):
        web_search.search("x")
    assert len(service.requests) == 1


def test_a_silent_search_service_times_out(service, monkeypatch):
    monkeypatch.setattr(web_search, "TIMEOUT_SECONDS", 0.1)
    service.answer.clear()
    with pytest.raises(ValueError, match="did not answer"):
        web_search.search("x")


def test_a_function_becomes_a_schema():
    [plugin] = find_plugins(["tests.tools.sample_plugins:greet"]).values()
    assert (plugin.function.name, plugin.function.description) == ("greet", "Greets someone.")
    assert plugin.function.parameters["required"] == ["name"]
    assert plugin.function.parameters["properties"]["times"] == {"type": "integer", "default": 1}


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("calculator", "choose from calculate, search, solve"),
        ("search", "set SERPER_API_KEY"),
        ("nowhere:f", "No module named"),
        ("tests.tools.sample_plugins:undocumented", "needs a docstring"),
        ("tests.tools.sample_plugins:untyped", "x needs a type annotation"),
    ],
)
def test_an_unusable_plugin_stops_the_start(name, problem, monkeypatch):
    monkeypatch.delenv("SERPER_API_KEY", raising=False)
    monkeypatch.delenv("SEARXNG_URL", raising=False)
    with pytest.raises(StartupError, match=problem):
        find_plugins([name])
