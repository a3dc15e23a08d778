"""The table of POST routes that ask a model. Add a new route of that kind here.

`app.py` serves each entry over HTTP, and a batch can use those that `batches/routes.py` lists.
"""

from llmbus.gateway import chat, completions, messages, responses, retrieval
from llmbus.gateway.caller import Endpoint
from llmbus.gateway.responses.writer import PREFIX

ENDPOINTS = {
    "/v1/chat/completions": Endpoint("chatcmpl-", chat.answer),
    "/v1/responses": Endpoint(PREFIX, responses.create),
    "/v1/responses/input_tokens": Endpoint("count_", responses.count_tokens),
    "/v1/responses/compact": Endpoint("compact_", responses.compact),
    "/v1/messages": Endpoint("msg_", messages.answer),
    "/v1/messages/count_tokens": Endpoint("count_", messages.count_tokens),
    "/v1/completions": Endpoint("cmpl-", completions.answer),
    "/v1/embeddings": Endpoint("embed-", retrieval.embeddings),
    # Clients differ on the path, by the server that they were written for.
    **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], Endpoint("rerank-", retrieval.rerank)),
}
