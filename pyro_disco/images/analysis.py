"""All that the command line writes of a file, from one pass of the model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyro_disco.images.estimator import ImageEstimator
from pyro_disco.images.measurement import Measurement, enough_draws
from pyro_disco.images.reader import Query
from pyro_disco.images.report import LEVEL
from pyro_disco.images.tallies import tallies_of


class Analysis(NamedTuple):
    labels: np.ndarray
    probabilities: np.ndarray | None
    measurements: tuple[Measurement, ...]  # the classes' areas and counts, if asked for


def analyse_file(
    model: ImageEstimator, path: Path, measures: bool, keeps_probabilities: bool
) -> list[Analysis]:
    """For each image in the file."""
    query = model._read("image", path, None)
    num_labels = len(model._code.classes)
    analyses = []
    for number, probabilities in enumerate(model._marginals(query)):
        entries = query.entries._replace(form="single")
        own = Query(entries, [query.images[number]], [query.given[number]])
        measurements: tuple[Measurement, ...] = ()
        if measures:
            (draws,) = model._draws(own, iter([probabilities]), enough_draws(None, LEVEL))
            tallies = tallies_of(draws, probabilities.max(-1) > 0, num_labels)
            quantities = tallies.areas_in(1)[:, 0], tallies.pieces
            measurements = tuple(Measurement.of(values, 0, LEVEL) for values in quantities)
        labels = model._predictions(own, [probabilities])
        analyses.append(
            Analysis(labels, probabilities if keeps_probabilities else None, measurements)
        )
    return analyses
