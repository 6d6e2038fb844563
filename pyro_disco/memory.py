"""Refuse what cannot fit in memory, before the work starts."""

import math
import os
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SURELY_FITS = 2**26


def check_fits(num_bytes: int, what: str, remedy: str) -> None:
    if num_bytes > _SURELY_FITS and num_bytes > (limit := memory_size()):
        raise MemoryError(
            f"{what} would take {num_bytes / 1e9:,.1f} GB, and this machine has {limit / 1e9:.1f}. {remedy}"
        )


def memory_size() -> float:
    """The bytes of the machine, or of its container. Infinite where the system does not say, as on Windows."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    limits = [Path(path).read_text().strip() for path in _CONTAINER_LIMITS if os.access(path, os.R_OK)]
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
