"""deploy/ against its schemas, and against a real worker, gateway and Redis. No cluster is needed.

A container's command and environment are put together as kustomize and the kubelet would.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import pairwise
from urllib.parse import urlsplit

import kubernetes_validate
import promql_parser as promql
import pytest
import yaml
from cloudcoil.models.keda import v1alpha1 as keda
from prometheus_client.parser import text_string_to_metric_families

from llmbus.cli.gateway import _DRAIN_SECONDS as GATEWAY_DRAIN_SECONDS
from llmbus.cli.worker_flags import build_parser, parse_settings
from tests.support import commands
from tests.support.servers import RedisServer, free_port, wait_until
from tests.support.workers import PATIENCE, ROOT, Bus, ProcessWorker
from tests.test_docker import HANDING_BACK_SECONDS, image

DEPLOY = ROOT / "deploy"
KUSTOMIZATION = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())
OBJECTS = {
    (found["kind"], found["metadata"]["name"]): found
    for name in KUSTOMIZATION["resources"]
    for found in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())
}
SCALER = OBJECTS["ScaledObject", "llmbus-worker"]["spec"]
[TRIGGER] = SCALER["triggers"]
PROMETHEUS = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())
ALERTS = [
    rule
    for name in PROMETHEUS["rule_files"]
    for group in yaml.safe_load((DEPLOY / "prometheus" / name).read_text())["groups"]
    for rule in group["rules"]
]
DASHBOARD = json.loads((DEPLOY / "grafana/llmbus.json").read_text())
MANUAL = (ROOT / "docs/kubernetes.md").read_text()

TARGETS = {"worker": "cpu", "gateway": "gateway"}  # of the Dockerfile
# The Secret that the manual's command makes, with a value of its own under each key.
SECRET = {
    (re.search(r"create secret generic (\S+)", MANUAL)[1], key): f"the {key}"
    for key in re.findall(r"--from-literal=([\w-]+)=", MANUAL)
}
API_KEY = SECRET["llmbus", "api-key"]
either_part = pytest.mark.parametrize("part", TARGETS)


def pod(part):
    return OBJECTS["Deployment", f"llmbus-{part}"]["spec"]["template"]


def container(part):
    [only] = pod(part)["spec"]["containers"]
    return only


def command(part):
    return json.loads(image(TARGETS[part])["ENTRYPOINT"]) + container(part)["args"]


def environment(part):
    maps = {each["name"]: each["literals"] for each in KUSTOMIZATION["configMapGenerator"]}
    found = dict(image(TARGETS[part])["ENV"])
    del found["PATH"]  # the image's, not this machine's
    for source in container(part)["envFrom"]:
        found |= dict(line.split("=", 1) for line in maps[source["configMapRef"]["name"]])
    for variable in container(part)["env"]:
        if "value" in variable:
            found[variable["name"]] = variable["value"]
        elif not (wanted := variable["valueFrom"]["secretKeyRef"]).get("optional"):
            found[variable["name"]] = SECRET[wanted["name"], wanted["key"]]
    return found


def worker_settings():
    assert command("worker")[:2] == ["llmbus", "serve"]
    return parse_settings(command("worker")[2:], environment("worker"))


def selected(labels):
    return [part for part in TARGETS if labels.items() <= pod(part)["metadata"]["labels"].items()]


def probes(part):
    return {name: value["httpGet"] for name, value in container(part).items() if "Probe" in name}


# The manifests alone


def validate(manifest):
    if manifest["apiVersion"] == "keda.sh/v1alpha1":
        getattr(keda, manifest["kind"]).model_validate(manifest, extra="forbid", by_name=False)
    else:
        for version in ("1.30", "1.37"):
            kubernetes_validate.validate(manifest, version, strict=True)


@pytest.mark.parametrize("key", OBJECTS, ids="/".join)
def test_a_manifest_fits_its_schema(key):
    manifest = OBJECTS[key]
    validate(manifest)
    with pytest.raises((ValueError, kubernetes_validate.ValidationError), match="misspelt"):
        validate(manifest | {"spec": manifest["spec"] | {"misspelt": 1}})


def test_the_kustomization_has_every_manifest_and_image():
    files = {path.name for path in (DEPLOY / "kubernetes").iterdir()}
    assert files == {"kustomization.yaml", *KUSTOMIZATION["resources"]}
    used = {container(part)["image"] for part in TARGETS}
    assert {each["name"] for each in KUSTOMIZATION["images"]} == used


def test_selectors_find_their_own_pods():
    for part in TARGETS:
        selector = OBJECTS["Deployment", f"llmbus-{part}"]["spec"]["selector"]
        assert selected(selector["matchLabels"]) == [part]
    budget = OBJECTS["PodDisruptionBudget", "llmbus-gateway"]["spec"]
    assert selected(budget["selector"]["matchLabels"]) == ["gateway"]
    assert selected(OBJECTS["Service", "llmbus-gateway"]["spec"]["selector"]) == ["gateway"]


@either_part
def test_a_pod_runs_as_its_images_user_and_gets_only_variables_that_are_read(part):
    spec = pod(part)["spec"]
    assert spec["securityContext"]["runAsUser"] == int(image(TARGETS[part])["USER"])
    assert spec["enableServiceLinks"] is False
    read = {"LLMBUS_REDIS_URL", "LLMBUS_REDIS_PASSWORD", "LLMBUS_QUEUE", "LLMBUS_API_KEY"}
    if part == "worker":
        read = {f"LLMBUS_{name.upper()}" for name in vars(build_parser().parse_args([]))}
    assert {name for name in environment(part) if name.startswith("LLMBUS_")} <= read


def test_a_worker_has_volumes_where_it_writes():
    volumes = {volume["name"] for volume in pod("worker")["spec"]["volumes"]}
    mounts = container("worker")["volumeMounts"]
    writable = {mount["mountPath"] for mount in mounts if mount["name"] in volumes}
    variables = environment("worker")
    assert {variables["XDG_CACHE_HOME"], variables["HOME"], "/tmp"} <= writable


def test_probes_and_the_service_aim_where_the_processes_listen():
    settings, words = worker_settings(), command("gateway")
    flags = dict(pairwise(words))
    listening = {
        "worker": (settings.metrics_host, settings.metrics_port),
        "gateway": (flags["--host"], int(flags["--port"])),
    }
    for part, address in listening.items():
        [port] = container(part)["ports"]  # Prometheus would scrape a pod once for each
        assert address == ("0.0.0.0", port["containerPort"])
        assert {probe["port"] for probe in probes(part).values()} == {port["name"]}
    [served] = OBJECTS["Service", "llmbus-gateway"]["spec"]["ports"]
    assert served["targetPort"] == container("gateway")["ports"][0]["name"]


def test_grace_periods_outlast_the_drains():
    grace = {part: pod(part)["spec"]["terminationGracePeriodSeconds"] for part in TARGETS}
    assert grace["worker"] >= worker_settings().drain_timeout + HANDING_BACK_SECONDS
    _, pause = container("gateway")["lifecycle"]["preStop"]["exec"]["command"]
    assert grace["gateway"] > int(pause) + GATEWAY_DRAIN_SECONDS


def test_the_scaler_matches_the_workers():
    settings, given = worker_settings(), TRIGGER["metadata"]
    assert TRIGGER["type"] == "redis-streams"
    # The schema takes any key here. With no consumerGroup, the scaler's command is XLEN.
    assert given.keys() == {"address", "databaseIndex", "stream", "streamLength"}
    assert f"redis://{given['address']}/{given['databaseIndex']}" == settings.redis_address
    assert int(given["streamLength"]) == settings.max_batch
    assert "replicas" not in OBJECTS["Deployment", SCALER["scaleTargetRef"]["name"]]["spec"]


# The containers' commands, on loopback


@contextmanager
def running_redis(folder):
    with RedisServer(folder, "--requirepass", SECRET["llmbus", "redis-password"]) as server:
        yield server


@pytest.fixture
def redis_server(tmp_path):
    with running_redis(tmp_path) as server:
        yield server


@contextmanager
def running_worker(server, **changes):
    """On the scripted model. Yields the process and its port."""
    port = free_port()
    variables = environment("worker") | {"LLMBUS_REDIS_URL": server.url} | changes
    variables |= {"LLMBUS_METRICS_HOST": "127.0.0.1", "LLMBUS_METRICS_PORT": str(port)}
    with ProcessWorker(*command("worker")[2:], env=variables) as worker:
        yield worker.ready().process, port


@contextmanager
def running_gateway(server):
    """Yields its port."""
    assert command("gateway")[:2] == ["llmbus", "gateway"]
    flags = [*command("gateway")[2:], "--host", "127.0.0.1", "--port", 0]  # later flags win
    variables = environment("gateway") | {"LLMBUS_REDIS_URL": server.url}
    with commands.gateway(*flags, **variables) as address:
        yield urlsplit(address).port


def fetch(port, path, body=None, key=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def chat(port, text):
    name = worker_settings().served_model_name
    body = {"model": name, "messages": [{"role": "user", "content": text}]}
    status, answer = fetch(port, "/v1/chat/completions", body, API_KEY)
    assert status == 200, answer
    return json.loads(answer)["choices"][0]["message"]["content"]


def failing_probes(part, port):
    return {name for name, probe in probes(part).items() if fetch(port, probe["path"])[0] != 200}


def scaler_reading(server):
    """What KEDA sends, with the password that it is given."""
    authentication = OBJECTS["TriggerAuthentication", TRIGGER["authenticationRef"]["name"]]
    [wanted] = authentication["spec"]["secretTargetRef"]
    login = {wanted["parameter"]: SECRET[wanted["name"], wanted["key"]]}
    with server.client(db=int(TRIGGER["metadata"]["databaseIndex"]), **login) as client:
        return client.xlen(TRIGGER["metadata"]["stream"])


@pytest.mark.extended
def test_probes_pass_and_an_outage_of_redis_restarts_nothing(redis_server):
    with (
        running_worker(redis_server) as (process, worker),
        running_gateway(redis_server) as gateway,
    ):
        assert failing_probes("worker", worker) == failing_probes("gateway", gateway) == set()
        redis_server.stop()
        assert wait_until(lambda: failing_probes("worker", worker)) == {"readinessProbe"}
        assert failing_probes("gateway", gateway) == set()
        process.terminate()
        assert process.wait() == 0


def test_the_first_request_ever_wakes_the_scaler_and_waits_for_its_worker(redis_server):
    assert SCALER["minReplicaCount"] == 0
    with ThreadPoolExecutor() as pool, running_gateway(redis_server) as gateway:
        assert scaler_reading(redis_server) == 0
        answer = pool.submit(chat, gateway, "say hello")
        wait_until(lambda: scaler_reading(redis_server) == 1 or answer.done())
        assert not answer.done(), answer.result()
        with running_worker(redis_server):
            assert answer.result() == "hello"
            wait_until(lambda: scaler_reading(redis_server) == 0)


@pytest.mark.extended
def test_the_scaler_counts_what_runs_and_what_waits_until_it_has_ended(redis_server):
    settings = worker_settings()
    bus = Bus(redis_server.url.replace("//", f"//:{settings.redis_password}@"))
    bus.queue = settings.queue
    names = [f"r{number}" for number in range(3)]
    with running_worker(redis_server, LLMBUS_MAX_BATCH="1") as (process, _):
        for name in names:
            bus.submit(id=name, text="slow 3000", max_new_tokens=15_000, stream=True)
        next(bus.follow(names[0]))
        assert (bus.pending(), scaler_reading(redis_server)) == (1, 3)
        process.terminate()
        assert process.wait() == 0
    assert scaler_reading(redis_server) == 3  # so a worker that stops too soon is replaced

    for name in names:
        bus.submit({"op": "cancel", "id": name})
    with running_worker(redis_server):
        assert [bus.result(name)["finish_reason"] for name in names] == ["cancelled"] * 3
        wait_until(lambda: scaler_reading(redis_server) == 0)


@pytest.mark.extended
def test_a_worker_with_another_model_joins_beside_the_old_one(redis_server):
    with (
        running_gateway(redis_server) as gateway,
        running_worker(redis_server) as (old, _),
        running_worker(redis_server, LLMBUS_MODEL="another/model") as (_, new),
    ):
        assert failing_probes("worker", new) == set()
        old.terminate()
        assert old.wait() == 0
        assert chat(gateway, "say hello") == "hello"


# Prometheus and Grafana


def target_labels(job, part):
    """What a job's relabelling gives to every series of a pod."""
    discovered = {"__meta_kubernetes_pod_name": f"llmbus-{part}-0"}
    for name, value in pod(part)["metadata"]["labels"].items():
        discovered["__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", name)] = value
    return {
        rule["target_label"]: ";".join(discovered[name] for name in rule["source_labels"])
        for rule in job["relabel_configs"]
    }


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """The labels of each series that the jobs would store, by the metric's name."""
    found = {}
    with (
        running_redis(tmp_path_factory.mktemp("redis")) as server,
        running_worker(server) as (_, worker),
        running_gateway(server) as gateway,
    ):
        for job in PROMETHEUS["scrape_configs"]:
            [discovery] = job["kubernetes_sd_configs"]
            assert discovery["namespaces"]["names"] == [KUSTOMIZATION["namespace"]]
            [selector] = discovery["selectors"]
            [part] = selected(dict(pair.split("=") for pair in selector["label"].split(",")))
            port = {"worker": worker, "gateway": gateway}[part]
            status, page = fetch(port, "/metrics", key="authorization" in job and API_KEY)
            assert status == 200
            for family in text_string_to_metric_families(page):
                for sample in family.samples:
                    labels = sample.labels | target_labels(job, part)
                    found.setdefault(sample.name, []).append(labels)
    return found


