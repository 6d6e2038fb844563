"""Boost oblivious trees. Each is weaker than a deep tree, and some thirty times as fast to run."""

from collections.abc import Iterator, Sequence

import numpy as np

from pyro_disco.trees.compiled.layout import NUM_LEVELS, ObliviousTrees, Planes
from pyro_disco.trees.compiled.levels import gains_of_level, spell_leaves
from pyro_disco.trees.compiled.routing import respond
from pyro_disco.trees.compiled.splits import Slopes
from pyro_disco.trees.features.planes import Bank, propose_from
from pyro_disco.trees.model.stages import Stage, with_padded_tables
from pyro_disco.trees.training.boosting import Pixels, informative_sample, keep_best, newton_tables
from pyro_disco.trees.training.one_tree import rank_tests

MAX_ROUNDS = 150
_PATIENCE = 10
_EXAMPLES_PER_TREE = 20_000
_RECENT_TESTS = 200  # a test that has helped often helps again
_REUSED_SHARE = 0.25  # of a tree's pool

# The shape of every tree, with its nodes level by level.
_FIRST_LEAF = 2**NUM_LEVELS - 1
_LEFT_CHILDREN = np.zeros(2 * _FIRST_LEAF + 1, np.uint32)
_LEFT_CHILDREN[:_FIRST_LEAF] = 2 * np.arange(_FIRST_LEAF) + 1


def boost_oblivious(
    planes: Planes,
    train: Pixels,
    held_out: Pixels,
    banks: Sequence[tuple[Bank, float]],
    num_tests: int,
    rng: np.random.Generator,
    max_rounds: int | None = None,
) -> Stage:
    """Add trees until the held-out loss stops falling, and keep those up to its lowest."""
    origin = np.zeros((1, len(planes.axes)), np.int64)

    def nodes_of(pixels: Pixels, tests: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        return spell_leaves(respond(planes, origin, pixels.sites, tests), thresholds) + _FIRST_LEAF

    def trees() -> Iterator[Stage]:
        recent = propose_from(banks, 0, origin.shape, rng)
        while True:
            reused = rng.permutation(recent)[: int(_REUSED_SHARE * num_tests)]
            fresh = propose_from(banks, num_tests - len(reused), origin.shape, rng)
            pool = np.vstack([reused, fresh])
            sites, slopes = informative_sample(train, _EXAMPLES_PER_TREE, rng)
            candidates, ranks = rank_tests(planes, origin, sites, pool, rng)
            chosen, chosen_ranks = _choose_levels(ranks, np.isfinite(candidates), slopes, rng)
            tests = pool[chosen]
            thresholds = candidates[chosen, chosen_ranks].clip(max=np.finfo(np.float32).max)
            recent = np.vstack([recent, tests])[-_RECENT_TESTS:]

            nodes = nodes_of(train, tests, thresholds)
            tables = newton_tables(_LEFT_CHILDREN, nodes, train)
            train.add(nodes, tables)
            held_out.add(nodes_of(held_out, tests, thresholds), tables)
            tree = ObliviousTrees(tests[None], thresholds[None], tables[None, _FIRST_LEAF:])
            yield with_padded_tables(tree)

    return keep_best(trees(), held_out, max_rounds or MAX_ROUNDS, _PATIENCE)


def _choose_levels(
    ranks: np.ndarray, is_threshold: np.ndarray, slopes: Slopes, rng: np.random.Generator
) -> np.ndarray:
    """(2, level): each level's test and rank. A level tries a random half of the tests."""
    leaves = np.zeros(ranks.shape[1], np.uint32)
    chosen = []
    for level in range(NUM_LEVELS):
        tried = rng.permutation(len(ranks))[: (len(ranks) + 1) // 2]
        gains = gains_of_level(ranks, tried, leaves, level, slopes)
        gains[~is_threshold[tried]] = -np.inf
        place, rank = np.unravel_index(gains.argmax(), gains.shape)
        leaves = 2 * leaves + (ranks[tried[place]] > rank)
        chosen.append((tried[place], rank))
    return np.transpose(chosen)
