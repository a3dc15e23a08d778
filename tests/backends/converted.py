"""GGUF files of tiny random models, written by llama.cpp's own converter and quantizer."""

import ctypes
import json
from pathlib import Path

import llama_cpp
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

from benchmarks.random_models import use_published_layer_types
from tests.backends.prepare import SMOL, convert
from tests.support.families import save_family
from tests.support.mtp import add_mtp


def gemma_tokenizer():
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["▁", "a", "▁a"]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", bos_token="<bos>"
    )


def converted(folder, name, mtp=False, **options):
    # The converter knows only real tokenizers, and for Gemma 4 and Phi only their own kinds.
    smol = "gemma4" not in name
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL) if smol else gemma_tokenizer()
    save_family(folder, name, vocab_size=len(tokenizer), **options)
    tokenizer.save_pretrained(folder)
    if "phi" in name:  # or the converter looks for a SentencePiece model
        file = folder / "tokenizer_config.json"
        about = json.loads(file.read_text())
        file.write_text(json.dumps(about | {"tokenizer_class": "GPT2Tokenizer"}))
    use_published_layer_types(folder)
    if mtp:
        add_mtp(folder)
    more = ["--no-mtp"] if not mtp and ("qwen3.5" in name or name == "qwen3-next") else []
    program = Path(__file__).with_name("any_tokenizer.py")
    convert("hf", folder, "f32", folder / "f32.gguf", *more, program=program)
    return folder / "f32.gguf"


def quantized(source, kind):
    options, target = (
        llama_cpp.llama_model_quantize_default_params(),
        source.with_stem(f"as-{kind}"),
    )
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}")
    options.allow_requantize = True
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)) == 0
    return target
