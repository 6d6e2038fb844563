"""The verdict on a run, in figures and in words."""

import html
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pyro_disco.diagnostics.convergence.burn_in import date_burn_in
from pyro_disco.diagnostics.convergence.mixing import ChainStatistics, Mixing, check_mixing
from pyro_disco.diagnostics.convergence.series import gather_series
from pyro_disco.diagnostics.convergence.standards import (
    Check,
    Standards,
    apply_standards,
    entry_name,
)
from pyro_disco.diagnostics.draws import (
    Arrays,
    Draws,
    Source,
    compact,
    is_frozen,
    is_labels,
    read_draws,
    with_log_density,
)
from pyro_disco.diagnostics.modes.search import Modes, most_modes
from pyro_disco.diagnostics.report.advice import advise
from pyro_disco.mcmc.label_statistics import IndicatorStatistics, indicator_statistics

_FEWEST_DRAWS = 20

_MOST_LISTED = 4


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What :func:`diagnose` found. Printing it gives the findings.

    :param converged: whether the chains have burnt in, agree, move fast enough and seldom diverge.
        That may hold for a run that is too short to use.
    :param burn_in: the steps needed, counted from the first that the source has an energy or a draw
        for. None if the drift did not end.
    :param r_hat: the worst R-hat.
    :param ess: the least effective sample size.
    :param num_modes: as :func:`find_modes` counts them.
    :param findings: the verdict in sentences, the headline first.
    :param disagreement: for each site, a mask in its shape, true where the chains disagree.
    :param usable: whether it has converged, and meets the usual standards for R-hat, bulk and tail
        ESS, divergences, tree depth and E-BFMI.
    :param checks: each of those standards that applies, with what was found and where.
    """

    converged: bool
    burn_in: int | None
    r_hat: float
    ess: float
    num_modes: int
    findings: tuple[str, ...]
    disagreement: Arrays
    usable: bool = False
    checks: tuple[Check, ...] = ()

    def __repr__(self) -> str:
        return "\n".join(self.findings)

    def _repr_html_(self) -> str:
        first, *rest = self.findings
        titles = tuple(f"{check.title}:" for check in self.checks)
        items = [f"<li>{html.escape(line)}</li>" for line in rest if not line.startswith(titles)]
        head = "".join(f"<th>{title}</th>" for title in ("Check", "Found", "Needed", "Worst", ""))
        table = f"<table><tr>{head}</tr>{''.join(map(_row, self.checks))}</table>"
        lead = f"<p><strong>{html.escape(first)}</strong></p>"
        return f"{lead}{table if self.checks else ''}<ul>{''.join(items)}</ul>"


def _row(check: Check) -> str:
    texts = (check.title, check.found, check.needed, check.where)
    cells = [*map(html.escape, texts), "passes" if check.passes else "<strong>fails</strong>"]
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def diagnose(source: Source, *, num_chains: int | None = None) -> Diagnosis:
    """Say whether a run's draws can be used and, if not, why, where, and what to try next.

    It also counts the modes that they found. About 1% of good runs that are long enough are called
    unusable, however many pixels or parameters they have.

    :param source: a finished MCMC, an ArviZ object, or {name: array of shape (chain, draw, ...)}.
        Integers are labels, and are tested as numbers too if they take many values.
    :param num_chains: of a dict. Needed if its draws are flat, as from ``get_samples()``, or if it
        has over 16 chains.

    >>> diagnose({"y": np.random.default_rng(0).integers(3, size=(4, 200, 8, 8))}).usable
    True
    """
    return diagnose_draws(with_log_density(source, read_draws(source, num_chains)))


def diagnose_draws(draws: Draws) -> Diagnosis:
    sites = {
        name: compact(values) for name, values in draws.sites.items() if name not in draws.derived
    }
    draws = replace(draws, sites=sites or draws.sites)
    if reason := _why_undecidable(draws):
        return Diagnosis(False, None, np.nan, np.nan, 0, (f"Cannot tell: {reason}",), {})

    label_sites = {name: values for name, values in draws.sites.items() if is_labels(values)}
    by_label = {name: indicator_statistics(labels) for name, labels in label_sites.items()}
    series = gather_series(draws, by_label)
    statistics = ChainStatistics.of_series(series.values)

    mixing = check_mixing(draws, by_label, series, statistics)
    standards = apply_standards(draws, series, statistics)
    is_usable = mixing.converged and not standards.fails()
    r_hat, ess = _worst(statistics, series.num_reported, by_label)
    modes = most_modes(draws, by_label)
    burn_in = date_burn_in(draws, series.values, mixing.drifts)

    findings = [_headline(mixing, standards), *_failed_checks(standards)]
    findings += _remarks(draws, mixing, modes, burn_in, is_usable)
    if is_usable:
        findings.append(f"Worst R-hat {r_hat:.3f}; least effective sample size {ess:.0f}.")
    else:
        findings.append(f"Next: {advise(draws, mixing, standards, modes, burn_in)}")
    return Diagnosis(
        converged=mixing.converged,
        burn_in=burn_in,
        r_hat=r_hat,
        ess=ess,
        num_modes=len(modes.weights),
        findings=tuple(findings),
        disagreement=mixing.places,
        usable=is_usable,
        checks=tuple(standards.checks.values()),
    )


def _why_undecidable(draws: Draws) -> str | None:
    num_chains, num_draws = draws.shape
    if not draws.is_posterior:
        return (
            "annealing keeps the best state it has seen, which is no posterior. Sample with Gibbs."
        )
    if draws.is_independent:
        return (
            "these are independent draws from a fitted approximation, so there is no chain to "
            "test. Measure the approximation with check_calibration."
        )
    if num_chains < 2:
        return "one chain cannot show what it missed. Run with num_chains=4."
    if num_draws < _FEWEST_DRAWS:
        return f"{num_draws} draws a chain are too few. Keep 100 or more."
    if all(map(is_frozen, draws.sites.values())):
        return (
            "every draw is the same, so the state is certain or the chains are frozen. Start them "
            "apart."
        )
    return None


def _worst(
    statistics: ChainStatistics, num_reported: int, by_label: dict[str, IndicatorStatistics]
) -> tuple[float, float]:
    """The greatest R-hat and the least effective sample size."""
    r_hats = [statistics.r_hat[:num_reported], *(found.r_hat for found in by_label.values())]
    sizes = [statistics.ess[:num_reported], *(found.ess for found in by_label.values())]
    r_hat = np.nanmax(np.hstack(r_hats), initial=0)
    ess = np.nanmin(np.hstack(sizes), initial=np.inf)
    return float(r_hat), float(ess)


def _headline(mixing: Mixing, standards: Standards) -> str:
    too_few = mixing.is_slow or standards.fails("bulk", "tail", "totals")
    causes = {
        "the first draws have not burnt in": mixing.drifts,
        "the chains disagree": mixing.disagree or standards.fails("r_hat"),
        "there are too few effective draws": too_few and not mixing.disagree,
        "NUTS diverges": mixing.diverges or standards.fails("divergences"),
        "NUTS reaches its depth limit": standards.fails("depth"),
        "NUTS explores the energy too slowly": standards.fails("bfmi"),
        "the inner chains on a field do not mix": not mixing.inner_chains_mix,
    }
    if found := [cause for cause, holds in causes.items() if holds]:
        return f"Not usable: {'; '.join(found)}."
    return "Usable: the chains have burnt in, they agree, and there are enough effective draws."


def _failed_checks(standards: Standards) -> Iterator[str]:
    for check in standards.checks.values():
        if not check.passes:
            where = f" for {check.where}" if check.where else ""
            yield f"{check.title}: {check.found}{where}. It should be {check.needed}."


def _remarks(
    draws: Draws, mixing: Mixing, modes: Modes, burn_in: int | None, is_usable: bool
) -> Iterator[str]:
    """Good news is left out of a bad verdict."""
    for name, is_bad in mixing.places.items():
        if is_bad.any():
            yield _describe_places(name, is_bad)
    for name, values in draws.sites.items():
        if is_frozen(values):
            yield f"Cannot tell for {name!r}: it never changes, so it is certain or frozen."
    if is_usable or mixing.drifts:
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
