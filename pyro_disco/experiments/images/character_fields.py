"""The paper's field for characters, its prior scales, and changes to it of one thing at a time."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from pyro_disco import CategoryTests, DecisionTreeField, FactorType
from pyro_disco.experiments.images.labelled import Images, Labelled
from pyro_disco.trees.features.planes import Bank

# Those of the authors' program. Each pair of pixels is joined once.
_NEAR = product(range(-2, 3), repeat=2)
_FAR = product(range(-9, 10, 3), repeat=2)
OFFSETS = [(down, across) for down, across in (*_NEAR, *_FAR) if (down, across) > (0, 0)]
_MAX_OFFSET = 80
_UNARY_DEPTH = 15
_PAIR_DEPTH = 6
_MORE_TREES = 10


class Design(NamedTuple):
    tests_per_node: int
    unary_scale: float = 1.0
    pair_scale: float = 0.01
    unary_trees: int = 1
    offsets: Sequence[tuple[int, int]] = OFFSETS
    objective: str = "pseudolikelihood"
    has_uniform_tests: bool = False
    learns_outside_the_box: bool = False

    def fit(self, train: Labelled) -> DecisionTreeField:
        unary = FactorType([(0, 0)], self.unary_trees, _UNARY_DEPTH, self.unary_scale)
        pairs = [
            FactorType([(0, 0), step], 1, _PAIR_DEPTH, self.pair_scale) for step in self.offsets
        ]
        family = _UniformTests if self.has_uniform_tests else CategoryTests
        tests = family(
            max_offset=_MAX_OFFSET, radii=[0], position=False, num_tests=self.tests_per_node
        )
        field = DecisionTreeField([unary, *pairs], tests, objective=self.objective, subsample=0.5)
        given = None if self.learns_outside_the_box else train.given
        return field.fit(train.images, train.labels, given)

    def predict(self, train: Labelled, part: Labelled) -> Images:
        return self.fit(train).predict(part.images, part.given)


def choose_scales(
    design: Design,
    unary_scales: Sequence[float],
    pair_scales: Sequence[float],
    train: Labelled,
    validation: Labelled,
) -> Design:
    """First that of the pairs, and then the unary one."""

    def best(designs: list[Design]) -> Design:
        return validation.best(designs, lambda design: design.predict(train, validation))

    design = best([design._replace(pair_scale=scale) for scale in pair_scales])
    return best([design._replace(unary_scale=scale) for scale in unary_scales])


def changes_to(design: Design, more_tests: int) -> dict[str, Design]:
    # The trees' energies add up, so this keeps the prior of their sum.
    shared_scale = design.unary_scale / _MORE_TREES**0.5
    more_trees = design._replace(unary_trees=_MORE_TREES, unary_scale=shared_scale)
    return {
        "No change": design,
        "Learning from the whole image": design._replace(learns_outside_the_box=True),
        "Uniform offsets of the tests": design._replace(has_uniform_tests=True),
        "No pairs": design._replace(offsets=[]),
        "The contrastive objective": design._replace(objective="contrastive"),
        "Ten unary trees": more_trees,
        f"{more_tests:,} tests": design._replace(tests_per_node=more_tests),
        f"{more_tests:,} tests and ten unary trees": more_trees._replace(tests_per_node=more_tests),
    }


class _UniformBank(Bank):
    """As in the authors' program, each coordinate of an offset is either 0 or uniform."""

    def _probes(
        self, channels: np.ndarray, factor_shape: tuple[int, ...], rng: np.random.Generator
    ) -> np.ndarray:
        arity, num_axes = factor_shape
        shape = len(channels), num_axes
        offsets = rng.integers(-self.max_offset, self.max_offset + 1, shape)
        is_zero = rng.random(shape) < 0.5
        members = rng.integers(arity, size=len(channels))
        planes = self.first_plane + channels
        return np.column_stack([members, np.where(is_zero, 0, offsets), planes])


class _UniformTests(CategoryTests):
    def _bank(self) -> Bank:
        return _UniformBank(**vars(super()._bank()))
