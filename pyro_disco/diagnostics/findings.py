"""Put a verdict into words."""

from collections.abc import Iterator

import numpy as np

from pyro_disco.diagnostics.draws import Draws, is_frozen, is_labels
from pyro_disco.diagnostics.faults import Faults
from pyro_disco.diagnostics.modes import Modes
from pyro_disco.mcmc.label_statistics import distinct_labels


def describe(
    draws: Draws, faults: Faults, modes: Modes, burn_in: int | None, r_hat: float, ess: float
) -> Iterator[str]:
    """A sentence or two for each finding, the headline first."""
    if faults.converged:
        yield "Converged: the chains have burnt in, and they agree."
    else:
        yield f"Not converged: {_causes(faults)}."
    for name, is_bad in faults.places.items():
        if is_bad.any():
            yield _describe_places(name, is_bad)
    for name, values in draws.sites.items():
        if is_frozen(values):
            yield f"Cannot tell for {name!r}: it never changes, so it is certain or frozen."
    yield _describe_burn_in(burn_in, draws.num_warmup)
    yield f"Worst R-hat {r_hat:.3f}; least effective sample size {ess:.0f}."
    yield repr(modes)
    if faults.divergences:
        yield f"NUTS diverged in {faults.divergences:.1%} of its steps."
    if not faults.converged:
        yield f"Next: {_advice(draws, faults, modes)}"


def _causes(faults: Faults) -> str:
    causes = {
        "the first draws have not burnt in": faults.drifts,
        "the chains disagree": faults.disagree,
        "they move too slowly": faults.is_slow and not faults.disagree,
        "NUTS diverges": faults.diverges,
        "the inner chains on a field do not mix": not faults.inner_chains_mix,
    }
    return "; ".join(cause for cause, holds in causes.items() if holds)


def _describe_places(name: str, is_bad: np.ndarray) -> str:
    if not is_bad.ndim:
        return f"They disagree on {name!r}."
    box = ", ".join(f"{axis.min()}:{axis.max() + 1}" for axis in np.nonzero(is_bad))
    return (
        f"They disagree at {is_bad.sum():,} of the {is_bad.size:,} places of {name!r}, "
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


def _advice(draws: Draws, faults: Faults, modes: Modes) -> str:
    if not faults.inner_chains_mix:
        return "keep the prior away from couplings that freeze the field, or make it smaller."
    label_sites = filter(is_labels, draws.sites.values())
    if faults.disagree and any(map(_switches_labels, label_sites)):
        return (
            "the chains show one labelling under different names. If the names mean nothing, break "
            "the symmetry, as with ordered means; if they do, use ParallelTempering."
        )
    if faults.drifts:
        return "raise warmup_steps, to twice the burn-in or more, and check again."
    if faults.diverges:
        return "raise NUTS's target_accept_prob, or reparameterise the model."
    if not modes.reliable:
        return "the chains are stuck in different modes. Use ParallelTempering, or a tighter prior."
    return "run longer, with thinning if memory is short. If that fails, use ParallelTempering."


def _switches_labels(labels: np.ndarray) -> bool:
    """Whether two chains' last draws differ much as they are, and far less after renaming."""
    last_draws = labels[:, -1].reshape(len(labels), -1)
    present = distinct_labels(last_draws)
    if not 1 < len(present) <= 256 or last_draws.shape[1] <= 4 * len(present):
        return False
    first, *others = np.searchsorted(present, last_draws)
    for other in others:
        shares = np.zeros((len(present), len(present)))
        np.add.at(shares, (first, other), 1 / len(first))
        matches_as_named = shares.trace()
        matches_renamed = min(shares.max(0).sum(), shares.max(1).sum())
        has_many_labels = 1.05 * shares.max() < 0.9
        if matches_as_named < 0.7 and matches_renamed > 0.9 and has_many_labels:
            return True
    return False
