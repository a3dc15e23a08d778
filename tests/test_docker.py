"""The Docker files against the real command line and a real Redis. No Docker engine is needed."""

import json
import re
import shlex
import sys
import tomllib
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
import redis
import yaml

from llmbus.cli.worker_flags import build_parser, parse_settings
from tests.support.servers import RedisServer, free_port, is_listening, wait_until
from tests.support.workers import ROOT, ProcessWorker

COMPOSE = (ROOT / "docker-compose.yml").read_text()
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
WORKERS = ["worker", "worker-gpu", "worker-vllm"]
HANDING_BACK_SECONDS = 10  # beside --drain-timeout: a stopping worker's last words to Redis


def assignments(text):
    return dict(word.split("=", 1) for word in shlex.split(text))


EXAMPLE = assignments(
    " ".join(re.findall(r"^#(\w+=.*)", (ROOT / ".env.example").read_text(), re.M))
)
either_env = pytest.mark.parametrize("env", [{}, EXAMPLE], ids=["no .env", ".env.example"])


def services(env):
    def filled(value):
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        if isinstance(value, str):
            return re.sub(r"\$\{(\w+):-(.*?)\}", lambda found: env.get(found[1], found[2]), value)
        return value

    return filled(yaml.safe_load(COMPOSE)["services"])


