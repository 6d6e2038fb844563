"""Compile loops with numba, and cache them for as long as their sources stay the same."""

import gc
import hashlib
import math
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

# All that a compiled loop may take code or constants from.
SOURCES = ("*/compiled/*.py", "runtime/elementary.py", "runtime/jit.py", "runtime/simd.py")

# Fused multiply-add is the one fast-math flag that is safe with infinities.
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract"},
    "no_cfunc_wrapper": True,
}

_SECONDS_WITHOUT_A_WORD = 3


class _Compiling(event.Listener):
    """Says why a first run waits. It also rests the garbage collector, which slows numba down."""

    def __init__(self) -> None:
        self._depth = 0
        self._seconds = self._start = 0.0
        self._was_collecting = False

    def on_start(self, news: Any) -> None:
        if not self._depth and news.data["dispatcher"].py_func.__module__.startswith("pyro_disco."):
            self._start, self._was_collecting = time.perf_counter(), gc.isenabled()
            gc.disable()
            self._depth = 1
        elif self._depth:
            self._depth += 1

    def on_end(self, news: Any) -> None:
        self._depth, was_last = max(self._depth - 1, 0), self._depth == 1
        if not was_last:
            return
        if self._was_collecting:
            gc.enable()
        self._seconds += time.perf_counter() - self._start
        is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        if is_watched and self._seconds > _SECONDS_WITHOUT_A_WORD:
            self._seconds = -math.inf
            print("Compiling loops for this machine. Later runs need not.", file=sys.stderr)


event.register("numba:compile", _Compiling())


def compiled(function: Function) -> Function:
    """Compile a loop that Python calls."""
    # numba checks only the loop's own file, and not those that it inlines from. But it names the
    # cache's files after the loop, so a name that follows all the sources keeps old code out.
    function.__qualname__ += f"_{_digest_of_sources()}"
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return numba.njit(**_OPTIONS)(function)


@cache
def _digest_of_sources() -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for pattern in SOURCES:
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def inlined(function: Function) -> Function:
    """Compile a helper of such loops."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
