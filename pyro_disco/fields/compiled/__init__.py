"""The numba loops. They check nothing: their callers hand them validated, packed arrays.

numba's cache notices a change only in a function's own file. After editing a helper that other files call,
delete the package's ``__pycache__`` folders.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Fused multiply-add is the one fast-math flag that is safe with infinities.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


def compiled(function: Function) -> Function:
    """Compile a loop that Python calls."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return numba.njit(**_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """Compile a helper of such loops."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
