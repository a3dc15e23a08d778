"""Every way to reach Redis, on real servers."""

import os
import re
import subprocess

import pytest

from llmbus import Client
from llmbus.protocol import StartupError
from llmbus.redis.connections import connect
from tests.support import web
from tests.support.commands import gateway
from tests.support.scripted import counted
from tests.support.seer import seeing
from tests.support.servers import free_port, wait_until
from tests.support.vision import as_url, picture
from tests.support.workers import ROOT, Bus, checked, thread_worker

SECRET = "s3cr3t"


def assert_serves(bus):
    assert bus.ask(text="one")["text"] == "one"
    assert bus.ask(text="two", id="a")["text"] == "two"
    assert bus.stream(text="three")[1]["text"] == "three"


def assert_refused(worker, cure):
    assert worker.process.wait() == 1
    [line] = [line for line in worker.log.splitlines() if "INFO" not in line]
    assert cure in line
    assert SECRET not in line


def test_passwords(own_server, spawn):
    server = own_server("--requirepass", f"{SECRET}@/")
    bus = Bus(server.url.replace("//", f"//:{SECRET}%40%2F@"))
    plain = ("--redis-url", server.url)
    in_url = spawn(bus, "--verbose", wait=False)
    by_name = spawn(
        bus, *plain, "--redis_password_env", "P", env=os.environ | {"P": f"{SECRET}@/"}, wait=False
    )
    wrong = spawn(bus, *plain, "--redis_password", SECRET, wait=False)
    none = spawn(bus, *plain, wait=False)
    unset = spawn(bus, *plain, "--redis_password_env", "NOT_SET", wait=False)

    assert_refused(wrong, "Redis refused the login")
    assert_refused(none, "Redis refused the login")
    assert (unset.process.wait(), "NOT_SET, which is not set" in unset.log) == (2, True)
    in_url.ready(), by_name.ready()
    assert_serves(bus)
    assert SECRET not in in_url.log + by_name.log


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:6379",
        f"http://:{SECRET}@127.0.0.1",
        f"redis://:12/{SECRET}@127.0.0.1",
        f"redis://:12#{SECRET}@127.0.0.1",
        f"redis://:12?{SECRET}@127.0.0.1",
        f"redis://:{SECRET}@127.0.0.1?sll_ca_certs=x",
        f"redis+sentinel://:{SECRET}@127.0.0.1",
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(StartupError, match="not valid") as refused:
        connect(url)
    assert SECRET not in str(refused.value)


def test_a_unix_socket_and_another_database(own_server, tmp_path_factory, start):
    path = tmp_path_factory.mktemp("s") / "s"
    own_server("--unixsocket", path)
    bus = Bus(f"unix://{path}?db=3&protocol=2")
    start(*bus.flags)
    assert_serves(bus)
    assert list(bus.redis.info("keyspace")) == ["db3"]


def test_tls_with_a_client_certificate(own_server, tmp_path, spawn):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext".split()  # noqa: SIM905
    command += ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    files = ["--tls-key-file", key, "--tls-cert-file", certificate]
    bus = Bus(own_server("--tls-port", port, *files, "--tls-ca-cert-file", certificate).url)
    url = f"rediss://127.0.0.1:{port}?ssl_certfile={certificate}&ssl_keyfile={key}"
    assert_refused(spawn(bus, "--redis-url", url, wait=False), "ssl_ca_certs=FILE")
    spawn(bus, "--redis-url", f"{url}&ssl_ca_certs={certificate}")
    assert_serves(bus)


def documented_users(server, *more_rules, lacking=""):
    """Creates them, and returns a URL for each."""
    urls = {}
    page = (ROOT / "docs/deployment.md").read_text("utf-8")
    for command in re.findall(r"^ACL SETUSER .*(?:\n  .*)*", page, re.MULTILINE):
        words = [word for word in command.split() if word[1:] not in lacking.split()]
        server.client().execute_command(*words, *more_rules)
        urls[words[2]] = server.url.replace("//", f"//{words[2]}:{words[4][1:]}@")
    return urls


def denied(bus):
    """Neither redis-py's introduction nor the look at `appendfsync` minds a refusal."""
    commands = {entry["object"].partition("|")[0] for entry in bus.redis.acl_log()}
    return commands - {"client", "config"}


def default_bus(url):
    bus = Bus(url)
    bus.queue, bus.channel_in, bus.channel_out = "default", "llmbus:in", "llmbus:out"
    bus.flags = ["--redis-url", url]
    return bus


