"""Carries images through the text of a conversation, up to the prompt's tokens.

In any text, an image is the template's placeholder token with the picture's name behind it. A user
cannot type that, since the token is escaped. So images pass through repairs, truncation and
`history` as text does. The chat template still gets them as content parts, and the codec replaces
each with its image tokens.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from llmbus.media.pictures import ImageFormat, ImageLayout, Picture, PlacedImage
from llmbus.protocol import RequestError
from llmbus.protocol.attachments import BLOB
from llmbus.text.markup import ANSWER, MARK, USER

Messages = list[dict[str, Any]]

# This matches the name of a picture, and gives its blob and its page.
NAME = re.compile(rf"{MARK}{BLOB.pattern}#(\d{{1,9}}){MARK}")


class ImageMarkup:
    """Writes the images of one model as text, and gives them to its template as parts."""

    def __init__(self, image_format: ImageFormat, render: Callable[[Messages], str]) -> None:
        """`render` runs the template, which may raise RequestError."""
        self.format = image_format
        self._render = render
        placeholder = re.escape(image_format.placeholder)
        self.reference = re.compile(rf"({placeholder}{MARK}blob:[0-9a-f]{{64}}#\d{{1,9}}{MARK})")
        self._unnamed = re.compile(f"{placeholder}(?!{MARK}blob:)")

    def write(self, name: str) -> str:
        return f"{self.format.placeholder}{MARK}{name}{MARK}"

    def named_in(self, text: str) -> set[tuple[str, str]]:
        """Returns the blob and the page of each picture in a text."""
        return set(NAME.findall("".join(self.reference.findall(text))))

    def through_template(self, messages: Messages, render: Callable[[Messages], str]) -> str:
        """Renders messages whose content may hold images, and names each in the result.

        Many templates take parts only from the user, so any other message gets the markup as text.
        Some take none, such as that in the tokenizer of some Qwen2.5-VL checkpoints.
        """
        if not any(self.reference.search(message["content"]) for message in messages):
            return render(messages)
        if self._around is None:
            return render(list(map(self._wrap, messages)))
        users = (m["content"] for m in messages if m["role"] == "user")
        references = [each for text in users for each in self.reference.findall(text)]
        text = render(
            [self._as_parts(m) if m["role"] == "user" else self._wrap(m) for m in messages]
        )
        if len(self._unnamed.findall(text)) != len(references):
            return render(list(map(self._wrap, messages)))
        in_order = iter(references)
        return self._unnamed.sub(lambda _: next(in_order), text)

    def _as_parts(self, message: dict[str, Any]) -> dict[str, Any]:
        pieces = self.reference.split(message["content"])
        parts = [
            {"type": "image"} if number % 2 else {"type": "text", "text": piece}
            for number, piece in enumerate(pieces)
            if piece
        ]
        return message | {"content": parts} if len(pieces) > 1 else message

    def _wrap(self, message: dict[str, Any]) -> dict[str, Any]:
        before, after = self._around or self.format.around
        content = self.reference.sub(lambda found: before + found[0] + after, message["content"])
        return message | {"content": content}

    @cached_property
    def _around(self) -> tuple[str, str] | None:
        """Returns what the template writes around an image's placeholder, if it writes one."""
        parts = [
            {"type": "text", "text": USER},
            {"type": "image"},
            {"type": "text", "text": ANSWER},
        ]
        try:
            text = self._render([{"role": "user", "content": parts}])
        except RequestError:
            return None
        between = text.partition(USER)[2].partition(ANSWER)[0]
        before, found, after = between.partition(self.format.placeholder)
        if found:
            return before, after
        return ("", "") if self.format.placeholder in text else None


class PromptImages:
    """The pictures of one request, by name, and what each becomes in the prompt."""

    def __init__(self, markup: ImageMarkup, pictures: Mapping[str, Picture]) -> None:
        self._markup = markup
        self._by_reference: dict[str, tuple[Picture, ImageLayout]] = {
            markup.write(name): (picture, markup.format.layout(picture.width, picture.height))
            for name, picture in pictures.items()
        }

    def expand(self, text: str) -> str:
        """Returns `text` with each image's tokens in the place of its name."""
        return self._markup.reference.sub(
            lambda found: self._by_reference[found[0]][1].markup, text
        )

    def place(self, text: str, ids: Sequence[int], token: int) -> tuple[PlacedImage, ...]:
        """Finds the images of `text` among its `ids`, in which `token` is the image token."""
        images = [self._by_reference[each] for each in self._markup.reference.findall(text)]
        positions = [position for position, each in enumerate(ids) if each == token]
        if len(positions) != sum(layout.tokens for _, layout in images):
            problem = f"the history has a {self._markup.format.token} that names no image"
            raise RequestError("bad_request", f"{problem}; send it back as it came")
        placed, first = [], 0
        for picture, layout in images:
            placed.append(PlacedImage(picture, layout, positions[first : first + layout.tokens]))
            first += layout.tokens
        return tuple(placed)
