"""The metrics of the supplement's table 1, and its count of bimodal frames."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor

from pyro_disco import decide, energy_score, find_modes
from pyro_disco.dissimilarities import FrameWithin, MaxJointError, MeanJointError
from pyro_disco.experiments.estimates import Estimate

METHODS = ("MEU", "MEAN", "RANDOM")
METRICS = {
    "MeJEE": (MeanJointError(), 1),
    "MaJEE": (MaxJointError(), 1),
    "FF": (FrameWithin(80.0), -100),
}
_NUM_BLOCKS = 20  # neighbouring frames are alike, so standard errors are over runs of them


def score_draws(
    parts: Iterable[Tensor], truth: Tensor, centres: Tensor | None = None
) -> dict[str, dict[str, Estimate]]:
    """Each method's metrics. ``parts`` are draws (K, frame, 14, 3) of consecutive frames, in mm.

    :param centres: the draws' exact means, where they are known.
    """
    values: dict[str, dict[str, list[Tensor]]] = {method: defaultdict(list) for method in METHODS}
    first = 0
    for draws in parts:
        rows = slice(first, first := first + draws.shape[1])
        scores = energy_score(draws, truth[rows], event_dim=2)
        fixed = {"RANDOM": decide(draws, event_dim=2, method="random")}
        fixed["MEAN"] = (
            decide(draws, event_dim=2, method="mean") if centres is None else centres[rows]
        )
        for method in METHODS:
            values[method]["ProbLoss"].append(scores)
            for name, (loss, factor) in METRICS.items():
                decision = (
                    fixed[method]
                    if method in fixed
                    else decide(draws, event_dim=2, dissimilarity=loss)
                )
                values[method][name].append(factor * loss(decision, truth[rows], 2))
    return {
        method: {
            name: Estimate.mean(torch.cat(batches).numpy(), _NUM_BLOCKS)
            for name, batches in row.items()
        }
        for method, row in values.items()
    }


def count_bimodal(parts: Iterable[Tensor], truth: Tensor) -> dict[str, Estimate]:
    """The share of frames, in %, whose sampled MeJEE values have two modes by each test."""
    frames = (draws for part in parts for draws in part.unbind(1))
    errors = [
        MeanJointError()(draws, pose).double().numpy()
        for draws, pose in zip(frames, truth, strict=True)
    ]
    verdicts = {
        "BIC": map(bic_prefers_two, errors),
        "find_modes": (len(find_modes(frame_errors).weights) > 1 for frame_errors in errors),
    }
    return {
        name: Estimate.mean(100 * np.fromiter(is_bimodal, float), _NUM_BLOCKS)
        for name, is_bimodal in verdicts.items()
    }


def bic_prefers_two(values: np.ndarray) -> bool:
    if not np.ptp(values):
        return False
    column = ((values - values.mean()) / values.std())[:, None]
    one, two = (
        GaussianMixture(count, covariance_type="diag", random_state=0).fit(column).bic(column)
        for count in (1, 2)
    )
    return bool(two < one)
