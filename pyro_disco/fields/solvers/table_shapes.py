"""Recognise Potts tables and truncated distances among packed tables."""

import numpy as np

from pyro_disco.fields.compiled.distances import DENSE, Distances

_ROUNDING = 1e-6


def find_distances(tables: np.ndarray) -> Distances | None:
    """Of packed tables (row, label, padded label). None if no row has such a shape."""
    num_labels = tables.shape[1]
    costs = tables[:, 0, :num_labels]
    candidates = np.flatnonzero((costs[:, 0] == 0) & (tables[:, -1, num_labels - 1] == 0))
    if num_labels == 1 or not len(candidates):
        return None
    labels = np.arange(num_labels)
    by_distance = costs[candidates][:, abs(labels[:, None] - labels)]
    matches = np.isclose(tables[candidates, :, :num_labels], by_distance, _ROUNDING, 0)
    has_the_shape = np.zeros(len(tables), bool)
    has_the_shape[candidates] = matches.all((1, 2))

    ceiling = costs.max(1)
    reach = np.where(costs < ceiling[:, None], labels, 0).max(1)
    is_on_the_line = np.isclose(costs, costs[:, 1:2] * labels, _ROUNDING, 0)
    is_within_reach = labels <= reach[:, None]
    # Beyond the reach, sums of steps must not undercut the ceiling.
    overshoots = costs[:, 1] * (reach + 1) >= ceiling * (1 - _ROUNDING)
    is_linear = (is_on_the_line | ~is_within_reach).all(1) & overshoots

    is_quicker = is_linear | (2 * reach < num_labels)
    reach = np.where(has_the_shape & is_quicker, reach, DENSE)
    if (reach == DENSE).all():
        return None
    return Distances(reach, ceiling, np.ascontiguousarray(costs), is_linear)
