"""Tokenizers as plain data, against the transformers tokenizers that they were made from."""

import subprocess
import sys

import msgspec
import pytest
import sentencepiece
import tokenizers
import transformers
from jinja2.exceptions import SecurityError

from llmbus.model_files.tokenizer.from_transformers import HfTokenizer, spec_from_hf
from llmbus.model_files.tokenizer.spec import SpecTokenizer, TokenizerSpec
from tests.support.chats import rendered_by_both
from tests.support.gguf_vocabulary import random_texts, train_sentencepiece
from tests.support.models import SMOL, load, save_tiny, tiny_tokenizer

HI = [{"role": "user", "content": "Hi"}]


def stored(source, *arguments):
    data = msgspec.msgpack.encode(spec_from_hf(source, *arguments))
    return SpecTokenizer(msgspec.msgpack.decode(data, type=TokenizerSpec))


def with_only_tokenizer_model(folder):
    save_tiny(folder, vocab_size=1500)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    (folder / "tokenizer.model").write_bytes(train_sentencepiece())
    return folder


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_a_stored_spec_does_what_its_source_does(tmp_path, kind):
    name = SMOL if kind == "byte-level" else with_only_tokenizer_model(tmp_path)
    source = transformers.AutoTokenizer.from_pretrained(name)
    source.add_tokens(["<think>"])
    source.backend_tokenizer.enable_truncation(4)
    ours = stored(source)
    assert ours.added_tokens == {"<think>": len(source) - 1}
    assert ours.special_tokens[source.eos_token] == source.eos_token_id
    assert ours.get_vocab() == source.get_vocab()
    for text in random_texts(300, [*ours.special_tokens, "<think>"]):
        ids = source.encode(text, add_special_tokens=False)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == source.decode(ids, clean_up_tokenization_spaces=False)
    found, expected = rendered_by_both(ours, source)
    assert found == expected


def test_what_the_model_adds_to_the_spec():
    source = tiny_tokenizer()
    source.bos_token, source.add_bos_token, source.add_eos_token = "<|endoftext|>", True, True
    ours = stored(source, [1], 200)
    assert (ours.prefix, ours.suffix, ours.eos_ids, ours.size) == ([0], [2], {1, 2}, 200)
    assert ours.for_constraints().vocab_size == len(source)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }}{{ tools | tojson(indent=1, sort_keys=true) }}{{ documents }}",
        "{{ messages | tojson(true, separators=(',', ':')) }}{{ eos_token }}{{ bos_token }}",
        "{{ raise_exception('no') if tools }}{{ strftime_now('%Y') }}",
        "{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\nx{% endfor %}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = n.self %}{{ dict(a=n.a) }}",
        "{{ dict.fromkeys('ab') }}{{ add_generation_prompt }}",
        {"default": "usual", "tool_use": "with tools", "rag": "never"},
        {"tool_use": "with tools"},
    ],
)
def test_templates_render_as_in_transformers(template):
    source = tiny_tokenizer(template)
    found, expected = rendered_by_both(stored(source), source)
    assert found == expected
    assert any(isinstance(text, str) for text in found)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ messages.clear() }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n._x = 1 %}",
    ],
)
def test_templates_run_in_a_sandbox(template):
    with pytest.raises(SecurityError):
        stored(tiny_tokenizer(template)).render_chat(HI, None, prompt=True)


def test_a_broken_template_fails_only_chats():
    ours = stored(tiny_tokenizer("{% if"))
    assert ours.decode(ours.encode("Hi")) == "Hi"
    with pytest.raises(Exception, match="end of template"):
        ours.render_chat(HI, None, prompt=True)


def test_a_slow_tokenizer_has_no_spec_and_still_works():
    source = transformers.ByT5Tokenizer(chat_template="{{ messages[0].content }}{{ eos_token }}")
    assert spec_from_hf(source) is None
    ours = HfTokenizer(source)
    assert ours.encode("é</s>") == [0xC3 + 3, 0xA9 + 3, 1]
    assert ours.decode(ours.encode("a , é</s>")) == "a , é</s>"
    assert (ours.suffix, ours.render_chat(HI, None, prompt=True)) == ([1], "Hi</s>")
    with pytest.raises(ValueError, match="not a fast tokenizer"):
        ours.for_constraints()


def test_a_chat_format_in_python_has_no_spec_and_still_works():
    class Own(transformers.PreTrainedTokenizerFast):
        def apply_chat_template(self, conversation, **options):
            return conversation[0]["content"].upper()

    source = Own(tokenizer_object=tiny_tokenizer().backend_tokenizer, eos_token="<|im_end|>")
    assert spec_from_hf(source) is None
    assert HfTokenizer(source).render_chat(HI, None, prompt=True) == "HI"
    assert HfTokenizer(source).for_constraints().eos_tokens == [2]


def test_splitting_special_tokens_is_a_setting_that_the_json_lacks():
    source = tiny_tokenizer()
    source.split_special_tokens = True
    assert spec_from_hf(source) is None


def test_a_step_in_python_has_no_spec_and_still_works():
    class Upper:
        def normalize(self, text):
            text.uppercase()

    source = tiny_tokenizer()
    source.backend_tokenizer.normalizer = tokenizers.normalizers.Normalizer.custom(Upper())
    assert spec_from_hf(source) is None
    assert HfTokenizer(source).encode("hi") == tiny_tokenizer().encode("HI")


def test_a_checkpoint_with_only_tokenizer_model_loads(tmp_path):
    tokenizer = load(with_only_tokenizer_model(tmp_path)).tokenizer
    pieces = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece())
    text = "The queue holds 12 requests from 東京."
    assert tokenizer.encode(text) == pieces.encode(text)


def test_running_a_spec_imports_neither_transformers_nor_torch():
    program = """
import sys, msgspec
from llmbus.model_files.tokenizer import from_gguf, from_transformers, loading, spec as module
from llmbus.model_files.gguf import file
ours = module.SpecTokenizer(msgspec.json.decode(sys.stdin.read(), type=module.TokenizerSpec))
ours.encode(ours.render_chat([{"role": "user", "content": "Hi"}], None, prompt=True))
ours.for_constraints()
print(sorted({"transformers", "torch", "tokenizers"} & sys.modules.keys()))
"""
    spec = msgspec.json.encode(spec_from_hf(tiny_tokenizer()))
    output = subprocess.check_output([sys.executable, "-c", program], input=spec)
    assert output.strip() == b"['tokenizers']"
