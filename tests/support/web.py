"""A gateway's callers: OpenAI's client, and bare HTTP."""

import http.client
import json

import openai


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