def labels_of(node, series):
    """The labels on an expression's result. Fails on a metric, label or value that is not there."""
    match node:
        case promql.VectorSelector():
            assert node.name in series
            for matcher in node.matchers.matchers:
                values = {labels.get(matcher.name) for labels in series[node.name]}
                assert set(matcher.value.split("|")) <= values, node
            return set(series[node.name][0])
        case promql.MatrixSelector():
            return labels_of(node.vector_selector, series)
        case promql.AggregateExpr():
            kept = set(node.modifier.labels if node.modifier else ())
            assert kept <= labels_of(node.expr, series), node
            return kept
        case promql.BinaryExpr():
            left = labels_of(node.lhs, series)
            if not isinstance(node.rhs, promql.NumberLiteral):
                assert left == labels_of(node.rhs, series), node  # or no two series would pair up
            return left
        case promql.Call():
            labels = labels_of(node.args[-1], series)
            if node.func.name == "histogram_quantile":
                labels.remove("le")
            return set() if node.func.name == "absent" else labels
    raise AssertionError(f"add a case for {node}")


@pytest.mark.parametrize("rule", ALERTS, ids=lambda rule: rule["alert"])
def test_an_alert_uses_series_that_exist_and_is_in_the_manual(series, rule):
    labels = labels_of(promql.parse(rule["expr"]), series)
    assert set(re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))) <= labels
    assert re.search(rf"^\| `{rule['alert']}` \|.*\| {rule['for']} \|$", MANUAL, re.M)


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_a_panel_uses_series_that_exist(series, panel):
    assert panel["targets"]
    for target in panel["targets"]:
        text = target["expr"].replace("$queue", worker_settings().queue)
        labels = labels_of(promql.parse(text.replace("$__rate_interval", "1m")), series)
        assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= labels


def test_the_dashboard_offers_the_queue(series):
    variables = {each["name"]: each["query"] for each in DASHBOARD["templating"]["list"]}
    name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variables["queue"]).groups()
    assert [labels[label] for labels in series[name]] == [worker_settings().queue]
