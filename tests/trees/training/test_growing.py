import numpy as np
import pytest
from scipy.stats import entropy

from pyro_disco import DecisionTreeField, FactorType, IntensityTests
from pyro_disco.runtime.simd import width_of
from pyro_disco.trees.compiled.splits import Limits, Slopes, classes_to_split
from pyro_disco.trees.training.one_tree import grow_nodes
from tests.trees.toys import blocks


@pytest.mark.parametrize("seed", range(3))
def test_the_root_takes_the_best_split_under_either_criterion(seed):
    rng = np.random.default_rng(seed)
    ranks = rng.integers(21, size=(300, 12), dtype=np.uint8)
    labels = rng.choice([0, 5, 120], 300)
    values = np.column_stack([rng.normal(size=(300, 3)), np.ones(300)]).astype(np.float32)

    def best(gain):
        splits = [
            (test, rank)
            for test in range(12)
            for rank in range(20)
            if 8 <= (ranks[:, test] <= rank).sum() <= 292
        ]
        return max(
            splits,
            key=lambda split: sum(
                gain((ranks[:, split[0]] <= split[1]) == side) for side in (0, 1)
            ),
        )

    by_entropy = tuple(grow_nodes(ranks, classes_to_split(labels), Limits(2, 8, 12), rng)[0])
    assert by_entropy[:2] == best(lambda side: -side.sum() * entropy(np.bincount(labels[side])))
    by_slopes = tuple(grow_nodes(ranks, Slopes(values, width_of(4)), Limits(2, 8, 12), rng)[0])
    assert by_slopes[:2] == best(
        lambda side: (values[side, :3].sum(0) ** 2).sum() / (side.sum() + 5)
    )


def test_a_factor_type_may_look_less_far_than_the_others():
    kinds = [FactorType([(0, 0)], 2, 6), FactorType([(0, 0), (0, 1)], 2, 6, max_offset=1)]
    dtf = DecisionTreeField(
        kinds, IntensityTests(max_offset=6), objective="pseudolikelihood", progress=False
    )
    unary, pair = (
        abs(forest.tests[:, [1, 2, 5, 6]]).max()
        for forest in dtf.fit(*blocks(6))._structure.forests
    )
    assert (unary > 1, pair) == (True, 1)
