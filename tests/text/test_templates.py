import logging

import pytest

from llmbus.model_files.tokenizer.from_transformers import HfTokenizer
from llmbus.protocol import RequestError, StartupError, read_request
from llmbus.settings import Settings
from llmbus.text.compat.catalog import built_in, load_catalog
from llmbus.text.prompters import Prompters
from llmbus.text.tool_prompts import GO_ON
from tests.support.models import CHATML, tiny_tokenizer
from tests.support.scripted import END, START, ByteTokenizer, scripted
from tests.support.workers import encode

CHATML_TURNS = f"{START}system\nS{END}\n{START}user\nU{END}\n{START}assistant\nA{END}\n"
CHATML_TURNS += f"{START}user\nV{END}\n{START}assistant\n"
COHERE = "<|START_OF_TURN_TOKEN|><|{}_TOKEN|>{}<|END_OF_TURN_TOKEN|>".format
LLAMA3 = "<|start_header_id|>{}<|end_header_id|>\n\n{}<|eot_id|>".format
# System S, user U, assistant A, user V. "…" is a preamble, and $ the tokenizer's EOS.
CONVERSATIONS = {
    "default": "<|System|>:S\n<|User|>:U\n<|Bot|>:A$\n<|User|>:V\n<|Bot|>:",
    "zephyr": "<|system|>\nS\n<|user|>\nU\n<|assistant|>\nA$\n<|user|>\nV\n<|assistant|>\n",
    "internlm_chat": "<|System|>:S\n<|User|>:U<eoh>\n<|Bot|>:A<eoa>\n<|User|>:V<eoh>\n<|Bot|>:",
    "internlm2_chat qwen_chat minicpm3": CHATML_TURNS,
    "moss_sft": "S\n<|Human|>: U<eoh>\nA<eom>\n<|Human|>: V<eoh>\n",
    "llama2_chat": "[INST] <<SYS>>\n …\nS\n<</SYS>>\n [/INST] [INST] U [/INST]A$\n[INST] V [/INST]",
    "code_llama_chat": "S\n[INST] U [/INST]A$[INST] V [/INST]",
    "mistral mixtral deepseek_moe": "[INST] S [/INST]\n[INST] U [/INST]A$\n[INST] V [/INST]",
    "chatglm2": "S\n[Round 1]\n\n问：U\n\n答：A$\n\n[Round 2]\n\n问：V\n\n答：",
    "chatglm3": "<|system|>\nS<|user|>\nU<|assistant|>\nA$\n<|user|>\nV<|assistant|>\n",
    "baichuan_chat": "S\n<reserved_102>U<reserved_103>A$\n<reserved_102>V<reserved_103>",
    "baichuan2_chat": "S\n<reserved_106>U<reserved_107>A$\n<reserved_106>V<reserved_107>",
    "vicuna wizardlm": "… S\n USER: U ASSISTANT:A$\nUSER: V ASSISTANT:",
    "wizardcoder": "…\n\nS\n ### Instruction:\nU\n\n### Response:A$\n\n"
    "### Instruction:\nV\n\n### Response:",
    "deepseek_coder deepseekcoder": "… S\n### Instruction:\nU\n### Response:\nA$\n"
    "### Instruction:\nV\n### Response:\n",
    "deepseek_v2": "S\n\nUser: U\n\nAssistant: A<｜end▁of▁sentence｜>User: V\n\nAssistant: ",
    "minicpm": "<用户> U <AI>A$\n<用户> V <AI>",
    "gemma": CHATML_TURNS.replace(START, "<start_of_turn>")
    .replace(END, "<end_of_turn>")
    .replace("assistant", "model"),
    "cohere_chat": COHERE("SYSTEM", "S")
    + COHERE("USER", "U")
    + COHERE("CHATBOT", "A")
    + COHERE("USER", "V")
    + "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
    "llama3_chat": LLAMA3("system", "S")
    + LLAMA3("user", "U")
    + LLAMA3("assistant", "A")
    + LLAMA3("user", "V")
    + "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "phi3_chat": "<|system|>\nS<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\nA<|end|>\n"
    "<|user|>\nV<|end|>\n<|assistant|>\n",
}
EXPECTED = {name: text for names, text in CONVERSATIONS.items() for name in names.split()}


