"""Makes a worker's prompters at start-up, and chooses one for each request."""

import logging
from typing import Any

import msgspec

from llmbus.media.pictures import ImageFormat
from llmbus.protocol import Request, RequestError, StartupError
from llmbus.settings import TextSettings
from llmbus.text.codec import Tokenizer
from llmbus.text.compat.catalog import TemplateCatalog, built_in, fill
from llmbus.text.compat.formats import NamedFormat, RawFormat
from llmbus.text.dialects.declared import declared_dialect, declared_thinking
from llmbus.text.formats import ChatFormat, JinjaFormat
from llmbus.text.prompter import Prompter

log = logging.getLogger(__name__)


class Prompters:
    """Holds a prompter for each form of request: `text`, `messages` and a raw `prompt`.

    The first two differ only if text is sent raw to a model that has a chat template.
    """

    def __init__(
        self,
        settings: TextSettings,
        catalog: TemplateCatalog,
        tokenizer: Tokenizer,
        response_template: Any = None,
        vision: ImageFormat | None = None,
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._vision = vision
        self._response_template = response_template
        system = settings.system
        if settings.system_template:
            text = catalog.system_text(settings.system_template)
            system = fill(text, bot_name=settings.bot_name, round=1)
        chosen = self._choose_format(catalog)
        if isinstance(chosen, NamedFormat) and chosen.template.system is None and system:
            log.warning("%s has no place for system text; it is unused", settings.prompt_template)
            system = None
        _warn_if_reworded(settings, catalog, has_system=bool(system))

        self.text = self.messages = self._prompter(chosen, system)
        self.raw = self._prompter(RawFormat(), None)
        if isinstance(chosen, RawFormat) and tokenizer.chat_template:
            log.info("text is sent raw; --prompt-template auto would use the model's chat template")
            self.messages = self._prompter(self._jinja_format(), system)

    def choose(self, request: Request) -> Prompter:
        if request.prompt is not None:
            return self.raw
        prompter = self.text if request.messages is None else self.messages
        return prompter.with_variables(request.reasoning_effort, request.chat_template_kwargs or {})

    def describe(self) -> dict[str, Any]:
        """Returns how the model marks its thinking and writes its calls, for the `info` reply."""
        calling, thinking = self.messages.calling, self.messages.format.thinking
        return {
            "tool_dialect": "described" if calling.is_described else calling.dialect.name,
            "tool_call": self.messages.tool_prompts.example,
            "reasoning_markers": [thinking.open, thinking.close] if thinking else None,
        }

    def _prompter(self, chat_format: ChatFormat, system: str | None) -> Prompter:
        declared = declared_dialect(self._response_template)
        return Prompter(chat_format, self._tokenizer, system, self._settings, declared)

    def _choose_format(self, catalog: TemplateCatalog) -> ChatFormat:
        name = self._settings.prompt_template
        if name == "auto" and self._tokenizer.chat_template:
            return self._jinja_format()
        if name in ("auto", "raw"):
            return RawFormat()
        eos = self._tokenizer.decode(sorted(self._tokenizer.eos_ids)[:1])
        return NamedFormat(catalog.prompt_template(name), self._settings.bot_name, eos)

    def _jinja_format(self) -> JinjaFormat:
        variables = msgspec.json.decode(self._settings.chat_template_kwargs or "{}")
        try:
            template = JinjaFormat(
                self._tokenizer, variables, declared_thinking(self._response_template)
            )
        except RequestError as error:
            raise StartupError(f"{error}; name a format with --prompt-template") from None
        if self._vision:
            template.take_images(self._vision)
        return template


def _warn_if_reworded(
    settings: TextSettings, catalog: TemplateCatalog, *, has_system: bool
) -> None:
    """Warns if the flags name a built-in text whose wording is ours and not XTuner's."""
    name, system_name = settings.prompt_template, settings.system_template
    reworded = []
    if has_system and name in catalog.prompt and catalog.prompt_template(name).reworded:
        reworded.append(f"the preamble of {name}")
    if system_name and catalog.system_text(system_name) == built_in().system.get(system_name):
        reworded.append(f"the system text {system_name}")
    if reworded:
        log.warning(
            "llmbus words %s differently from XTuner; for the exact sentences, point "
            "--templates-from at XTuner's templates.py",
            " and ".join(reworded),
        )
