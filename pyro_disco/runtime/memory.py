"""Refuse what cannot fit in memory, before the work starts."""

import math
import os
from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SURELY_FITS = 2**26


def check_fits(num_bytes: int, what: str, remedy: str) -> None:
    if num_bytes > _SURELY_FITS and num_bytes > (left := memory_left()):
        raise MemoryError(
            f"{what} would take {num_bytes / 1e9:,.1f} GB, and this machine has "
            f"{left / 1e9:.1f} left for this process. {remedy}"
        )


def memory_left() -> float:
    """The bytes that this process may still take, by the machine, its container and its limits."""
    process = psutil.Process()
    used = process.memory_info()
    left = [min(psutil.virtual_memory().total, _container_limit()) - used.rss]
    if hasattr(process, "rlimit"):  # macOS and Windows enforce no such limits
        for kind, counted in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            limit, _ = process.rlimit(kind)
            if limit != psutil.RLIM_INFINITY:
                left.append(limit - counted)
    return max(min(left), 0)


def _container_limit() -> float:
    texts = [Path(path).read_text() for path in _CONTAINER_LIMITS if os.access(path, os.R_OK)]
    return min((int(text) for text in texts if text.strip().isdigit()), default=math.inf)
