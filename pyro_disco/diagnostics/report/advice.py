"""Recognise the usual causes of a run that is not usable, and name the one thing to try next."""

import math
from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from pyro_disco.diagnostics.convergence.mixing import Mixing
from pyro_disco.diagnostics.convergence.standards import Standards, entry_name
from pyro_disco.diagnostics.draws import Draws, is_labels
from pyro_disco.diagnostics.modes.search import Modes
from pyro_disco.mcmc.label_statistics import distinct_labels

_USUAL_DEPTH = 10
_SHORTEST_WARM_UP = 40
_MARGIN = 2  # a small effective sample size is itself uncertain, and often too high

_MOST_SITES = 20
_MOST_SCALES = 8  # entries of one site that are tried as a funnel's scale
_LEAST_FUNNEL = 0.5  # rank correlation between a scale and a spread
_FAR_APART = 3  # sds within a chain


def advise(
    draws: Draws, mixing: Mixing, standards: Standards, modes: Modes, burn_in: int | None
) -> str:
    if not mixing.inner_chains_mix:
        return "keep the prior away from couplings that freeze the field, or make it smaller."
    if mixing.disagree and (advice := _on_symmetry(draws)):
        return advice
    if standards.fails("divergences") and 0 < draws.num_warmup < _SHORTEST_WARM_UP:
        return "NUTS had too few steps to adapt. Run again with warmup_steps of 200."
    if advice := _on_geometry(draws, standards):
        return advice
    if mixing.drifts and burn_in is not None:
        return (
            f"run again with warmup_steps higher by {max(2 * (burn_in - draws.num_warmup), 100)}."
        )
    if not modes.reliable and not mixing.drifts:
        return _on_modes(draws, modes)
    return _on_length(draws, standards, mixing)


def _has_a_field(draws: Draws) -> bool:
    """Only such a model can be tempered."""
    has_labels = any(is_labels(values) and values.ndim > 2 for values in draws.sites.values())
    return "temperature" in draws.stats or (has_labels and not draws.stats)


def _tempering(draws: Draws) -> str:
    return "raise num_temperatures" if draws.is_tempered else "use ParallelTempering"


def _on_symmetry(draws: Draws) -> str | None:
    if name := _site_with_swapped_entries(draws):
        return (
            f"the chains hold the entries of {name!r} in different orders. Put them in order: wrap "
            "their prior, as one event, in TransformedDistribution(prior, OrderedTransform()). "
            "That prior is then one of the first entry and of the logarithms of the gaps."
        )
    for name, values in draws.sites.items():
        if is_labels(values) and _switches_labels(values):
            return (
                f"the chains show one labelling of {name!r} under different names. If the names "
                f"mean nothing, break the symmetry, as with ordered means; if they do, "
                f"{_tempering(draws)}."
            )
    return None


def _on_geometry(draws: Draws, standards: Standards) -> str | None:
    is_struggling = standards.fails("divergences", "bfmi", "depth") or standards.shortfall > 2
    if is_struggling and "diverging" in draws.stats and (funnel := _find_funnel(draws)):
        return (
            f"{funnel.scale} sets the spread of {funnel.site!r}, which makes a funnel. Use the "
            f"non-centred form: poutine.reparam(model, {{{funnel.site!r}: LocScaleReparam(0.0)}})."
        )
    where = "in nuts_options" if "temperature" in draws.stats else "to NUTS"
    if standards.fails("divergences"):
        return (
            f"pass target_accept_prob=0.99 {where}. If it still diverges, look for a jump or a "
            "hard edge in the density."
        )
    if standards.fails("depth"):
        reached = int(np.max(draws.stats.get("tree_depth", _USUAL_DEPTH)))
        depth = max(reached + 2, _USUAL_DEPTH)
        return f"pass max_tree_depth={depth} {where}, and full_mass=True if latents are correlated."
    if standards.fails("bfmi"):
        return "the energy moves slowly, as under very heavy tails. Give the scales tighter priors."
    return None


def _on_modes(draws: Draws, modes: Modes) -> str:
    stuck = (
        f"the chains are stuck in different modes of {modes.site!r}, which more draws seldom mend"
    )
    if _has_a_field(draws):
        return f"{stuck}: {_tempering(draws)}."
    return f"{stuck}. Rule out all but one by the prior, or fit each apart; see find_modes."


def _on_length(draws: Draws, standards: Standards, mixing: Mixing) -> str:
    num_draws = draws.shape[1]
    more = num_draws * max(_MARGIN * standards.shortfall - 1, 2)
    digits = 10 ** max(int(math.log10(more)) - 1, 1)
    rounded = math.ceil(more / digits) * digits
    if mixing.drifts:
        return f"the drift has not ended. Run again with warmup_steps and num_samples of {rounded}."
    advice = f"draw {rounded} more a chain, as by mcmc.extend({rounded}) under VectorizedMCMC."
    if mixing.disagree and _has_a_field(draws):
        return f"{advice} If the chains still disagree, {_tempering(draws)}."
    return advice


class _Funnel(NamedTuple):
    scale: str  # with its index
    site: str  # whose spread it sets


def _find_funnel(draws: Draws) -> _Funnel | None:
    real = [(name, values) for name, values in draws.sites.items() if not is_labels(values)][
        :_MOST_SITES
    ]
    flat = {name: values.reshape(np.prod(draws.shape), -1) for name, values in real}
    spreads = {name: _ranks(_spread(values)) for name, values in flat.items()}
    scales = {
        name: _ranks(values) for name, values in flat.items() if values.shape[1] <= _MOST_SCALES
    }
    best = _LEAST_FUNNEL
    funnel = None
    for scale, site in permutations(flat, 2):
        if scale not in scales:
            continue
        correlations = abs(spreads[site] @ scales[scale])
        if correlations.max() > best:
            best = correlations.max()
            shape = draws.sites[scale].shape[2:]
            funnel = _Funnel(entry_name(scale, int(correlations.argmax()), shape), site)
    return funnel


def _spread(values: np.ndarray) -> np.ndarray:
    """Of each draw: among its entries, which may share a moving mean, or else about the median."""
    if values.shape[1] > 2:
        return values.std(1)
    return abs(values - np.median(values, 0)).sum(1)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Centred, and of length 1."""
    centred = rankdata(values, axis=0) - (len(values) + 1) / 2
    return centred / np.linalg.norm(centred, axis=0).clip(min=1e-12)


def _site_with_swapped_entries(draws: Draws) -> str | None:
    """One whose chains differ much as they are, and far less once its entries are sorted."""
    for name, values in draws.sites.items():
        if is_labels(values) or values.ndim < 3:
            continue
        means = values.mean(1)
        sd = np.median(values.std(1))
        apart = np.ptp(means, axis=0).max()
        axes = range(1, means.ndim)
        apart_if_sorted = min(np.ptp(np.sort(means, axis), axis=0).max() for axis in axes)
        if apart > _FAR_APART * sd and apart_if_sorted < apart / 5:
            return name
    return None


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
