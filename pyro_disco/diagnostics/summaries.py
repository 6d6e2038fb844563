"""Numbers that sum up a whole draw. They show slow, joint changes that no single pixel gives away."""

import numpy as np

from pyro_disco.mcmc.label_statistics import IndicatorStatistics, distinct_labels

_ENERGY_ROUNDING = 1e-3
_MOST_LABELS = 32


def label_summaries(labels: np.ndarray, statistics: IndicatorStatistics) -> np.ndarray:
    """(chain, draw, summary): each label's count, the matches with the usual labelling, and the equal neighbours."""
    flat = labels.reshape(*labels.shape[:2], -1)
    if flat.shape[2] == 1:
        return np.empty((*labels.shape[:2], 0))
    present = distinct_labels(flat)
    matches = (flat == label for label in (present if len(present) <= _MOST_LABELS else ()))
    counts = [own.sum(2, np.uint32) for own in matches]
    order = np.lexsort((statistics.ess, statistics.means))  # a variable's last entry wins
    usual = flat[0, 0].copy()
    usual[statistics.variables[order]] = statistics.labels[order]
    counts += [
        (flat == usual).sum(2, np.uint32),
        (flat[..., 1:] == flat[..., :-1]).sum(2, np.uint32),
    ]
    return np.stack(counts, 2).astype(np.float64)


def without_rounding(energies: np.ndarray) -> np.ndarray:
    """A field's tracked energies carry rounding errors, which would break their many ties in time order."""
    values, places = np.unique(energies, return_inverse=True)
    groups = np.append(0, np.cumsum(np.diff(values) > _ENERGY_ROUNDING))
    return values[np.searchsorted(groups, groups)][places].reshape(energies.shape)
