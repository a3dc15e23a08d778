"""`/v1/embeddings` in OpenAI's form, and `/v1/rerank` in the form of Cohere and Jina."""

from typing import Any

from llmbus.client import Reply
from llmbus.gateway.bodies import Body, Json, without_none
from llmbus.gateway.caller import Caller
from llmbus.gateway.errors import unsupported
from llmbus.gateway.request_fields import cache_salt
from llmbus.gateway.response_fields import notices_of

_PASSED_THROUGH = "truncate", "normalize", "priority"


async def embeddings(body: Body, caller: Caller) -> Json:
    texts = body.require("input", str | list[Any])
    if texts and isinstance(texts[0], int | list):
        # Such ids come from tiktoken, and would mean other words to any model here.
        cure = "send texts. In LangChain, set check_embedding_ctx_length=False"
        raise unsupported(f"input holds token ids; {cure}", "input")
    options = body.take_unchecked(
        *_PASSED_THROUGH, "dimensions", "encoding_format", "prompt_name"
    ) | cache_salt(body)
    model = await caller.models.find(body.close(), "embed")
    reply = await caller.ask(model, {"op": "embed", "input": texts, **options})
    found = enumerate(reply.embeddings or ())
    records = [{"object": "embedding", "index": i, "embedding": each} for i, each in found]
    head = {"object": "list", "model": model.name, "vector_space": reply.vector_space}
    return head | {"data": records, **_usage_fields(reply)}


async def rerank(body: Body, caller: Caller) -> Json:
    query, documents = body.require("query", str), body.require("documents", list[Any])
    texts = [each.get("text") if isinstance(each, dict) else each for each in documents]
    echoes = body.take("return_documents", bool)
    # Cohere's contract cuts a long document, and never the query.
    options = (
        {"truncate": "documents"}
        | body.take_unchecked(*_PASSED_THROUGH, "top_n")
        | cache_salt(body)
    )
    model = await caller.models.find(body.close(), "rerank")
    reply = await caller.ask(model, {"op": "rerank", "query": query, "documents": texts, **options})
    results = [
        {"index": each.index, "relevance_score": each.score}
        | ({"document": {"text": texts[each.index]}} if echoes else {})
        for each in reply.ranking or ()
    ]
    return {"id": caller.id, "model": model.name, "results": results, **_usage_fields(reply)}


def _usage_fields(reply: Reply) -> Json:
    tokens = reply.usage.prompt_tokens if reply.usage else 0
    cut = without_none({"truncated_inputs": reply.truncated_inputs}) | notices_of([reply])
    return {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}, **cut}
