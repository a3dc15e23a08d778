"""A gateway's callers: OpenAI's client, and bare HTTP."""

import http.client
import json

import openai

from tests.support.servers import wait_until


def user(text):
    return [{"role": "user", "content": text}]


def connect(address, key="unused"):
    return openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0)


def send(address, path, body=None, **headers):
    link = http.client.HTTPConnection(address.removeprefix("http://"), timeout=120)
    data = json.dumps(body) if isinstance(body, dict) else body
    link.request("GET" if body is None else "POST", path, data, headers)
    return link


def fetch(address, path, body=None, **headers):
    link = send(address, path, body, **headers)
    response = link.getresponse()
    response.text = response.read().decode()
    link.close()
    return response


def server_sent(text):
    """The data of events that have a name, which must be their type."""
    events = []
    for block in filter(None, text.replace(": keep-alive\n\n", "").split("\n\n")):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def holding(redis, text):
    """The keys, of any queue, that have this text anywhere in their value."""
    readers = {
        b"string": redis.get,
        b"hash": redis.hgetall,
        b"set": redis.smembers,
        b"list": lambda key: redis.lrange(key, 0, -1),
        b"zset": lambda key: redis.zrange(key, 0, -1),
        b"stream": redis.xrange,
        b"none": lambda _: "",
    }
    return [key for key in redis.scan_iter() if text in repr(readers[redis.type(key)](key))]


def replies(bus):
    return bus.redis.keys(bus.key("reply:*"))


def chat_line(name, text, **fields):
    body = {"messages": user(text), **fields}
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}


def submit_batch(client, lines, endpoint="/v1/chat/completions"):
    data = "\n".join(each if isinstance(each, str) else json.dumps(each) for each in lines)
    file = client.files.create(file=("input.jsonl", data.encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


def under_way(client, batch):
    """Waits for its first results, and returns how many there are."""
    return wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed)


def end_lease(bus, batch):
    """Spares a test the wait for the lease of a gateway that was killed."""
    bus.redis.delete(bus.key(f"gateway:lease:{batch.id}"))


def finished(client, batch):
    def ended():
        found = client.batches.retrieve(batch.id)
        return found.status in ("completed", "failed", "expired", "cancelled") and found

    return wait_until(ended)


def results(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).content.splitlines()]