def render(fields, tokenizer=None, context=10_000, **flags):
    settings = Settings(**flags)
    catalog = load_catalog(settings.templates_from)
    request = read_request(encode(fields)).request
    prompter = Prompters(settings, catalog, tokenizer or ByteTokenizer()).choose(request)
    return prompter.prompt(request, [], context, reply_tokens=8)


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


@pytest.mark.parametrize("name", built_in().prompt)
def test_every_named_format(name):
    text = render({"messages": chat("U", "A", "V")}, prompt_template=name, system="S").text
    before, _, after = EXPECTED[name].replace("$", END).rpartition("…")
    assert text.startswith(before) and text.endswith(after)
    assert (text == after) == ("…" not in EXPECTED[name])


# The first tier has the model's own format, one without system text, and two of XTuner's.
QUICK_FORMATS = ("auto", "minicpm", "llama2_chat", "chatglm2")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK_FORMATS else pytest.mark.extended)
        for name in [*built_in().prompt, "auto"]
    ],
)
def test_a_long_history_loses_its_oldest_whole_turns_and_keeps_the_system_text(start, name):
    bus = start("--prompt-template", name, "--max-context", 700, "--max-new-tokens", 3)
    reply = {} if name == "minicpm" else {"system": "Be brief."}
    dropped = 0
    for turn in range(30):
        carried = {key: reply[key] for key in ("system", "history", "turns") if key in reply}
        reply = bus.ask(text=f"question {turn:02} of many", **carried)
        dropped += reply.get("truncated", 0)
    history = reply["history"]
    kept = [turn for turn in range(30) if f"question {turn:02} of many" in history]
    assert dropped and reply["turns"] == 30
    assert kept == list(range(kept[0], 30)) and 1 < len(kept) == history.count("of many") < 30
    assert history.count("Be brief.") == (name != "minicpm")


@pytest.mark.parametrize(
    ("fields", "flags"),
    [({"truncate": "oldest"}, {}), ({"truncate": True}, {}), ({}, {"truncate": "oldest"})],
)
def test_messages_lose_their_oldest_turns_only_when_someone_asks(fields, flags):
    messages = [{"role": "system", "content": "S"}, *chat("x" * 200, "y" * 200, "U", "A", "V")]
    prompt = render({"messages": messages} | fields, context=256, **flags)
    assert (prompt.text, prompt.truncated) == (CHATML_TURNS, 421)
    for refusal, its_flags in [
        ({}, {}),
        ({"truncate": "error"}, flags),
        ({"truncate": False}, flags),
    ]:
        with pytest.raises(RequestError, match=r"has 475 tokens, .* holds 256 .*truncate"):
            render({"messages": messages} | refusal, context=256, **its_flags)


def test_true_drops_old_turns_and_then_the_middle_of_the_newest():
    messages = chat("old", "A", "HEAD" + "x" * 300 + "TAIL")
    whole = render({"messages": messages})
    prompt = render({"messages": messages, "truncate": True}, context=100)
    assert "old" not in prompt.text and "HEADx" in prompt.text and "xTAIL" in prompt.text
    assert (len(prompt.ids), prompt.truncated) == (92, len(whole.ids) - 92)


@pytest.mark.parametrize("fields", [{"text": "x" * 300}, {"prompt": "A line.\n" * 40}])
def test_a_text_without_a_history_is_not_cut_unasked(fields):
    with pytest.raises(RequestError, match="context holds 256"):
        render(fields, context=256)
    assert render(fields | {"truncate": True}, context=256).truncated


def test_the_requests_system_text_is_always_the_latest_in_a_history():
    history, added = "", []
    for turn, system in enumerate(["French.", "French.", "German.", "German.", "French.", "JSON"]):
        fields = {"text": "Is JSON good?", "system": system, "history": history, "turns": turn}
        prompt = render(fields).text
        added.append(
            system in prompt[len(history) :].removesuffix("Is JSON good?").partition("Is")[0]
        )
        history = f"{prompt}A{END}\n"
    assert added == [True, False, True, False, True, True]
    assert f"user\nSystem instructions: German.\n\nIs JSON good?{END}" in history


