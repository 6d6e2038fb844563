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


def check_responses(
    likelihood: FieldLikelihood,
    cells: CellMoves,
    state: np.ndarray,
    responses: np.ndarray,
    explained: Collection[str],
) -> None:
    """``responses`` are the most that the last step's proposals changed each footprint's terms.

    A plateau is harmless if it is a top, as within a hard bound. Then some labellings lie lower.
    The ``explained`` sites have a known form, or a switch that a bridge moves.
    """
    graph = likelihood.graph
    here = cells.sums(likelihood.run_at(torch.from_numpy(state)))
    is_flat = responses < _NEGLIGIBLE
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
