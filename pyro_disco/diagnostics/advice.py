"""The one thing to try next on a run that is not usable."""

import math

import numpy as np

from pyro_disco.diagnostics.draws import Draws, is_labels
from pyro_disco.diagnostics.faults import Faults
from pyro_disco.diagnostics.modes import Modes
from pyro_disco.diagnostics.standards import Standards
from pyro_disco.diagnostics.symptoms import find_funnel, site_with_swapped_entries, switches_labels

_USUAL_DEPTH = 10
_MARGIN = 2  # a small effective sample size is itself uncertain, and often too high


def advise(
    draws: Draws, faults: Faults, standards: Standards, modes: Modes, burn_in: int | None
) -> str:
    if not faults.inner_chains_mix:
        return "keep the prior away from couplings that freeze the field, or make it smaller."
    if faults.disagree and (advice := _on_symmetry(draws)):
        return advice
    if advice := _on_geometry(draws, standards):
        return advice
    if faults.drifts and burn_in is not None:
        return (
            f"run again with warmup_steps higher by {max(2 * (burn_in - draws.num_warmup), 100)}."
        )
    if not modes.reliable and not faults.drifts:
        return _on_modes(draws, modes)
    return _on_length(draws, standards, faults)


def _has_a_field(draws: Draws) -> bool:
    """Only such a model can be tempered."""
    has_labels = any(is_labels(values) and values.ndim > 2 for values in draws.sites.values())
    return "temperature" in draws.stats or (has_labels and not draws.stats)


def _tempering(draws: Draws) -> str:
    return "raise num_temperatures" if draws.is_tempered else "use ParallelTempering"


def _on_symmetry(draws: Draws) -> str | None:
    if name := site_with_swapped_entries(draws):
        return (
            f"the chains hold the entries of {name!r} in different orders. Put them in order: wrap "
            "their prior, as one event, in TransformedDistribution(prior, OrderedTransform()). "
            "That prior is then one of the first entry and of the logarithms of the gaps."
        )
    for name, values in draws.sites.items():
        if is_labels(values) and switches_labels(values):
            return (
                f"the chains show one labelling of {name!r} under different names. If the names "
                f"mean nothing, break the symmetry, as with ordered means; if they do, "
                f"{_tempering(draws)}."
            )
    return None


def _on_geometry(draws: Draws, standards: Standards) -> str | None:
    is_struggling = standards.fails("divergences", "bfmi", "depth") or standards.shortfall > 2
    if is_struggling and "diverging" in draws.stats and (funnel := find_funnel(draws)):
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


def _on_length(draws: Draws, standards: Standards, faults: Faults) -> str:
    num_draws = draws.shape[1]
    more = num_draws * max(_MARGIN * standards.shortfall - 1, 2)
    digits = 10 ** max(int(math.log10(more)) - 1, 1)
    rounded = math.ceil(more / digits) * digits
    if faults.drifts:
        return f"the drift has not ended. Run again with warmup_steps and num_samples of {rounded}."
    advice = f"draw {rounded} more a chain, as by mcmc.extend({rounded}) under VectorizedMCMC."
    if faults.disagree and _has_a_field(draws):
        return f"{advice} If the chains still disagree, {_tempering(draws)}."
    return advice
