"""Drafts from the MTP layer of a file that llama.cpp converted, against its own and plain torch's.

The suite does not build llama-server, so set LLAMA_SERVER to one for the comparison with it.
"""

import json
import os
import re
import subprocess
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from llmbus.engine.jobs import Job
from tests.backends.converted import converted
from tests.support.adapters import tokens_of
from tests.support.models import generate, load
from tests.support.mtp import ForcedAcceptance, ReferenceMtp, load_drafting
from tests.support.servers import free_port, wait_until

JOB, LENGTH = Job(tokens_of(40), 24), 3
SERVER = os.environ.get("LLAMA_SERVER")


@pytest.fixture(scope="module", params=["qwen3.5", "qwen3.5-moe", "qwen3-next"])
def drafted(request, tmp_path_factory):
    """Returns the file, its text, and the draft after each number of known tokens."""
    file = converted(tmp_path_factory.mktemp("mtp"), request.param, mtp=True)
    replies = generate(load(file, backend="native", no_speculation=True).backend, [JOB])
    backend = load_drafting(file, backend="native").backend
    forcing = ForcedAcceptance(backend, rate=0)
    forcing.expect([JOB], replies)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmbus.engine.mtp_pacing.MtpCost.best_length", lambda *a: min(LENGTH, a[-1]))
        patch.setattr("llmbus.engine.drafts.Drafter.is_confident", lambda *_: False)
        assert generate(backend, [JOB]) == replies
    return file, forcing.texts[JOB], dict(forcing.drafts[JOB])


def test_drafts_are_those_of_the_checkpoint(drafted):
    file, text, drafts = drafted
    ReferenceMtp(file.parent).assert_drafts(text, drafts.items())


@pytest.mark.skipif(not SERVER, reason="set LLAMA_SERVER")
def test_drafts_are_those_of_llama_server(drafted):
    file, text, ours = drafted
    reply, theirs = llama_server_drafts(file)
    assert [*JOB.prompt, *reply] == text
    whole = [known for known in theirs if len(ours.get(known, ())) == LENGTH]
    assert len(whole) > 15
    assert [theirs[known] for known in whole] == [ours[known] for known in whole]


def llama_server_drafts(file):
    """Returns its reply, and its drafts, which it tells only its debug log."""
    port, log = free_port(), file.with_suffix(".log")
    flags = ["-m", file, "--host", "127.0.0.1", "--port", port, "-c", 256, "-np", 1, "-t", 1, "-v"]
    flags += ["--spec-type", "draft-mtp", "--spec-draft-n-max", LENGTH, "--spec-draft-p-min", 0]
    flags += ["--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32"]
    body = {"prompt": JOB.prompt, "n_predict": JOB.max_new_tokens, "temperature": 0}
    data = json.dumps(body | {"return_tokens": True}).encode()
    with (
        log.open("w") as output,
        subprocess.Popen([SERVER, *map(str, flags)], stdout=output, stderr=output) as server,
    ):
        try:
            wait_until(lambda: b"listening on" in log.read_bytes() or server.poll() is not None)
            request = Request(f"http://127.0.0.1:{port}/completion", data)
            with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
                reply = json.load(response)["tokens"]
        finally:
            server.terminate()
    drafts, draft = {}, []
    pattern = rb"draft candidate +0, pos +\d+: +(\d+)|called impl draft-mtp, hist size = (\d+)"
    for token, before in re.findall(pattern, log.read_bytes()):
        if token:
            draft.append(int(token))
        else:
            drafts[int(before) + 1], draft = draft, []
    return reply, drafts
