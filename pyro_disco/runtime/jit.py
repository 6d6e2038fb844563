"""Compile loops with numba, and cache them for as long as their sources stay the same."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event

from pyro_disco.runtime.compiling import Compiling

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

event.register("numba:compile", Compiling())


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