@pytest.mark.extended
def test_the_documented_acl_is_enough_for_workers_and_clients(own_server, spawn):
    server = own_server()
    users, bus = documented_users(server), default_bus(server.url)
    flags = ("--redis-url", users["llmbus-worker"], "--lease", 0.5)
    killed = spawn(bus, *flags)
    with Client(users["llmbus-client"]) as client:
        name = client.submit("slow 150", stream=True, timeout=100)
        next(bus.follow(name))
        killed.kill()
        worker = spawn(bus, *flags)
        assert client.result(name).text == counted(150)
        client.cancel(name := client.submit("slow 3000", max_new_tokens=15_000))
        assert client.result(name).finish_reason == "cancelled"
        assert len(client.status().workers) == 1
        asked = client.ask("hi")
    assert bus.stored(asked.id) == []
    with Client(users["llmbus-client"], channels=("llmbus:in", "llmbus:out")) as client:
        assert client.ask("hi").text == "hi"
    worker.process.terminate()
    assert worker.process.wait() == 0

    alone = spawn(bus, "--redis-url", users["llmbus-pubsub-worker"], "--queue", "")
    assert bus.ask(text="hi")["text"] == "hi"
    alone.process.terminate()
    assert alone.process.wait() == 0
    assert denied(bus) == set()

    weak = spawn(bus, "--redis-url", users["llmbus-client"], wait=False)
    assert_refused(weak, "docs/deployment.md has the ACL")


@pytest.mark.extended
@pytest.mark.parametrize("queue", ["default", ""])
def test_the_documented_acl_is_enough_for_pictures(own_server, stack, queue):
    server = own_server()
    users, bus = documented_users(server), default_bus(server.url)
    worker = users["llmbus-worker" if queue else "llmbus-pubsub-worker"]
    channels = None if queue else (bus.channel_in, bus.channel_out)
    flags = "--redis-url", worker, "--queue", queue, "--redis_in", bus.channel_in
    stack.enter_context(
        thread_worker(server.url, *flags, "--redis_out", bus.channel_out, load=seeing())
    )
    with Client(users["llmbus-client"], channels=channels) as client:
        assert client.ask("?", images=[picture(30, 20)]).text == "30x20"
    if queue:
        image = {"type": "input_image", "image_url": as_url(picture(9, 8))}
        with (
            gateway("--redis-url", users["llmbus-gateway"]) as address,
            web.connect(address) as api,
        ):
            answer = api.responses.create(input=[{"role": "user", "content": [image]}])
        assert (answer.output_text, answer.store) == ("9x8", True)
    for key in map(bus.key, ["blobs:history", "blobs"]):
        bus.redis.zadd(key, dict.fromkeys(bus.redis.zrange(key, 0, -1), 1))
    wait_until(lambda: not bus.redis.keys(bus.key("blob*")))
    assert denied(bus) == set()


@pytest.mark.extended
def test_the_documented_acl_is_enough_for_a_gateway(own_server, spawn):
    server = own_server()
    users, bus = documented_users(server), default_bus(server.url)
    spawn(bus)
    with gateway("--redis-url", users["llmbus-gateway"]) as address, web.connect(address) as client:
        stored = client.responses.create(input="say hi", background=True)
        assert (
            list(client.responses.retrieve(stored.id, stream=True))[-1].response.output_text == "hi"
        )
        client.responses.delete(stored.id)
        batch = web.finished(client, web.submit_batch(client, [web.chat_line("a", "say hi")]))
        assert (
            len(web.results(client, batch.output_file_id)) == len(client.batches.list().data) == 1
        )
        client.files.delete(batch.input_file_id)
    assert denied(bus) == set()
    with gateway("--redis-url", users["llmbus-client"]) as address, web.connect(address) as client:
        answer = client.responses.create(input="say hi")
        assert (answer.output_text, answer.store) == ("hi", False)


@pytest.mark.parametrize("queue", [[], ["--queue", ""]])
def test_a_redis_without_psubscribe_serves_a_plain_name(own_server, spawn, queue):
    server = own_server(
        "--rename-command", "psubscribe", "", "--rename-command", "punsubscribe", ""
    )
    users = documented_users(server, lacking="psubscribe punsubscribe")
    url = users["llmbus-pubsub-worker" if queue else "llmbus-worker"]
    worker = spawn(default_bus(url), *queue)
    with Client(users["llmbus-client"], channels=("llmbus:in", "llmbus:out")) as client:
        assert client.ask("hi").text == "hi"
    worker.process.terminate()
    assert worker.process.wait() == 0
    pattern = spawn(Bus(server.url), "--redis_in", "in*", *queue, wait=False)
    assert_refused(pattern, "a plain name")


