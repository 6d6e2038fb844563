"""Truncated distances against graph cuts, and exact marginals of a long chain, on one core."""

import maxflow.fastmin
import numpy as np
import pyro
import skimage

from pyro_disco import FactorGraph
from tests.benchmarks.timing import best_times, pin_to_one_core, report

NUM_DISPARITIES = 32
MOST_MISMATCH = 20.0  # grey levels


def matching_costs():
    """(250, 371, 32): the Middlebury motorcycle at half the size that scikit-image ships."""
    left, right = (
        skimage.transform.downscale_local_mean(view.astype(float), (2, 2, 1))
        for view in skimage.data.stereo_motorcycle()[:2]
    )
    costs = np.full((*left.shape[:2], NUM_DISPARITIES), MOST_MISMATCH)
    for disparity in range(NUM_DISPARITIES):
        shifted = right[:, : right.shape[1] - disparity]
        mismatch = abs(left[:, disparity:] - shifted).mean(-1)
        costs[:, disparity:, disparity] = np.minimum(mismatch, MOST_MISMATCH)
    return costs


def against_expansion(costs, slope, most_steps):
    labels = np.arange(NUM_DISPARITIES)
    table = slope * np.minimum(abs(labels[:, None] - labels), most_steps).astype(float)
    found = {}

    def build():
        return FactorGraph.grid(energies=costs, pair_energies={(0, 1): table, (1, 0): table})

    ours, theirs = best_times(
        lambda: found.update(ours=build().map().labels),
        lambda: found.update(theirs=maxflow.fastmin.aexpansion_grid(costs, table)),
        repeats=1,
    )
    our_energy, their_energy = (float(build().energy(found[name])) for name in ("ours", "theirs"))
    note = f"energies {our_energy:.0f} and {their_energy:.0f}"
    report(f"Stereo, {slope}·min(d, {most_steps})", ours, "α-expansion", theirs, note)


if __name__ == "__main__":
    pin_to_one_core()
    pyro.set_rng_seed(0)
    costs = matching_costs()
    for slope, most_steps in ((5, 4), (10, 2), (2, 10)):
        against_expansion(costs, slope, most_steps)