def test_system_text_and_tools_outlast_the_turn_that_brought_them(start):
    load = scripted(lambda _: "A")
    bus = start("--max-context", 900, "--max-new-tokens", 3, load=load)
    fields = {"system": "Be brief.", "tools": [{"function": {"name": "weather"}}]}
    reply = bus.ask(text="Hello")
    for turn in range(1, 16):
        reply = bus.ask(text="x" * 40, history=reply["history"], turns=turn, **fields)
        prompt = ByteTokenizer().decode(load.backend.jobs[-1].prompt)
        assert (prompt.count("Be brief."), prompt.count('"weather"')) == (1, 1)
    assert "Hello" not in prompt


@pytest.mark.parametrize("name", ["auto", "vicuna", "raw"])
@pytest.mark.parametrize("context", [120, 121, 400])
def test_middle_truncation_keeps_head_tail_and_markers(name, context):
    fields = {"text": "HEAD " + "é filler " * 80 + "TAIL", "truncate": "middle"}
    whole, short = (render(fields, context=c, prompt_template=name) for c in (10_000, context))
    before, after = whole.text.split(fields["text"])
    text = ByteTokenizer().decode(short.ids)
    assert text.startswith(before + "HEAD") and text.endswith("TAIL" + after)
    assert (len(short.ids), short.truncated) == (context - 8, len(whole.ids) - len(short.ids))
    assert whole.truncated == 0


def test_braces_are_text():
    fields = {"system": 'Answer like {"a": 1}', "text": "Explain {input}, {0}, {{x}} and a lone }"}
    for name in ("auto", "default", "raw"):
        text = render(fields, prompt_template=name).text
        assert fields["system"] in text and fields["text"] in text


@pytest.mark.parametrize("name", ["auto", "qwen_chat", "raw"])
def test_there_is_one_bos_on_every_turn(name):
    source = tiny_tokenizer("{{ bos_token }}" + CHATML)
    source.bos_token, source.add_bos_token = "<|endoftext|>", True
    tokenizer = HfTokenizer(source)
    assert tokenizer.prefix == [0]
    first = render({"text": "Hi"}, tokenizer, prompt_template=name)
    for fields in [
        {"text": "Hi"},
        {"text": "Hi", "turns": 2},
        {"text": "More", "history": first.text, "turns": 1},
        {"text": "More", "history": "<|endoftext|>saved by the original", "turns": 1},
        {"prompt": "<|endoftext|>Hi"},
        {"messages": chat("Hi")},
    ]:
        ids = render(fields, tokenizer, prompt_template=name).ids
        assert (ids[0], ids.count(0)) == (0, 1), fields


def test_messages_reach_the_template_in_the_shape_it_expects():
    template = "{% if tools %}{% endif %}{% for m in messages %}{{ m.content }}|"
    template += "{{ m.tool_calls[0].function.arguments.x if m.tool_calls }};{% endfor %}"
    call = {"function": {"name": "f", "arguments": '{"x": 7}'}}
    messages = [
        {"role": "developer", "content": "S"},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "r"},
    ]
    tokenizer = HfTokenizer(tiny_tokenizer(template))
    assert render({"messages": messages}, tokenizer).text == (
        f"S|;a\nb|;|7;<tool_response>\nr\n</tool_response>{GO_ON}|;"
    )


def test_raw_text_is_untouched_but_messages_still_use_the_models_template(caplog):
    caplog.set_level(logging.INFO)
    assert render({"text": f"{START}x"}, prompt_template="raw").ids == [257, ord("x")]
    assert "--prompt-template auto" in caplog.text
    assert render({"messages": chat("x")}, prompt_template="raw").text.startswith(f"{START}user")


