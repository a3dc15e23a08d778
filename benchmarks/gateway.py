"""What the gateway adds to a request, and how it holds many streams. The model costs nothing.

python -m benchmarks.gateway
"""

import argparse
import asyncio
import json
import statistics
import time

import psutil

from benchmarks import machine
from benchmarks.bus import cpu_seconds, serving
from tests.support.commands import doomed_gateway
from tests.support.scripted import counted

BODIES = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/responses": lambda text: {"input": text},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}]},
}


def request(path, body):
    """A bare client, so that the time is the gateway's."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


async def added_time(bus, port, rounds):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def through(path):
        writer.write(request(path, BODIES[path]("say hi")))
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))

    times = {way: [] for way in ("the queue alone", *BODIES)}
    for _ in range(rounds):
        for way, found in times.items():
            await asyncio.sleep(0.005)
            began = time.perf_counter()
            if way in BODIES:
                await through(way)
            else:
                bus.result(bus.submit(BODIES["/v1/messages"]("say hi")))
            found.append(1000 * (time.perf_counter() - began))
    medians = {way: statistics.median(found) for way, found in times.items()}
    alone = medians.pop("the queue alone")
    print(f"the queue alone: {alone:.1f} ms at the median")
    for path, median in medians.items():
        print(f"{path} adds {median - alone:.1f} ms")


async def many_streams(gateway, count):
    open_now = most_open = 0

    async def one():
        nonlocal open_now, most_open
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        path = "/v1/chat/completions"
        writer.write(request(path, BODIES[path]("slow 40") | {"stream": True}))
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
        open_now += 1
        most_open = max(most_open, open_now)
        text = await reader.readuntil(b"[DONE]")
        open_now -= 1
        writer.close()
        events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith(b"data: {")]
        said = "".join(event["choices"][0]["delta"].get("content", "") for event in events)
        assert said == counted(40), said
        return len(said)  # The scripted model's tokens are bytes.

    began, used = time.perf_counter(), cpu_seconds(gateway)
    tokens = sum(await asyncio.gather(*(one() for _ in range(count))))
    seconds, used = time.perf_counter() - began, cpu_seconds(gateway) - used
    memory = psutil.Process(gateway.pid).memory_info().rss >> 20
    print(
        f"{count:,} streams, {most_open:,} open at once, all whole: "
        f"{tokens / seconds:,.0f} tokens a second, "
        f"{used / tokens * 1e6:.0f} us of the gateway's CPU each, {memory} MiB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--streams", type=int, default=1000)
    options = parser.parse_args()
    print(machine.name("cpu"))
    with serving("--max-batch", 1024) as (bus, _, _), doomed_gateway(bus=bus) as gateway:
        asyncio.run(added_time(bus, gateway.port, options.rounds))
        asyncio.run(many_streams(gateway, options.streams))


if __name__ == "__main__":
    main()
