"""The verdict on a run."""

import html
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pyro_disco.diagnostics.agreement import LEAST_ESS, Quantities, lagging
from pyro_disco.diagnostics.burn_in import drifting, settling_step
from pyro_disco.diagnostics.draws import Arrays, Draws, compact, is_labels, read_draws
from pyro_disco.diagnostics.modes import Modes, most_modes
from pyro_disco.diagnostics.summaries import label_summaries, without_rounding
from pyro_disco.mcmc.label_statistics import (
    IndicatorStatistics,
    distinct_labels,
    indicator_statistics,
)

_FEWEST_DRAWS = 20
_FALSE_ALARMS = 0.01 / 3  # for each of the three tests: labels, other series, and drift
_MOST_DIVERGENCES = 0.01


@dataclass(frozen=True, repr=False)
class Diagnosis:
    converged: bool
    burn_in: (
        int | None
    )  # the steps needed, counted from the first that the source has an energy or a draw for
    r_hat: float  # the worst
    ess: float  # the least
    num_modes: int
    findings: tuple[str, ...]
    disagreement: Arrays  # for each site, true where the chains disagree

    def __repr__(self) -> str:
        return "\n".join(self.findings)

    def _repr_html_(self) -> str:
        headline, *rest = map(html.escape, self.findings)
        return f"<p><strong>{headline}</strong></p><ul>{''.join(f'<li>{line}</li>' for line in rest)}</ul>"


class _Faults(NamedTuple):
    places: Arrays
    in_totals: bool  # the chains disagree on the energy, or on a sum over pixels
    drifts: bool
    is_slow: bool
    divergences: float

    @property
    def disagree(self) -> bool:
        return self.in_totals or any(place.any() for place in self.places.values())


def diagnose(source: Any) -> Diagnosis:
    """Say whether a run has burnt in, whether its chains agree, how many modes they found, and what to try next.

    Fewer than 1% of good runs are called unconverged, however many pixels they have.

    :param source: a finished MCMC, an ArviZ object, or {name: array of shape (chain, draw, ...)}.

    >>> diagnose({"y": np.random.default_rng(0).integers(3, size=(4, 200, 8, 8))}).converged
    True
    """
    draws = read_draws(source)
    draws = replace(
        draws, sites={name: compact(x) if is_labels(x) else x for name, x in draws.sites.items()}
    )
    if reason := _why_undecidable(draws):
        return Diagnosis(False, None, np.nan, np.nan, 0, (f"Cannot tell: {reason}",), {})
    by_label = {
        name: indicator_statistics(values)
        for name, values in draws.sites.items()
        if is_labels(values)
    }
    series, sizes = _series(draws, by_label)
    quantities = Quantities.of_series(series)
    faults = _find_faults(draws, by_label, series, sizes, quantities)
    reported = sum(sizes.values()) + ("energy" in draws.stats)  # the summaries come after these
    r_hat = float(
        np.nanmax(
            np.hstack([quantities.r_hat[:reported], *(own.r_hat for own in by_label.values())]),
            initial=0,
        )
    )
    ess = float(
        np.nanmin(
            np.hstack([quantities.ess[:reported], *(own.ess for own in by_label.values())]),
            initial=np.inf,
        )
    )
    modes, burn_in = most_modes(draws, by_label), _burn_in(draws, series, faults.drifts)
    converged = not (
        faults.disagree or faults.drifts or faults.is_slow or faults.divergences > _MOST_DIVERGENCES
    )
    findings = [
        "Converged: the chains have burnt in, and they agree."
        if converged
        else f"Not converged: {_causes(faults)}.",
        *(_describe_places(name, place) for name, place in faults.places.items() if place.any()),
        *(
            f"Cannot tell for {name!r}: it never changes, so it is certain or frozen."
            for name, values in draws.sites.items()
            if _is_frozen(values)
        ),
        _describe_burn_in(draws, burn_in),
        f"Worst R-hat {r_hat:.3f}; least effective sample size {ess:.0f}.",
        repr(modes),
        *(
            [f"NUTS diverged in {faults.divergences:.1%} of its steps."]
            if faults.divergences
            else []
        ),
        *([] if converged else [f"Next: {_advice(draws, faults, modes)}"]),
    ]
    return Diagnosis(
        converged, burn_in, r_hat, ess, len(modes.weights), tuple(findings), faults.places
    )


def _why_undecidable(draws: Draws) -> str | None:
    num_chains, num_draws = draws.shape
    if not draws.is_posterior:
        return (
            "annealing keeps the best state it has seen, which is no posterior. Sample with Gibbs."
        )
    if num_chains < 2:
        return "one chain cannot show what it missed. Run with num_chains=4."
    if num_draws < _FEWEST_DRAWS:
        return f"{num_draws} draws a chain are too few. Keep 100 or more."
    if all(map(_is_frozen, draws.sites.values())):
        return "every draw is the same, so the state is certain or the chains are frozen. Start them apart."
    return None


def _is_frozen(values: np.ndarray) -> bool:
    return bool((values == values[:1, :1]).all())


