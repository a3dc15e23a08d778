"""The HTTP gateway: OpenAI's and Anthropic's APIs, served by a client of the Redis queues.

It loads no model and keeps all its state in Redis, so any number of gateways can serve the same
queues. `cli/gateway.py` starts one. A request passes through these modules in order:

- `guard.py` checks the API key and the limits, and `app.py` finds the route.
- The API's own module (`chat.py`, `completions.py`, `messages/`, `retrieval.py` or `responses/`)
  reads the body with `bodies.py`, and translates it to a worker's request.
- `models.py` finds the queue that serves the model, `attachments.py` makes blobs of any images and
  documents, and `caller.py` sends the request there.
- The API's module translates the reply back, and `sse.py` writes it if it is a stream.

To add a route:

- If it is a POST that asks a model, write `async def answer(body, caller)` in a module of its own
  (`retrieval.py` is the shortest example), and add it to `ENDPOINTS` in `endpoints.py`.
- For any other route, add a handler to the list of routes in `create_app`, in `app.py`.

`batches/` serves `/v1/files` and `/v1/batches`, and `page/` is the chat page.
"""
