"""Check a fit's simulations before training, and its calibration after."""

import torch

from pyro_disco.runtime.checks import warn
from pyro_disco.simulation.ranks import rank, rank_jointly
from pyro_disco.simulation.report import CalibrationReport, judge
from pyro_disco.simulation.simulator.simulations import Simulations
from pyro_disco.simulation.training import Fit

FEWEST_SIMULATIONS = 200
_DRAWS_FOR_VALIDATION = 49
_RUNS_FOR_THE_JOINT = 200
_LEAST_COVERAGE = 0.85
_DRAWS_AT_ONCE = 20_000


def check_simulations(simulations: Simulations) -> None:
    if len(simulations) < FEWEST_SIMULATIONS:
        raise ValueError(
            f"Only {len(simulations)} simulations did not fail, of the {FEWEST_SIMULATIONS} that "
            "are needed. Raise num_simulations, or narrow the prior."
        )
    if all((values == values[0]).all() for values in simulations.data.values()):
        raise ValueError(
            f"All simulations gave the same {list(simulations.data)}. Name sites that the model "
            "draws, and do not seed random numbers inside it."
        )


def validate(fit: Fit, simulations: Simulations) -> CalibrationReport:
    truths = {name: values[: fit.num_held_out] for name, values in simulations.latents.items()}
    pieces = fit.features[: fit.num_held_out].split(_DRAWS_AT_ONCE // _DRAWS_FOR_VALIDATION)
    parts = [fit.network.sample(piece, _DRAWS_FOR_VALIDATION) for piece in pieces]
    draws = {name: torch.cat([part[name] for part in parts], 1) for name in truths}
    joint = [
        rank_jointly(
            {name: values[:, run] for name, values in draws.items()},
            {name: values[run] for name, values in truths.items()},
        )
        for run in range(min(fit.num_held_out, _RUNS_FOR_THE_JOINT))
    ]
    ranks = {name: rank(draws[name], truth) for name, truth in truths.items()}
    return judge(ranks, truths, torch.stack(joint))


def warn_of_poor_coverage(report: CalibrationReport) -> None:
    for name, coverage in report.coverage.items():
        if coverage < _LEAST_COVERAGE and report.verdicts[name] != "calibrated":
            warn(
                f"On held-out simulations, the 90% intervals of {name!r} cover {coverage:.0%}. "
                "Raise num_simulations or num_steps."
            )