def _series(
    draws: Draws, by_label: dict[str, IndicatorStatistics]
) -> tuple[np.ndarray, dict[str, int]]:
    """(chain, draw, series): the continuous sites, whose sizes come with it; then the energy; then the summaries."""
    continuous = {
        name: x.reshape(*draws.shape, -1) for name, x in draws.sites.items() if name not in by_label
    }
    energies = (
        [without_rounding(draws.stats["energy"])[..., None]] if "energy" in draws.stats else []
    )
    summaries = [label_summaries(draws.sites[name], found) for name, found in by_label.items()]
    sizes = {name: values.shape[2] for name, values in continuous.items()}
    return np.concatenate([*continuous.values(), *energies, *summaries], 2, dtype=np.float64), sizes


def _find_faults(
    draws: Draws,
    by_label: dict[str, IndicatorStatistics],
    series: np.ndarray,
    sizes: dict[str, int],
    quantities: Quantities,
) -> _Faults:
    places = {name: np.zeros(values.shape[2:], bool) for name, values in draws.sites.items()}
    least_ess = min(LEAST_ESS, series.shape[0] * series.shape[1] / 8) / 2
    for name, found in by_label.items():
        is_bad = Quantities.of_indicators(found).disagree(
            draws.shape, _FALSE_ALARMS / len(by_label)
        )
        places[name].flat[found.variables[is_bad | lagging(found)]] = True
    *by_site, in_totals = np.split(
        quantities.disagree(draws.shape, _FALSE_ALARMS / 2), np.cumsum([*sizes.values()], dtype=int)
    )
    places |= {
        name: is_bad.reshape(places[name].shape)
        for name, is_bad in zip(sizes, by_site, strict=True)
    }
    is_slow = bool((quantities.ess < least_ess).any())
    divergences = float(np.mean(draws.stats.get("diverging", 0.0)))
    return _Faults(
        places,
        bool(in_totals.any()),
        bool(drifting(series, _FALSE_ALARMS).any()),
        is_slow,
        divergences,
    )


def _burn_in(draws: Draws, series: np.ndarray, drifts: bool) -> int | None:
    num_late, num_warmup = draws.shape[1] // 2, _num_warmup(draws)
    if drifts:
        step = max(
            settling_step(series, num_late), min(num_warmup, 1)
        )  # a drift outlasts any warm-up
        # One that ends only as the reference draws begin has not been seen to end at all.
        return num_warmup + step if step < num_late else None
    if not num_warmup:
        return 0
    energies = without_rounding(np.hstack([draws.warmup_stats["energy"], draws.stats["energy"]]))
    return min(settling_step(energies[..., None], num_late), num_warmup)


def _num_warmup(draws: Draws) -> int:
    return (
        draws.warmup_stats["energy"].shape[1]
        if "energy" in draws.warmup_stats and "energy" in draws.stats
        else 0
    )


def _causes(faults: _Faults) -> str:
    causes = {
        "the first draws have not burnt in": faults.drifts,
        "the chains disagree": faults.disagree,
        "they move too slowly": faults.is_slow and not faults.disagree,
        "NUTS diverges": faults.divergences > _MOST_DIVERGENCES,
    }
    return "; ".join(cause for cause, holds in causes.items() if holds)


def _describe_places(name: str, is_bad: np.ndarray) -> str:
    if not is_bad.ndim:
        return f"They disagree on {name!r}."
    box = ", ".join(f"{axis.min()}:{axis.max() + 1}" for axis in np.nonzero(is_bad))
    return f"They disagree at {is_bad.sum():,} of the {is_bad.size:,} places of {name!r}, within {name}[{box}]."


def _describe_burn_in(draws: Draws, burn_in: int | None) -> str:
    num_warmup = _num_warmup(draws)
    if burn_in is None:
        return "The draws were still drifting in the second half of the run."
    if burn_in > num_warmup:
        return f"Burn-in lasted to sweep {burn_in}, so {burn_in - num_warmup} kept draws a chain belong to it."
    return (
        f"Burnt in by sweep {burn_in} of the {num_warmup} of warm-up."
        if num_warmup
        else "The first draws show no drift."
    )


def _advice(draws: Draws, faults: _Faults, modes: Modes) -> str:
    if faults.disagree and any(
        _switches_labels(values) for values in draws.sites.values() if is_labels(values)
    ):
        return (
            "the chains show one labelling under different names. If the names mean nothing, break the symmetry, as "
            "with ordered means; if they do, use ParallelTempering."
        )
    if faults.drifts:
        return "raise warmup_steps, to twice the burn-in or more, and check again."
    if faults.divergences > _MOST_DIVERGENCES:
        return "raise NUTS's target_accept_prob, or reparameterise the model."
    if not modes.reliable:
        return "the chains are stuck in different modes. Use ParallelTempering, or a tighter prior."
    return "run longer, with thinning if memory is short. If that fails, use ParallelTempering."


def _switches_labels(labels: np.ndarray) -> bool:
    """Whether two chains' last draws differ much as they are, and far less after renaming."""
    first, *others = labels[:, -1].reshape(len(labels), -1)
    present = distinct_labels(labels[:, -1])
    for other in others if 1 < len(present) <= 256 else ():
        table = np.zeros((len(present), len(present)))
        np.add.at(
            table,
            (np.searchsorted(present, first), np.searchsorted(present, other)),
            1 / len(first),
        )
        if (
            table.trace() < 0.7
            and min(table.max(0).sum(), table.max(1).sum()) > 0.9 > 1.05 * table.max()
        ):
            return len(first) > 4 * len(present)
    return False
