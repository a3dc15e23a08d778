"""vLLM brings mistral-common, which changes what transformers makes of a tekken.json."""

import base64
import json

from tests.backends.conftest import in_vllm_venv
from tests.support.models import save_tiny

SPECIAL_TOKENS = 100


def save_mistral(folder):
    """After the special tokens, a byte a token."""
    size = SPECIAL_TOKENS + 256
    save_tiny(folder, "mistral", vocab_size=size, head_dim=32, bos_token_id=1, sliding_window=None)
    for file in [*folder.glob("tokenizer*"), folder / "chat_template.jinja"]:
        file.unlink()
    config = {"pattern": r"\s+|\S+", "version": "v3", "num_vocab_tokens": 256}
    config |= {"default_vocab_size": size, "default_num_special_tokens": SPECIAL_TOKENS}
    vocab = [
        {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
        for byte in range(256)
    ]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    return folder


def test_mistral_with_tekken_is_served(server, tmp_path):
    flags = [save_mistral(tmp_path / "m"), "--backend", "vllm", "--torch-dtype", "fp32"]
    flags += ["--cache-memory", "64MiB", "--engine-args=--enforce-eager"]
    with in_vllm_venv(server, tmp_path, *flags) as served:
        bos, inst, end_inst, hi = 1, 3, 4, [SPECIAL_TOKENS + byte for byte in b"Hi"]
        assert served.bus.ask(op="tokenize", prompt="Hi")["tokens"] == [bos, *hi]
        assert served.bus.ask(op="tokenize", text="Hi")["tokens"] == [bos, inst, *hi, end_inst]
        assert served.bus.ask(text="Hi", choices=["yes", "no"])["text"] in ("yes", "no")
