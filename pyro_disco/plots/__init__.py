"""Pictures. Each function draws on the matplotlib axes ``ax``, or on new ones, and returns them."""

from pyro_disco.plots.calibration import plot_coverage, plot_pit, plot_reliability
from pyro_disco.plots.draws import plot_draws, plot_measurement
from pyro_disco.plots.runs import plot_burn_in, plot_entropy, plot_marginals, plot_modes, plot_r_hat
from pyro_disco.plots.trees import plot_leaf_patches, plot_tree_tables

__all__ = [
    "plot_burn_in",
    "plot_coverage",
    "plot_draws",
    "plot_entropy",
    "plot_leaf_patches",
    "plot_marginals",
    "plot_measurement",
    "plot_modes",
    "plot_pit",
    "plot_r_hat",
    "plot_reliability",
    "plot_tree_tables",
]