def test_the_documented_acl_has_every_command_of_the_script():
    page = (ROOT / "docs/deployment.md").read_text("utf-8")
    rules = page.partition("SETUSER llmbus-worker")[2].partition("\n\n")[0]
    script = (ROOT / "harness/llmbus/transport/exchange.lua").read_text("utf-8")
    used = {name.lower() for name in re.findall(r"redis\.p?call\('(\w+)'", script)}
    assert len(used) > 20
    assert used <= set(re.findall(r"\+(\w+)", rules))


@pytest.mark.extended
def test_sentinel_with_a_failover(own_server, tmp_path, spawn):
    login = ("--requirepass", SECRET, "--masterauth", SECRET, "--repl-diskless-sync-delay", 0)
    primary = own_server(*login)
    replica = own_server(*login, "--replicaof", "127.0.0.1", primary.port)
    old, bus = (Bus(each.url.replace("//", f"//:{SECRET}@")) for each in (primary, replica))
    wait_until(lambda: bus.redis.info("replication")["master_link_status"] == "up")
    (config := tmp_path / "sentinel.conf").write_text(
        f"sentinel monitor main 127.0.0.1 {primary.port} 1\nsentinel auth-pass main {SECRET}\n"
        f"sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 3000\n"
        f"requirepass {SECRET}2\n"
    )
    sentinel = own_server("--sentinel", config=config)
    watcher = sentinel.client(password=f"{SECRET}2")
    wait_until(
        lambda: any(r["master-link-status"] == "ok" for r in watcher.sentinel_slaves("main"))
    )
    old.queue = bus.queue

    url = f"redis+sentinel://:{SECRET}@127.0.0.1:{sentinel.port}/main/0"
    assert_refused(spawn(bus, "--redis-url", url, wait=False), "sentinel_password")
    worker = spawn(bus, "--redis-url", f"{url}?sentinel_password={SECRET}2")
    next(old.follow(old.submit(id="running", text="slow 200", stream=True)))
    primary.stop()
    wait_until(lambda: "Redis is back, to subscribe" in worker.log)
    worker.hurry()
    assert checked(list(bus.follow("running")))[1]["text"] == counted(200)
    wait_until(bus.redis.pubsub_numpat)
    bus.result(bus.submit(text="hi"))
    assert_serves(bus)
    assert SECRET not in worker.log


@pytest.mark.extended
def test_a_cluster_with_a_failover(own_server, spawn):
    def cluster(node, *command):
        return node.client().execute_command("CLUSTER", *command)

    ports = [free_port() for _ in range(3)]
    options = ("--cluster-enabled", "yes", "--repl-diskless-sync-delay", 0)
    nodes = primary, other, replica = [own_server(*options, "--cluster-port", p) for p in ports]
    cluster(primary, "ADDSLOTSRANGE", 1, 16383)  # with the queue's
    cluster(other, "ADDSLOTS", 0)
    for node in nodes:
        cluster(node, "MEET", "127.0.0.1", primary.port, ports[0])
        documented_users(node, "+cluster|slots", "+command", "+asking")
    wait_until(lambda: all(b"state:ok" in cluster(node, "INFO") for node in nodes))
    cluster(replica, "REPLICATE", cluster(primary, "MYID"))
    wait_until(lambda: replica.client().info("replication")["master_link_status"] == "up")

    bus = default_bus(primary.url)
    assert_refused(spawn(bus, "--redis-url", other.url, wait=False), "redis+cluster://")
    places = ",".join(f"127.0.0.1:{node.port}" for node in nodes)
    for _ in range(2):
        spawn(bus, "--redis-url", f"redis+cluster://llmbus-worker:WORKER_PASSWORD@{places}")
    assert_serves(bus)
    assert bus.receive(0.3) is None

    next(bus.follow(bus.submit(id="running", text="slow 150", stream=True)))
    primary.stop()
    cluster(replica, "FAILOVER", "TAKEOVER")
    bus = default_bus(replica.url)
    assert checked(list(bus.follow("running")))[1]["text"] == counted(150)
    wait_until(other.client().pubsub_numpat)
    assert_serves(bus)


def test_a_cluster_url_for_a_single_server(bus, spawn):
    url = bus.url.replace("redis:", "redis+cluster:")
    assert_refused(spawn(bus, "--redis-url", url, wait=False), "no Cluster")
