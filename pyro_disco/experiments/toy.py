"""Fit one Gaussian to a mixture of two, under two losses: section 1 of the supplement to DISCO
Nets.
"""

from itertools import product
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from pyro.distributions import Categorical
from torch import Tensor

from pyro_disco import decide, energy_score
from pyro_disco.dissimilarities import Euclidean
from pyro_disco.experiments.estimates import Estimate
from pyro_disco.experiments.report import Cell, Report
from pyro_disco.experiments.sources import DataError

LOSSES = {"A": Euclidean(weights=[10, 0.1]), "B": Euclidean(weights=[0.1, 10])}
MIXTURE = torch.tensor([[1, 1.5, 2, 0.8], [0, -0.5, 0.7, 0.6]])  # μ₁, μ₂, σ₁, σ₂
GRID = torch.tensor(list(product(*[range(-3, 4)] * 2, *[(0.1, 0.6, 1.1, 1.6)] * 2)))
READINGS = {"variances": 0.5, "standard deviations": 1.0}  # the power of σ that scales the noise
_NUM_EXAMPLES = 10_000


def run(report: Report, data: Path | None) -> None:
    """The supplement writes σ, but calls it a variance, so both readings are run."""
    if data is not None:
        raise DataError("toy draws its own data. Leave out --data.")
    count = 1000 if report.scale == "quick" else _NUM_EXAMPLES
    report.start("drawn from the paper's mixture", True, examples=(count, _NUM_EXAMPLES))
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for axes, (reading, power) in zip(figure.subplots(1, 2), READINGS.items(), strict=True):
        train = draw_mixture(count, power)
        test = draw_mixture(count, power)
        fits = {name: search_grid(train, loss, power) for name, loss in LOSSES.items()}
        _report_errors(report, reading, fits, test, torch.randn(10, count, 2), power)
        axes.scatter(*test[:2000].T, s=2, color="0.6")
        for name, colour, style in zip(fits, ("C0", "C1"), ("-", "--"), strict=True):
            x, y = fits[name][:2].tolist()
            width, height = (4 * fits[name][2:] ** power).tolist()
            label = f"fit under Δ_{name}, 2 sd"
            axes.add_patch(
                Ellipse(
                    (x, y), width, height, fill=False, color=colour, ls=style, lw=2, label=label
                )
            )
        axes.set(title=f"σ read as {reading}", xlabel="y₁", ylabel="y₂")
        axes.legend()
    report.figure("fits", figure)


def draw_mixture(count: int, power: float) -> Tensor:
    return _transform(
        torch.randn(count, 2),
        MIXTURE[Categorical(torch.tensor([0.7, 0.3])).sample((count,))],
        power,
    )


def search_grid(examples: Tensor, loss: Euclidean, power: float) -> Tensor:
    """All candidates share their K = 2 noise, so that chance favours none."""
    noise = torch.randn(2, *examples.shape)
    draws = (_transform(noise, candidate, power) for candidate in GRID)
    return GRID[
        torch.stack(
            [
                energy_score(samples, examples, event_dim=1, dissimilarity=loss).mean()
                for samples in draws
            ]
        ).argmin()
    ]


def _transform(noise: Tensor, parameters: Tensor, power: float) -> Tensor:
    return parameters[..., :2] + parameters[..., 2:] ** power * noise


def _report_errors(
    report: Report, reading: str, fits: dict[str, Tensor], test: Tensor, noise: Tensor, power: float
) -> None:
    errors = {
        (trained, judged): Estimate.mean(
            loss(decide(_transform(noise, fit, power), event_dim=1, dissimilarity=loss), test, 1)
        )
        for trained, fit in fits.items()
        for judged, loss in LOSSES.items()
    }
    rows: dict[str, dict[str, Cell]] = {
        f"Trained on Δ_{trained}": {
            "μ₁, μ₂, σ₁, σ₂": ", ".join(f"{value:g}" for value in fit.tolist())
        }
        | {f"Δ_{judged}": errors[trained, judged] for judged in LOSSES}
        for trained, fit in fits.items()
    }
    report.table(f"Test loss under MEU, with σ read as {reading}", rows, digits=3)
    for matching, other in ("AB", "BA"):
        report.finding(
            f"With {reading}, training on Δ_{matching} gives the lower Δ_{matching}",
            errors[other, matching] - errors[matching, matching],
        )
