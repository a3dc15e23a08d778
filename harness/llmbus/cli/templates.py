"""`llmbus templates`: lists the named prompt formats, or shows a conversation's exact prompt."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

from llmbus.cli import client_flags as shared
from llmbus.cli.terminal import remark, write
from llmbus.client.options import prepare
from llmbus.protocol import LlmbusError, read_request
from llmbus.protocol.values import shorten
from llmbus.settings import Settings, from_environment
from llmbus.text.compat.catalog import TemplateCatalog, load_catalog
from llmbus.text.markup import MARK
from llmbus.text.prompter import UNLIMITED
from llmbus.text.prompters import Prompters

_SAMPLE = ["Hello!", "Hi. How can I help?", "Name a colour."]


class _CharacterTokenizer:
    """Stands in for a tokenizer when a format is rendered with no model. A token is a character."""

    special_tokens: Mapping[str, int] = {}
    added_tokens: Mapping[str, int] = {}
    size = 0x110000
    eos_ids = frozenset({size})
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    chat_template: str | None = None

    def encode(self, text: str) -> list[int]:
        return list(map(ord, text))

    def decode(self, ids: Sequence[int]) -> str:
        return "".join("<EOS>" if id_ in self.eos_ids else chr(id_) for id_ in ids)

    def token_bytes(self, token: int) -> bytes:
        return self.decode([token]).encode()

    def render_chat(self, messages: object, tools: object, /, **options: object) -> str:
        raise ValueError("there is no model")


def main(arguments: Sequence[str]) -> int:
    parser = shared.new_parser(
        "templates",
        "Lists the named prompt formats and system texts. With NAME, --model or --worker, writes\n"
        "the prompt that a conversation becomes; the last two also say how the model marks its\n"
        "thinking and its calls. Under NAME, <EOS> stands for the model's end token.",
        "llmbus templates",
        'llmbus templates vicuna --system "Be brief" --turns "Hi" "Hello!" "Name a colour"',
        "llmbus templates --model HuggingFaceTB/SmolLM2-135M-Instruct",
        "llmbus templates --worker --messages conversation.json",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("name", nargs="?", metavar="NAME", help="a prompt format")
    source.add_argument("--model", help="use this model's own template; no weights are read")
    source.add_argument("--worker", action="store_true", help="ask a running worker instead")
    group = parser.add_argument_group("the conversation")
    talk = group.add_mutually_exclusive_group()
    talk.add_argument("--turns", nargs="+", metavar="TEXT", help="user and assistant by turns")
    talk.add_argument("--messages", metavar="JSON|FILE", help="a list of OpenAI-style messages")
    group.add_argument("--system", metavar="TEXT", help="the system text")
    group = parser.add_argument_group("as for llmbus serve")
    shared.add_flag(group, "system_template", metavar="NAME", help="a named system text")
    shared.add_flag(group, "bot_name", metavar="NAME", default="BOT", help="default: BOT")
    more = from_environment("TEMPLATES_FROM")
    shared.add_flag(group, "templates_from", metavar="FILE", default=more, help="more templates")
    shared.add_bus_flags(parser)
    flags = parser.parse_args(arguments)

    roles = ("user", "assistant")
    messages: Any = [
        {"role": roles[number % 2], "content": text}
        for number, text in enumerate(flags.turns or _SAMPLE)
    ]
    if flags.messages:
        try:
            messages = shared.read_json(flags.messages)
        except ValueError as error:
            parser.error(str(error))
        messages = messages.get("messages", messages) if isinstance(messages, dict) else messages

    if flags.worker or flags.name == "auto":
        if flags.system_template:
            parser.error("a worker has its own --system-template; give --system here")
        with shared.open_client(flags) as client:
            prompt = client.tokenize(messages, system=flags.system).text
            _describe(client.info())
    elif flags.name or flags.model:
        prompters = _prompters(flags)
        request = read_request(prepare(messages, {"system": flags.system}).data).request
        prompt = prompters.messages.prompt(request, [], UNLIMITED, 0).text
        if flags.model:
            _describe(prompters.describe())
    elif flags.turns or flags.messages or flags.system or flags.system_template:
        parser.error("name a format to render the conversation in, or give --worker")
    else:
        prompt = _listing(load_catalog(flags.templates_from))
    write(prompt.replace(MARK, ""))
    return 0


def _prompters(flags: argparse.Namespace) -> Prompters:
    settings = Settings(
        prompt_template=flags.name or "auto",
        system_template=flags.system_template,
        bot_name=flags.bot_name,
    )
    catalog = load_catalog(flags.templates_from)
    if not flags.model:
        return Prompters(settings, catalog, _CharacterTokenizer())
    try:
        from llmbus.model_files import generation_config
        from llmbus.model_files.tokenizer import without_weights
    except ModuleNotFoundError as error:
        raise LlmbusError(f"--model needs {error.name}: pip install '.[worker]'") from None
    tokenizer = without_weights.load_tokenizer(flags.model)
    return Prompters(settings, catalog, tokenizer, generation_config.response_template(flags.model))


def _describe(info: Mapping[str, Any]) -> None:
    """Prints how the model marks reasoning and calls, on stderr so that stdout is the prompt."""
    remark(f"reasoning: {' ... '.join(info['reasoning_markers'] or ['none'])}")
    remark(f"tool dialect: {info['tool_dialect']}, as in {info['tool_call']!r}")


def _listing(catalog: TemplateCatalog) -> str:
    def quoted(text: str) -> str:
        return shorten(json.dumps(text, ensure_ascii=False), 72)

    formats = {"auto": "the model's own chat template", "raw": "no markers"} | {
        name: f"the same as {entry}" if isinstance(entry, str) else quoted(entry.user)
        for name, entry in catalog.prompt.items()
    }
    systems = {name: quoted(text) for name, text in catalog.system.items()}
    width = max(map(len, [*formats, *systems])) + 2
    sections = {"formats (--prompt-template)": formats, "system texts (--system-template)": systems}
    return "\n".join(
        f"{title}:\n" + "".join(f"  {name:<{width}}{text}\n" for name, text in entries.items())
        for title, entries in sections.items()
    )
