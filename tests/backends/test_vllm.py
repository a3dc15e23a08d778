"""What only vLLM refuses, and how it ends."""

import json
import shutil

import pytest

FRANCE = {"prompt": "The capital of France is", "max_new_tokens": 1}


@pytest.fixture(autouse=True)
def still_running(vllm):
    assert vllm.worker.process.poll() is None, vllm.worker.log[-4000:]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"temperature": 2.5}, "temperature"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        ({"num_beams": 2, "regex": "a+"}, "beam search"),
        ({"num_beams": 2, "repetition_penalty": 1.2}, "beam search"),
    ],
)
def test_what_it_cannot_honour_is_unsupported(vllm, fields, named):
    refused, good = vllm.bus.ask_all([FRANCE | fields, FRANCE])
    assert refused["error"]["code"] == "unsupported" and named in refused["error"]["message"]
    assert good["text"] == " Paris"


@pytest.mark.parametrize("fault", ["truncated", "use_dora", "rank_pattern"])
def test_an_adapter_it_cannot_run_harms_no_other_request(vllm, fault):
    folder = shutil.copytree(vllm.adapter_dir / "tuned", vllm.adapter_dir / fault)
    config = json.loads((folder / "adapter_config.json").read_text())
    if fault == "truncated":
        (folder / "adapter_model.safetensors").write_bytes(b"short")
    else:
        config[fault] = {"use_dora": True, "rank_pattern": {"q_proj": 4}}[fault]
    (folder / "adapter_config.json").write_text(json.dumps(config))
    refused, good = vllm.bus.ask_all([FRANCE | {"adapter": fault}, FRANCE])
    assert refused["error"]["code"] == "unsupported"
    assert good["text"] == " Paris"


def test_a_dead_engine_ends_the_worker(vllm):
    reply = vllm.bus.ask(FRANCE | {"max_new_tokens": 333})
    assert reply["error"]["code"] == "internal"
    assert vllm.worker.process.wait(120) == 1
    assert "the engine broke" in vllm.worker.log
