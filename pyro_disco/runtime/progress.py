"""Progress bars that stay out of logs."""

import os
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress_bar(
    items: Iterable[Any] | None = None, title: str = "", *, show: bool = True, **options: Any
) -> tqdm:
    """A bar in a terminal or a notebook. A file or a pipe would get a line for every update."""
    show = show and not os.environ.get("TQDM_DISABLE")
    return tqdm(items, title, disable=None if show else True, **options)
