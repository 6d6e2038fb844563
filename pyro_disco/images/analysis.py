"""All that the command line writes of a file, from one pass of the model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyro_disco.images.estimator import ImageEstimator
from pyro_disco.images.io.image import Header
from pyro_disco.images.measurement import Measurement, enough_draws
from pyro_disco.images.report import LEVEL
from pyro_disco.images.tallies import tallies_of


class Analysis(NamedTuple):
    labels: np.ndarray
    probabilities: np.ndarray | None
    measurements: tuple[Measurement, ...]  # the classes' areas and counts, if asked for
    header: Header


def analyse_file(
    model: ImageEstimator, path: Path, measures: bool, keeps_probabilities: bool
) -> list[Analysis]:
    """For each image in the file."""
    query = model._read("image", path, None)
    num_labels = len(model._code.classes)
    analyses = []
    for number, probabilities in enumerate(model._marginals(query)):
        own = query.only(np.arange(len(query.images)) == number)
        own = own._replace(entries=query.entries._replace(form="single"))
        measurements: tuple[Measurement, ...] = ()
        if measures:
            (draws,) = model._draws(own, iter([probabilities]), enough_draws(None, LEVEL))
            tallies = tallies_of(draws, probabilities.max(-1) > 0, num_labels)
            quantities = tallies.areas_in(1)[:, 0], tallies.pieces
            measurements = tuple(Measurement.of(values, 0, LEVEL) for values in quantities)
        labels = model._predictions(own, [probabilities])
        kept = probabilities if keeps_probabilities else None
        analyses.append(Analysis(labels, kept, measurements, query.headers[number]))
    return analyses
