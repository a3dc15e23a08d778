"""What the worker, the prompter and the engine know of an image before it is decoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class Picture:
    """An image, or one page of a document. It holds only the file's bytes until it is decoded."""

    blob: str  # This is the SHA-256 of its file.
    page: int  # This counts from 1.
    width: int  # The size is that of the upright picture.
    height: int
    # This gives opaque RGB pixels of that size on any thread, or raises RequestError.
    decode: Callable[[], "Image"]

    @property
    def name(self) -> str:
        """Returns a name that no picture with other pixels has."""
        return f"blob:{self.blob}#{self.page}"


@dataclass(frozen=True)
class ImageLayout:
    """How one picture enters a model's prompt."""

    markup: str  # This replaces the template's placeholder, and holds the image tokens.
    tokens: int  # The tower's embeddings replace this many image tokens.
    grid: tuple[int, int]  # The rows and columns of its tiles or patches, as the tower counts them.


class ImageFormat(Protocol):
    """The side of a vision model that the prompter needs. Any thread may use it."""

    placeholder: str  # The chat template writes this token for an image.
    token: str  # Each of the tower's embeddings stands in the prompt as this token.
    around: tuple[str, str]  # This goes on either side of an image if the template takes only text.

    @property
    def digest(self) -> str:
        """Names whatever decides a picture's embeddings, beyond the model's own files."""

    def layout(self, width: int, height: int) -> ImageLayout:
        """Raises RequestError for a size that the model cannot take."""


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """A picture in a prompt, with the position of each of its image tokens."""

    picture: Picture
    layout: ImageLayout
    positions: Sequence[int]
