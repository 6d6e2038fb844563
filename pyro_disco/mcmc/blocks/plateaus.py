"""Refuse a chain that has come to rest where the data ignore its labels.

Below a mixture over the whole image, one component may explain the data whatever the labels. A
chain there samples the prior, looks well mixed, and has no slope that leads to the other component.
"""

from collections.abc import Collection

import numpy as np
import torch

from pyro_disco.mcmc.blocks.cells import CellMoves
from pyro_disco.mcmc.model.likelihood import FieldLikelihood
from pyro_disco.mcmc.model.sites import within_counts

_NEGLIGIBLE = 0.01  # nats
_OFTEN = 0.25  # of the steps


class Responses:
    """How often proposals change each footprint's terms.

    A chain that mixes well is on a plateau now and then, so one step does not tell.
    """

    def __init__(self, num_footprints: int) -> None:
        self._changes = np.zeros(num_footprints)
        self._counts = np.zeros(num_footprints, int)
        self._num_steps = 0

    def next_step(self) -> np.ndarray:
        """An array for the most that its proposals change."""
        self._counts += self._changes >= _NEGLIGIBLE
        self._num_steps += 1
        self._changes.fill(0)
        return self._changes

    def pop_flat(self) -> np.ndarray:
        """Those that did not respond in the last step, and seldom before. The count starts anew."""
        is_flat = (self._changes < _NEGLIGIBLE) & (self._counts < _OFTEN * self._num_steps)
        self._counts.fill(0)
        self._num_steps = 0
        return is_flat


def check_responses(
    likelihood: FieldLikelihood,
    cells: CellMoves,
    state: np.ndarray,
    is_flat: np.ndarray,
    explained: Collection[str],
) -> None:
    """``is_flat`` marks the footprints whose terms the chain's proposals do not change.

    A plateau is harmless if it is a top, as within a hard bound. Then some labellings lie lower.
    The ``explained`` sites have a known form, or a switch that a bridge moves.
    """
    graph = likelihood.graph
    here = cells.sums(likelihood.run_at(torch.from_numpy(state)))
    numbers = torch.arange(len(state))
    others = [0 * numbers + label for label in range(graph.num_labels)]
    others += [numbers, torch.from_numpy(state.astype(int)) + 1, numbers * 2 // len(state)]
    for labels in others:
        if not is_flat.any():
            return
        sites = likelihood.run_at(within_counts(graph, labels % graph.num_labels))
        try:
            is_flat &= cells.sums(sites) > here - _NEGLIGIBLE
        except ValueError:  # NaN, which is a response too
            return

    is_whole = np.diff(cells.form.footprints.indptr) >= graph.event_shape.numel() / 2
    for site, bins in cells.sums.bins.items():
        # Masked terms are 0. One flat term among many may just be a weak datum.
        groups = np.unique(bins[bins > 0]) - 1
        groups = groups[here[groups] != 0]
        is_ignored = is_flat[groups].all() or (is_flat & is_whole)[groups].any()
        if len(groups) and is_ignored and site not in explained:
            raise ValueError(
                f"The data at site {site!r} do not respond to the labels of "
                f"{likelihood.terms.name!r} that the chain visits, so it would return their prior. "
                "If they are a mixture of whole images, write it with MixtureSameFamily, or give "
                "its component a Bernoulli or Categorical site. Otherwise pass initial_params that "
                "fit the data, with start_temperature=1; or leave out data that say nothing."
            )
