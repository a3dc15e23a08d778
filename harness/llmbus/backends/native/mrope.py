"""Gives tokens their positions in time, height and width, for Qwen's multimodal RoPE (M-RoPE).

Text has the same position on all three axes. An image's tokens share their time, and count their
rows and columns from it. The text after an image goes on from the highest of those, and so lags
behind its place in the KV cache. All of that follows from a sequence's images, so there is no
state to carry through drafts, forks and cached prefixes.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llmbus.engine.step_batch import Span


def mrope_positions(spans: Sequence[Span]) -> NDArray[np.int32]:
    """Returns [rows, 3]. Each image must be one run of tokens, and its grid must count them."""
    positions: list[tuple[int, int, int]] = []
    for span in spans:
        at, lag = span.start, 0
        for image in span.images:
            first, grid = image.positions[0], image.layout.grid
            if first >= span.end:
                break
            if at < (end := min(first + image.layout.tokens, span.end)):
                time = first - lag
                places = (divmod(each - first, grid[1]) for each in range(max(at, first), end))
                positions += [(each, each, each) for each in range(at - lag, time)]
                positions += [(time, time + row, time + column) for row, column in places]
                at = end
            lag += image.layout.tokens - max(grid)
        positions += [(each, each, each) for each in range(at - lag, span.end - lag)]
    return np.array(positions, np.int32)
