"""Give each of Pyro's workers the ``initial_params`` of its own chain.

Pyro's parallel runner sets every chain's start on one kernel, row after row, and only then starts
the workers. So a kernel keeps all the rows, and a worker takes its own.
"""

from torch import Tensor

from pyro_disco.mcmc.sites import Values
from pyro_disco.pyro_internals import chain_of_this_worker


def with_start(starts: tuple[Values, ...], start: Values) -> tuple[Values, ...]:
    """A start that is no further row of the same tensors replaces those before it."""
    if starts and start and _is_later_row(start, starts[-1]):
        return *starts, start
    return (start,)


def start_of_this_chain(starts: tuple[Values, ...]) -> Values | None:
    chain = chain_of_this_worker()
    if chain is None or len(starts) < 2:
        return starts[-1] if starts else None
    return starts[chain] if chain < len(starts) else None


def _is_later_row(start: Values, previous: Values | None) -> bool:
    if not previous or start.keys() != previous.keys():
        return False
    for name, value in start.items():
        before = previous[name]
        if not isinstance(value, Tensor) or not isinstance(before, Tensor):
            continue
        is_shared = value.untyped_storage().data_ptr() == before.untyped_storage().data_ptr()
        if not is_shared or value.storage_offset() < before.storage_offset():
            return False
    return True
