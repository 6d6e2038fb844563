"""Judge posteriors by where the true values rank among their draws."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LEVEL = 0.9
FALSE_ALARMS = 0.01  # for all sites together
_NUM_TESTS = 5  # of each site: the mean and the width, pooled and by entry, and the shape
_LEAST_NARROWING = 0.05
_MOST_LINES = 12
_CONSISTENT = "calibrated"


class Ranks(NamedTuple):
    ranks: Tensor  # (…, *site), uniform on (0, 1) if the posterior is right
    widths: Tensor  # the draws' mean distance from each other


def rank(draws: Tensor, truth: Tensor) -> Ranks:
    """Of ``truth`` among ``draws``, which have one more leading axis. Ties are broken at random."""
    num_below = (draws < truth).sum(0)
    num_tied = (draws == truth).sum(0) + 1
    shares = torch.rand(truth.shape, dtype=torch.float64)
    return Ranks((num_below + shares * num_tied) / (len(draws) + 1), _width(draws))


def _width(draws: Tensor) -> Tensor:
    count = len(draws)
    weights = 2 * torch.arange(count, dtype=torch.float64) - (count - 1)
    return draws.double().sort(0).values.movedim(0, -1) @ weights * 2 / (count * (count - 1))


@dataclass(frozen=True, repr=False)
class CalibrationReport:
    """The result of simulation-based calibration. Each attribute has an item for each site.

    :param ranks: (run, *site): the share of the draws below the truth. They are uniform if the
        posterior is right.
    :param coverage: how often the central 90% interval held the truth.
    :param narrowing: 1 − the posterior's width over the prior's. The prior itself is calibrated,
        and gets 0.
    :param verdicts: ``"calibrated"``, or the fault: ``"too narrow"``, ``"too wide"``,
        ``"biased high"``, ``"biased low"`` or ``"misshapen"``.
    """

    ranks: dict[str, np.ndarray]
    coverage: dict[str, float]
    narrowing: dict[str, float]
    verdicts: dict[str, str]

    @property
    def is_calibrated(self) -> bool:
        """Whether no site shows a fault."""
        return all(verdict == _CONSISTENT for verdict in self.verdicts.values())

    def __bool__(self) -> bool:
        return self.is_calibrated

    def __repr__(self) -> str:
        count = len(next(iter(self.ranks.values())))
        error = (LEVEL * (1 - LEVEL) / count) ** 0.5
        lead = "No fault found" if self.is_calibrated else "Not calibrated"
        lines = [f"{lead} in {count} runs. Chance moves a coverage by about {error:.0%}."]
        for name, verdict in self.verdicts.items():
            narrowing = self.narrowing[name]
            width = f"{narrowing:.0%} narrower than the prior"
            if narrowing < _LEAST_NARROWING:
                width = "no narrower than the prior, so nothing was learnt"
            cover = f"{LEVEL:.0%} intervals cover {self.coverage[name]:.0%}"
            lines.append(f"  {name}: {verdict}; {cover}; {width}")
        return "\n".join(lines)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The ranks' distribution function less the uniform one, in a band for chance.

        A curve above the band means draws that are too high. One that is above it on the left and
        below on the right means draws that are too narrow.

        :param ax: matplotlib's axes; by default new ones.
        """
        import matplotlib.pyplot as plt  # it is slow to import

        ax = ax or plt.figure(figsize=(6, 4), layout="constrained").subplots()
        grid = np.linspace(0, 1, 101)
        count = len(next(iter(self.ranks.values())))
        # This pointwise level keeps a whole curve inside about 99 times in 100.
        low, high = stats.binom.interval(0.9995, count, grid)
        ax.fill_between(grid, low / count - grid, high / count - grid, color="0.88")
        handles = []
        for number, ranks in enumerate(self.ranks.values()):
            entries = ranks.reshape(count, -1)[:, :_MOST_LINES]
            shares = (entries <= grid[:, None, None]).mean(1)
            handles.append(ax.plot(grid, shares - grid[:, None], color=f"C{number}")[0])
        legend = ax.legend(handles, [f"{name}: {own}" for name, own in self.verdicts.items()])
        for text in legend.get_texts():
            text.set_parse_math(False)
        ax.set(xlabel="rank of the truth", ylabel="excess share of runs", xlim=(0, 1))
        return ax


def judge(results: dict[str, Ranks], truths: dict[str, Tensor]) -> CalibrationReport:
    ranks = {name: own.ranks.numpy() for name, own in results.items()}
    least_p = FALSE_ALARMS / (_NUM_TESTS * len(ranks))
    narrowing = {}
    for name, own in results.items():
        prior = _width(truths[name])
        ratios = own.widths.mean(0)[prior > 0] / prior[prior > 0]
        narrowing[name] = float((1 - ratios.mean()).nan_to_num())
    return CalibrationReport(
        ranks,
        {name: float((abs(own - 0.5) <= LEVEL / 2).mean()) for name, own in ranks.items()},
        narrowing,
        {name: _verdict(own.reshape(len(own), -1), least_p) for name, own in ranks.items()},
    )


def _verdict(ranks: np.ndarray, least_p: float) -> str:
    """If all is right, the ranks' normal scores (run, entry) have the mean 0 and the variance 1."""
    count, size = ranks.shape
    scores = stats.norm.ppf(ranks.clip(1e-9, 1 - 1e-9))
    means = scores.mean(0)
    squares = (scores - means) ** 2 * count / (count - 1)
    below = stats.chi2.cdf((count - 1) * squares.mean(0), count - 1)
    strengths = {
        "bias": _strongest(means * count**0.5, scores.mean(1), least_p),
        "width": _strongest(stats.norm.ppf(below), squares.mean(1) - 1, least_p),
    }
    faults = []
    if abs(strengths["bias"]) > 1:
        faults.append("biased low" if strengths["bias"] > 0 else "biased high")
    # Ranks that pile up at one end are close together, whatever the width.
    if strengths["width"] > 1 or (strengths["width"] < -1 and not faults):
        faults.append("too narrow" if strengths["width"] > 0 else "too wide")
    if not faults and stats.kstest(ranks, "uniform").pvalue.min() < least_p / size:
        faults.append("misshapen")
    return " and ".join(faults) or _CONSISTENT


def _strongest(by_entry: np.ndarray, by_run: np.ndarray, least_p: float) -> float:
    """The signed evidence of one entry, or of all together, over the least that counts."""
    size = len(by_entry)
    strengths = list(by_entry / stats.norm.isf(least_p / size / 2))
    if size > 1:
        # Entries may be correlated, so the runs' own scatter is the yardstick.
        error = max(by_run.std(ddof=1), abs(by_run.mean()) * 1e-6) / len(by_run) ** 0.5
        strengths.append(by_run.mean() / error / stats.t.isf(least_p / 20, len(by_run) - 1))
    return max(strengths, key=abs)
