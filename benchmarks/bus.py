"""What the bus itself carries: one worker process, on a model that ends every reply at once.

    python -m benchmarks.bus
    python -m benchmarks.bus --appendfsync no-file everysec always --idle 0 --flood 0

The figures include parsing, the template, the model thread, metrics and the log line.
"""

import argparse
import contextlib
import signal
import statistics
import tempfile
import time

import psutil

from tests.support.servers import RedisServer, wait_until
from tests.support.workers import Bus, ProcessWorker, encode

REQUEST = {"text": "say "}


def cpu_seconds(process):
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


@contextlib.contextmanager
def serving(*flags, fsync="no-file"):
    options = () if fsync == "no-file" else ("--appendonly", "yes", "--appendfsync", fsync)
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder, *options) as server:
        bus = Bus(server.url)
        worker = ProcessWorker(*bus.flags, *flags)
        try:
            yield bus, worker.ready().process, server.process
        finally:
            worker.kill()


def submit_all(bus, count, request):
    pipeline = bus.redis.pipeline(transaction=False)
    for _ in range(count):
        pipeline.xadd(bus.key("requests"), {"json": encode(request)})
    return [name.decode() for name in pipeline.execute()]


def backlog(fsync, count):
    with serving(fsync=fsync) as (bus, worker, server):
        worker.send_signal(signal.SIGSTOP)
        empty = bus.redis.info("memory")["used_memory"]
        names = submit_all(bus, count, REQUEST)
        began, used = time.perf_counter(), [cpu_seconds(worker), cpu_seconds(server)]
        worker.send_signal(signal.SIGCONT)
        bus.result(names[-1])
        wait_until(lambda: not bus.redis.xlen(bus.key("requests")))
        seconds = time.perf_counter() - began
        used = [cpu_seconds(worker) - used[0], cpu_seconds(server) - used[1]]
        assert all(bus.result(name)["finish_reason"] == "stop" for name in names)
        kept = (bus.redis.info("memory")["used_memory"] - empty) / count
        size = len(bus.redis.xrange(bus.key(f"reply:{names[0]}"))[0][1][b"json"])
    ours, theirs = (each / count * 1e6 for each in used)
    print(
        f"{count:,} queued: {count / seconds:,.0f} requests a second; "
        f"CPU a request: {ours:.0f} us in the worker, {theirs:.0f} us in Redis; "
        f"Redis keeps {kept:,.0f} bytes for a reply of {size}"
    )


def latency(fsync, rounds):
    def measure(label, ask):
        times = []
        for _ in range(rounds):
            time.sleep(0.005)
            began = time.perf_counter()
            ask()
            times.append((time.perf_counter() - began) * 1000)
        middle, tail = statistics.median(times), statistics.quantiles(times, n=100)[-1]
        print(f"round trip, {label}: median {middle:.2f} ms, 99th percentile {tail:.2f} ms")

    with serving(fsync=fsync) as (bus, _, _):
        measure("the client's two commands alone", lambda: (bus.redis.ping(), bus.redis.ping()))
        measure("queue", lambda: bus.result(bus.submit(REQUEST)))
        measure("channel", lambda: bus.ask(REQUEST))
        measure("channel with an id", lambda: bus.ask(REQUEST | {"id": "a"}))


def idle(fsync, seconds):
    with serving(fsync=fsync) as (_, worker, _):
        before = cpu_seconds(worker)
        time.sleep(seconds)
        print(f"idle: {(cpu_seconds(worker) - before) / seconds:.2%} of a core")


def flood(fsync, count):
    """Sends five waves of requests to a full worker, whose memory should not grow with them."""
    request = {"text": "slow 3000", "max_new_tokens": 15_000, "metadata": "x" * 1000}
    with serving("--max-batch", 1, "--max-waiting", 100, fsync=fsync) as (bus, worker, _):
        bus.listen()
        sizes = []
        for _ in range(5):
            for _ in range(0, count, 500):
                names = submit_all(bus, 500, request)
                for n in range(500):
                    bus.publish(request | {"id": n})
                assert bus.result(names[-1])["error"]["code"] == "overloaded"
                bus.receive_all(500)
            sizes.append(psutil.Process(worker.pid).memory_info().rss >> 20)
    print(f"flood: worker MiB after each {2 * count:,} refused requests: {sizes}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--queued", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--rounds", type=int, default=500, help="of each round trip")
    parser.add_argument("--idle", type=float, default=20, help="seconds")
    parser.add_argument("--flood", type=int, default=5000, help="requests a wave and transport")
    parser.add_argument(
        "--appendfsync", nargs="+", choices=["no-file", "everysec", "always"], default=["no-file"],
        help="how Redis syncs its append-only file, which lies in $TMPDIR",
    )  # fmt: skip
    options = parser.parse_args()
    for fsync in options.appendfsync:
        print(f"appendfsync {fsync}")
        for count in options.queued:
            backlog(fsync, count)
        latency(fsync, options.rounds)
        if options.idle:
            idle(fsync, options.idle)
        if options.flood:
            flood(fsync, options.flood)


if __name__ == "__main__":
    main()
