"""Put a verdict into words."""

from collections.abc import Iterator

import numpy as np

from pyro_disco.diagnostics.draws import Draws, is_frozen
from pyro_disco.diagnostics.faults import Faults
from pyro_disco.diagnostics.modes import Modes
from pyro_disco.diagnostics.standards import Standards, entry_name

_MOST_LISTED = 4


def headline(faults: Faults, standards: Standards) -> str:
    too_few = faults.is_slow or standards.fails("bulk", "tail", "totals")
    causes = {
        "the first draws have not burnt in": faults.drifts,
        "the chains disagree": faults.disagree or standards.fails("r_hat"),
        "there are too few effective draws": too_few and not faults.disagree,
        "NUTS diverges": faults.diverges or standards.fails("divergences"),
        "NUTS reaches its depth limit": standards.fails("depth"),
        "NUTS explores the energy too slowly": standards.fails("bfmi"),
        "the inner chains on a field do not mix": not faults.inner_chains_mix,
    }
    if found := [cause for cause, holds in causes.items() if holds]:
        return f"Not usable: {'; '.join(found)}."
    return "Usable: the chains have burnt in, they agree, and there are enough effective draws."


def complaints(standards: Standards) -> Iterator[str]:
    for check in standards.checks.values():
        if not check.passes:
            where = f" for {check.where}" if check.where else ""
            yield f"{check.title}: {check.found}{where}. It should be {check.needed}."


def remarks(
    draws: Draws, faults: Faults, modes: Modes, burn_in: int | None, is_usable: bool
) -> Iterator[str]:
    """Good news is left out of a bad verdict."""
    for name, is_bad in faults.places.items():
        if is_bad.any():
            yield _describe_places(name, is_bad)
    for name, values in draws.sites.items():
        if is_frozen(values):
            yield f"Cannot tell for {name!r}: it never changes, so it is certain or frozen."
    if is_usable or faults.drifts:
        yield _describe_burn_in(burn_in, draws.num_warmup)
    if is_usable or len(modes.weights) > 1:
        yield repr(modes)


def _describe_places(name: str, is_bad: np.ndarray) -> str:
    if is_bad.sum() <= _MOST_LISTED:
        entries = [entry_name(name, int(index), is_bad.shape) for index in np.flatnonzero(is_bad)]
        return f"The chains disagree on {', '.join(entries)}."
    box = ", ".join(f"{axis.min()}:{axis.max() + 1}" for axis in np.nonzero(is_bad))
    return (
        f"The chains disagree at {is_bad.sum():,} of the {is_bad.size:,} places of {name!r}, "
        f"within {name}[{box}]."
    )


def _describe_burn_in(burn_in: int | None, num_warmup: int) -> str:
    if burn_in is None:
        return "The draws were still drifting in the second half of the run."
    if burn_in > num_warmup:
        num_spoiled = burn_in - num_warmup
        return (
            f"Burn-in lasted to sweep {burn_in}, so {num_spoiled} kept draws a chain belong to it."
        )
    if num_warmup:
        return f"Burnt in by sweep {burn_in} of the {num_warmup} of warm-up."
    return "The first draws show no drift."
