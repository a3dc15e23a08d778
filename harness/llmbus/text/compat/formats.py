"""The chat formats that need no Jinja template: XTuner's named formats, and raw text."""

from llmbus.protocol import RequestError
from llmbus.text.compat.catalog import PromptTemplate, fill
from llmbus.text.formats import ChatFormat, Messages, Tools


class RawFormat(ChatFormat):
    """Adds no markers, as in the original. The caller writes any that the model needs."""

    def render(self, messages: Messages, tools: Tools = None) -> str:
        return "\n".join(message["content"] for message in messages)

    def user_turn(self, text: str, round_: int | str) -> str:
        return text

    def closing(self, end_marker: str) -> str:
        return end_marker


class NamedFormat(ChatFormat):
    """A format from the catalog, which `--prompt-template` names."""

    def __init__(self, template: PromptTemplate, bot_name: str, eos: str) -> None:
        self.template = template
        self.stop_words = template.stop_words
        self._end = template.end or next(iter(template.stop_words), eos)
        self.markup = "".join([template.system or "", template.user, *template.stop_words])
        self._bot_name = bot_name

    def render(self, messages: Messages, tools: Tools = None) -> str:
        parts = []
        round_ = 0
        for message in messages:
            if message["role"] == "system":
                parts.append(self.system_part(message["content"]))
            elif message["role"] == "assistant":
                parts.append(message["content"] + self.closing(self._end))
            else:
                round_ += 1
                parts.append(self.user_turn(message["content"], round_))
        if messages[-1]["role"] == "assistant":  # The last message is a prefill, so it stays open.
            parts[-1] = messages[-1]["content"]
        return "".join(parts)

    def user_turn(self, text: str, round_: int | str) -> str:
        return fill(self.template.user, input=text, round=round_, bot_name=self._bot_name)

    def closing(self, end_marker: str) -> str:
        return end_marker + self.template.separator

    def system_part(self, system: str) -> str:
        if self.template.system is None:
            raise RequestError("unsupported", "this prompt template has no place for system text")
        return fill(self.template.system, system=system, round=1, bot_name=self._bot_name)
