"""What the commands on folders share: their ranks, and how they show warnings."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from torch import distributed
from tqdm.auto import tqdm

from pyro_disco.runtime.ranks import Team

_LONGEST_WAIT = timedelta(days=7)  # one rank may have far larger images than another


@contextmanager
def ranks_of_torchrun() -> Iterator[Team]:
    """A team of one, unless ``torchrun`` started this process."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "MASTER_ADDR" not in os.environ:
        yield Team()
        return
    distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
    try:
        yield Team.asked_for(True)
    finally:
        distributed.destroy_process_group()


def tell(message: str) -> None:
    """Above any progress bar."""
    tqdm.write(message, file=sys.stderr)


def tell_of(paths: Sequence[Path], heading: str) -> None:
    if paths:
        tell("\n  ".join([heading, *map(str, paths)]))


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Without the lines of Python that they came from."""
    with warnings.catch_warnings(action="default", category=UserWarning):
        warnings.showwarning = lambda message, *_, **__: tell(f"Warning: {message}")
        yield