def image(target):
    """The last of each instruction in a stage and its parents, with ENV gathered."""
    stage = re.search(rf"^FROM (\S+) AS {target}$(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S)
    found = {"ENV": {}} if ":" in stage[1] else image(stage[1])
    for name, value in re.findall(r"^([A-Z]+) (.*)", stage[2], re.M):
        found[name] = found["ENV"] | assignments(value) if name == "ENV" else value
    return found


def container(name, env):
    """A service's command and environment, put together in Docker's order."""
    service = services(env)[name]
    built = image(service["build"]["target"])
    command = json.loads(built["ENTRYPOINT"]) + service.get("command", json.loads(built["CMD"]))
    return command, built["ENV"] | (env if service.get("env_file") else {}) | service["environment"]


def health_url(target, environment):
    url = shlex.split(image(target)["HEALTHCHECK"])[-1]
    return urlsplit(re.sub(r"\$(\w+)", lambda found: environment[found[1]], url))


@either_env
@pytest.mark.parametrize("name", WORKERS)
def test_a_worker_accepts_its_command_and_variables(name, env):
    command, environment = container(name, env)
    assert command[:2] == ["llmbus", "serve"]
    settings = parse_settings(command[2:], environment)
    assert settings.redis_address == "redis://redis:6379/0"
    assert settings.redis_password == env.get("LLMBUS_REDIS_PASSWORD")
    assert settings.backend == ("vllm" if name == "worker-vllm" else "auto")
    grace = int(services(env)[name]["stop_grace_period"].removesuffix("s"))
    assert grace >= settings.drain_timeout + HANDING_BACK_SECONDS


@either_env
def test_the_embedder_has_a_queue_and_a_channel_of_its_own(env):
    ours, other = (parse_settings([], container(name, env)[1]) for name in ("embedder", "worker"))
    assert services(env)["embedder"]["profiles"] == ["embed"]
    assert ours.model == env.get("EMBED_MODEL", "sentence-transformers/all-MiniLM-L6-v2")
    assert (ours.redis_address, ours.redis_password) == (other.redis_address, other.redis_password)
    assert (ours.queue, ours.redis_in, ours.system) == ("embeddings", "llmbus:embeddings:in", None)
    assert container("gateway", env)[1]["LLMBUS_QUEUE"].split() == [other.queue, ours.queue]


def test_every_variable_has_a_reader():
    flags = {f"LLMBUS_{name.upper()}" for name in vars(build_parser().parse_args([]))}
    texts = [COMPOSE, DOCKERFILE, *EXAMPLE, (ROOT / "docs/docker.md").read_text()]
    of_the_gateway = {"LLMBUS_API_KEY", "LLMBUS_ALLOW_HOST"}
    assert set(re.findall(r"LLMBUS_[A-Z_]+", " ".join(texts))) - flags == of_the_gateway
    unread = {name for name in EXAMPLE.keys() - flags if name not in COMPOSE}
    assert unread == {"COMPOSE_PROFILES", "SERPER_API_KEY"}  # Compose's own, and a plugin's


def test_the_images_install_extras_that_exist():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [*re.findall(r'"\.\[([\w,$]+)\]"', DOCKERFILE), EXAMPLE["EXTRAS"]]
    named = set(",".join(lists).split(",")) - {"$EXTRAS"}
    assert named == {"worker", "gateway", "tracing", "vllm", "llamacpp"}
    assert named <= declared["optional-dependencies"].keys()


@pytest.mark.parametrize(
    ("profile", "worker"),
    [("", "worker"), ("cpu", "worker"), ("gpu", "worker-gpu"), ("vllm", "worker-vllm")],
)
def test_a_profile_starts_one_kind_of_worker_which_can_be_scaled(profile, worker):
    stack = services({})
    started = {name for name in stack if profile in stack[name].get("profiles", [profile])}
    assert started == {"redis", "gateway", worker}
    assert not stack[worker].keys() & {"ports", "container_name", "hostname"}


@either_env
def test_services_restart_stay_on_loopback_and_are_not_root(env):
    for service in services(env).values():
        assert service["restart"] == "unless-stopped"
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        if "build" in service:  # Redis's own image drops root
            assert int(image(service["build"]["target"])["USER"]) > 0


@either_env
def test_redis_keeps_the_queue_through_a_kill(env, tmp_path):
    _, *options = services(env)["redis"]["command"]
    password = env.get("LLMBUS_REDIS_PASSWORD")
    with RedisServer(tmp_path, *options) as server:
        entry = server.client(password=password).xadd("requests", {"json": "{}"})
        server.stop()
        [(kept, _)] = server.start().client(password=password).xrange("requests")
        assert kept == entry
        # A kill spares what the kernel holds. Only this setting covers a power cut too.
        assert server.client(password=password).config_get("appendfsync") == {
            "appendfsync": "always"
        }
        if password:
            with pytest.raises(redis.AuthenticationError):
                server.client(retry=None).ping()


def status_of(port, path, **headers):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", path, headers=headers)
    with connection.getresponse() as response:
        return response.status


def test_a_worker_passes_its_health_check_and_stops_cleanly(server):
    _, environment = container("worker", {})
    environment |= {"LLMBUS_REDIS_URL": server.url, "LLMBUS_METRICS_HOST": "127.0.0.1"}
    environment |= {"LLMBUS_METRICS_PORT": str(free_port())}
    with ProcessWorker(env=environment) as worker:
        worker.ready()
        health = health_url("cpu", environment)
        assert status_of(health.port, health.path) == 200
        worker.process.terminate()
        assert worker.process.wait() == 0


@either_env
def test_the_gateway_runs_its_command_and_finds_the_worker(env, tmp_path):
    command, environment = container("gateway", env)
    health = health_url("gateway", environment)
    assert command[command.index("--port") + 1] == str(health.port)
    assert services(env)["gateway"]["ports"] == [f"127.0.0.1:8000:{health.port}"]

    _, *options = services(env)["redis"]["command"]
    port = free_port()
    with RedisServer(tmp_path, *options) as server:
        here = {"LLMBUS_REDIS_URL": server.url}
        worker_environment = container("worker", env)[1] | here | {"LLMBUS_METRICS_PORT": ""}
        flags = ["--host", "127.0.0.1", "--port", port]  # later flags win
        module = [sys.executable, "-m", "llmbus.cli", *command[1:]]
        with (
            ProcessWorker(env=worker_environment) as worker,
            ProcessWorker(*flags, command=module, env=environment | here) as gateway,
        ):
            worker.ready()
            wait_until(lambda: is_listening(port) or gateway.process.poll() is not None)
            assert status_of(port, health.path) == 200
            key = env.get("LLMBUS_API_KEY")
            assert status_of(port, "/v1/models") == (401 if key else 200)
            assert status_of(port, "/v1/models", Authorization=f"Bearer {key}") == 200
            if not key:
                assert status_of(port, "/v1/models", Host="gateway:8000") == 200
                assert status_of(port, "/v1/models", Host="site.example") == 403
