"""The verdict on a run."""

import html
from dataclasses import dataclass, replace

import numpy as np

from pyro_disco.diagnostics.advice import advise
from pyro_disco.diagnostics.agreement import Quantities
from pyro_disco.diagnostics.burn_in import date_burn_in
from pyro_disco.diagnostics.draws import (
    Arrays,
    Draws,
    Source,
    compact,
    is_frozen,
    is_labels,
    read_draws,
)
from pyro_disco.diagnostics.faults import find_faults
from pyro_disco.diagnostics.findings import complaints, headline, remarks
from pyro_disco.diagnostics.log_density import with_log_density
from pyro_disco.diagnostics.modes import most_modes
from pyro_disco.diagnostics.standards import Check, apply_standards
from pyro_disco.diagnostics.summaries import gather_series
from pyro_disco.mcmc.label_statistics import IndicatorStatistics, indicator_statistics

_FEWEST_DRAWS = 20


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
    quantities = Quantities.of_series(series.values)

    faults = find_faults(draws, by_label, series, quantities)
    standards = apply_standards(draws, series, quantities)
    is_usable = faults.converged and not standards.fails()
    r_hat, ess = _worst(quantities, series.num_reported, by_label)
    modes = most_modes(draws, by_label)
    burn_in = date_burn_in(draws, series.values, faults.drifts)

    findings = [headline(faults, standards), *complaints(standards)]
    findings += remarks(draws, faults, modes, burn_in, is_usable)
    if is_usable:
        findings.append(f"Worst R-hat {r_hat:.3f}; least effective sample size {ess:.0f}.")
    else:
        findings.append(f"Next: {advise(draws, faults, standards, modes, burn_in)}")
    return Diagnosis(
        converged=faults.converged,
        burn_in=burn_in,
        r_hat=r_hat,
        ess=ess,
        num_modes=len(modes.weights),
        findings=tuple(findings),
        disagreement=faults.places,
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
    quantities: Quantities, num_reported: int, by_label: dict[str, IndicatorStatistics]
) -> tuple[float, float]:
    """The greatest R-hat and the least effective sample size."""
    r_hats = [quantities.r_hat[:num_reported], *(found.r_hat for found in by_label.values())]
    sizes = [quantities.ess[:num_reported], *(found.ess for found in by_label.values())]
    r_hat = np.nanmax(np.hstack(r_hats), initial=0)
    ess = np.nanmin(np.hstack(sizes), initial=np.inf)
    return float(r_hat), float(ess)
