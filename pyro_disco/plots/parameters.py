"""Plots of a run's parameters, one number at a time."""

import numpy as np
from matplotlib.axes import Axes

from pyro_disco.diagnostics.convergence.mixing import ChainStatistics
from pyro_disco.diagnostics.convergence.standards import entry_name
from pyro_disco.diagnostics.draws import Arrays, is_labels
from pyro_disco.mcmc.label_statistics import label_statistics
from pyro_disco.plots.canvas import axes_or_new

_MOST_SHOWN = 25
_HIGHEST_SHOWN = 3.0


def plot_r_hat_of_parameters(sites: Arrays, ax: Axes | None) -> Axes:
    num_chains, num_draws = next(iter(sites.values())).shape[:2]
    if num_chains < 2 or num_draws < 4:
        raise ValueError("R-hat needs at least two chains of four draws. Run with num_chains=4.")
    entries = []
    for name, values in sites.items():
        flat = values.reshape(num_chains, num_draws, -1)
        if is_labels(flat):
            r_hats = label_statistics(flat)[0]
        else:
            r_hats = ChainStatistics.of_series(flat).r_hat
        for index in np.flatnonzero(~np.isnan(r_hats)):
            entries.append((r_hats[index], entry_name(name, int(index), values.shape[2:])))
    shown = sorted(entries)[-_MOST_SHOWN:]

    ax = axes_or_new(ax, (5.5, 1.2 + 0.22 * len(shown)))
    ax.plot([min(r_hat, _HIGHEST_SHOWN) for r_hat, _ in shown], range(len(shown)), "o")
    ax.axvline(1.01, color="0.4", linestyle="--")
    ax.set_yticks(range(len(shown)), [name for _, name in shown], parse_math=False)
    ax.set_xlabel(f"R-hat: the worst {len(shown)} of {len(entries):,}")
    return ax
