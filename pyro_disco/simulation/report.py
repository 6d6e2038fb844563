"""Judge posteriors by where the true values rank among their draws."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import stats
from torch import Tensor

from pyro_disco.simulation.ranks import Ranks, chosen_numbers, mean_distance, pairs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LEVEL = 0.9
FALSE_ALARMS = 0.01  # for all sites together
_JOINT_SHARE = 0.2  # of those
_NUM_TESTS = 5  # of each site: the mean and the width, pooled and by entry, and the shape
_LEAST_NARROWING = 0.05
_MOST_LINES = 12
_CONSISTENT = "calibrated"
_WRONG_JOINTLY = "wrong jointly"


@dataclass(frozen=True, repr=False)
class CalibrationReport:
    """The result of simulation-based calibration. Each attribute has an item for each site.

    :param ranks: (run, *site): the share of the draws below the truth. They are uniform if the
        posterior is right.
    :param coverage: how often the central 90% interval held the truth.
    :param narrowing: 1 − the posterior's width over the prior's. The prior itself is calibrated,
        and gets 0.
    :param verdicts: ``"calibrated"``, or the fault: ``"too narrow"``, ``"too wide"``,
        ``"biased high"``, ``"biased low"`` or ``"misshapen"``; or ``"wrong jointly"`` if each
        number is right alone, and their dependence is not.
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
        legend = ax.legend(
            handles, [f"{name}: {verdict}" for name, verdict in self.verdicts.items()]
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        ax.set(xlabel="rank of the truth", ylabel="excess share of runs", xlim=(0, 1))
        return ax


def judge(results: dict[str, Ranks], truths: dict[str, Tensor], joint: Tensor) -> CalibrationReport:
    """``joint`` holds the results of :func:`rank_jointly`, (run, quantity)."""
    ranks = {name: result.ranks.numpy() for name, result in results.items()}
    joint_share = _JOINT_SHARE if joint.numel() else 0
    least_p = FALSE_ALARMS * (1 - joint_share) / (_NUM_TESTS * len(ranks))
    by_entry = {name: values.reshape(len(values), -1) for name, values in ranks.items()}
    verdicts = {name: _verdict(values, least_p) for name, values in by_entry.items()}
    # A fault of one site spoils the joint too, and says more.
    if joint_share and set(verdicts.values()) == {_CONSISTENT}:
        sites = np.repeat(list(ranks), [values.shape[1] for values in by_entry.values()])
        culprits = _wrong_jointly(joint.numpy(), sites, FALSE_ALARMS * joint_share)
        verdicts |= dict.fromkeys(culprits, _WRONG_JOINTLY)
    narrowing = {}
    for name, result in results.items():
        prior = mean_distance(truths[name])
        ratios = result.widths.mean(0)[prior > 0] / prior[prior > 0]
        narrowing[name] = float((1 - ratios.mean()).nan_to_num())
    return CalibrationReport(
        ranks,
        {name: float((abs(values - 0.5) <= LEVEL / 2).mean()) for name, values in ranks.items()},
        narrowing,
        verdicts,
    )


def _wrong_jointly(ranks: np.ndarray, sites: np.ndarray, false_alarms: float) -> list[str]:
    """The sites of the pairs that fail, or all if only the whole does. Each number has its site."""
    sites = sites[chosen_numbers(len(sites)).numpy()]
    sites_of_sums = np.tile(sites[pairs(len(sites)).numpy()], 2)  # and of the differences
    # Folded ranks show a dependence whose sign changes with the data.
    p_values = 2 * np.minimum(_least_p(ranks), _least_p(abs(2 * ranks - 1)))
    of_pairs, of_all = np.split(p_values, [sites_of_sums.shape[1]])
    culprits = sites_of_sums[:, of_pairs < false_alarms / 2 / len(of_pairs)]
    if not culprits.size and of_all.min() < false_alarms / 2 / len(of_all):
        culprits = sites
    return np.unique(culprits).tolist()


def _least_p(ranks: np.ndarray) -> np.ndarray:
    """For each column, a p-value of the mean and the variance of its normal scores."""
    count = len(ranks)
    scores = stats.norm.ppf(ranks.clip(1e-9, 1 - 1e-9))
    below = stats.chi2.cdf(count * scores.var(0), count - 1)
    of_mean = stats.norm.sf(abs(scores.mean(0)) * count**0.5)
    return 4 * np.minimum(of_mean, np.minimum(below, 1 - below))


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
