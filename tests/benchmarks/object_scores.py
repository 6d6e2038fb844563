"""Scores of numbered masks, from the table of all their overlaps."""

import numpy as np
from sklearn.metrics.cluster import contingency_matrix


def count_objects(masks):
    return np.array([len(np.unique(mask[mask > 0])) for mask in masks])


def matched_areas(mask, other):
    """For each object, the area of the one that it overlaps by an IoU over a half; or 0."""
    table = contingency_matrix(*(np.append(one, 0) for one in (mask, other)))
    overlaps, own, others = table[1:, 1:], table.sum(1)[1:, None], table.sum(0)[1:]
    return ((overlaps / (own + others - overlaps) > 0.5) * others).sum(1)


def object_f1(masks, truths):
    matches = sum(np.count_nonzero(areas) for areas in map(matched_areas, masks, truths))
    return 2 * matches / (count_objects(masks).sum() + count_objects(truths).sum())


def calibration_error(chances, exists, num_bins=10):
    """The mean gap between the chance and the share that exists, in bins of equal width."""
    bins = (chances * num_bins).astype(int).clip(max=num_bins - 1)
    return abs(np.bincount(bins, chances - exists)).sum() / len(chances)