def test_xtuners_file_is_read_and_never_run(tmp_path, caplog):
    path = tmp_path / "templates.py"
    path.write_text(
        "raise SystemExit\n"
        "PROMPT_TEMPLATE = ConfigDict(vicuna=dict(SYSTEM=('One ' 'two {system}\\n'),\n"
        "    INSTRUCTION='{bot_name} {round} {{{input}}}', SUFFIX_AS_EOS=True, STOP_WORDS=['.']))\n"
        "SYSTEM_TEMPLATE = ConfigDict(sql='I am {bot_name}.')\n"
    )
    flags = {"prompt_template": "vicuna", "system_template": "sql", "bot_name": "Bo"}
    text = render({"text": "U"}, templates_from=str(path), **flags).text
    assert (text, caplog.text) == ("One two I am Bo.\nBo 1 {U}", "")
    render({"text": "U"}, **flags)
    assert caplog.text.count("differently from XTuner") == 1

    path.write_text("PROMPT_TEMPLATE = dict(x=dict(INSTRUCTION=open('f').read()))")
    with pytest.raises(StartupError, match="line 1 is not a literal"):
        load_catalog(str(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_toml_file_adds_formats(tmp_path, encoding):
    path = tmp_path / "mine.toml"
    path.write_bytes('[prompt.mine]\r\nuser = "Q: {input} é"\r\n'.encode(encoding))
    assert render({"text": "U"}, prompt_template="mine", templates_from=str(path)).text == "Q: U é"


def test_an_unknown_name_gets_the_nearest_one():
    with pytest.raises(StartupError, match="did you mean qwen_chat"):
        render({"text": "U"}, prompt_template="qwen")


def test_a_template_without_a_system_role_gets_the_text_in_its_first_turn():
    refusing = "{{ raise_exception('no') if messages[0].role == 'system' }}" + CHATML
    text = render({"text": "U"}, HfTokenizer(tiny_tokenizer(refusing)), system="S").text
    assert text == f"{START}user\nS\n\nU{END}\n{START}assistant\n"


def test_system_text_inside_the_first_turn_outlasts_that_turn():
    template = (
        "{% set system = messages[0].content if messages[0].role == 'system' %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.first and system %}<<SYS>>{{ system }}<</SYS>>{% endif %}"
        "{{ m.content }} [/INST]{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    tokenizer = HfTokenizer(tiny_tokenizer(template))
    history = render({"text": "x" * 200, "system": "S"}, tokenizer).text + f"A{END}"
    prompt = render({"text": "V", "history": history, "turns": 1}, tokenizer, context=100)
    assert prompt.text == "[INST] <<SYS>>S<</SYS>>V [/INST]"


@pytest.mark.parametrize("system", ["Be brief.\n\nBe kind.", None])
def test_system_text_that_nothing_marks_off_outlasts_old_turns(start, system):
    """As in Gemma's template, where it is joined to the user's first words."""
    refusing = "{{ raise_exception('no') if messages[0].role == 'system' }}" + CHATML
    load = scripted(lambda _: "A", HfTokenizer(tiny_tokenizer(refusing)))
    bus = start("--max-context", 300, "--max-new-tokens", 3, load=load)
    reply = bus.ask(text="question 00", system=system)
    for turn in range(1, 20):
        reply = bus.ask(text=f"question {turn:02}", history=reply["history"], turns=turn)
    history = reply["history"]
    assert "question 01" not in history and "question 18" in history
    assert history.startswith(f"{START}user\n{system}\n\n") if system else "00" not in history


def test_a_first_turn_that_may_hold_system_text_gives_way_from_its_end():
    refusing = "{{ raise_exception('no') if messages[0].role == 'system' }}" + CHATML
    tokenizer = HfTokenizer(tiny_tokenizer(refusing))
    first = {"text": f"{'x' * 150}\n\n{'y' * 50}", "system": "One.\n\nTwo."}
    history = render(first, tokenizer).text + f"A{END}\n"
    prompt = render({"text": "V", "history": history, "turns": 1}, tokenizer, context=100)
    assert prompt.text == f"{START}user\nOne.\n\nTwo.\n\nV{END}\n{START}assistant\n"


def test_a_template_can_read_the_models_own_markup_but_not_a_users():
    source = tiny_tokenizer(CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    source.add_tokens(["</think>"])
    messages = chat("kept</think>U", f"dropped</think>A{END}", "V")
    prompt = render({"messages": messages}, HfTokenizer(source))
    assert "kept" in prompt.text and "dropped" not in prompt.text
    assert prompt.ids.count(2) == 3
