"""Refuse a field that cannot be trained, and point out the parts of one that learn nothing."""

from collections.abc import Sequence

from pyro_disco.runtime.checks import warn
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.ranks import current_team
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.factor_types import FactorType
from pyro_disco.trees.model.forests import arity_of, factor_type_of_nodes
from pyro_disco.trees.model.unrolling import Unrolled
from pyro_disco.trees.training.field_trees import MIN_LEAF_SIZE

MAX_TABLE_SIZE = 2**16
_BYTES_PER_ENTRY = 320  # measured: gradients, the optimisers' histories and the trials' copies
_USUAL_DEPTH = 6


def check_planned_tables(kinds: Sequence[FactorType], num_labels: int, num_targets: int) -> None:
    arity = max(kind.arity for kind in kinds)
    if num_labels**arity > MAX_TABLE_SIZE:
        raise ValueError(
            f"A factor of {arity} pixels with {num_labels} classes has over {MAX_TABLE_SIZE:,} "
            "table entries. Use smaller factors."
        )
    # Deeper trees are seldom full, so they are counted again once they are grown.
    most_leaves = max(num_targets // MIN_LEAF_SIZE, 1)
    num_entries = 0
    for kind in kinds:
        num_leaves = min(2 ** (min(kind.max_depth, _USUAL_DEPTH) - 1), most_leaves)
        num_entries += kind.num_trees * (2 * num_leaves - 1) * num_labels**kind.arity
    _check_entries_fit(num_entries)


def check_grown_tables(forests: Sequence[Forest], num_labels: int) -> None:
    _check_entries_fit(
        sum(len(forest.tests) * num_labels ** arity_of(forest) for forest in forests)
    )


def check_every_rank_has_graphs(training: Sequence[Unrolled]) -> None:
    team = current_team()
    if not all(team.gather(bool(training))):
        raise ValueError(
            f"The labelled images are too few to share among {team.size} ranks. Use fewer ranks."
        )


def warn_of_untrained_types(
    kinds: Sequence[FactorType], forests: Sequence[Forest], graphs: Sequence[Unrolled]
) -> None:
    unseen = set(range(len(kinds)))
    for graph in graphs:
        for forest, members, leaves in zip(forests, graph.members, graph.leaves, strict=True):
            is_labelled = (graph.labels[members] >= 0).all(1)
            unseen -= set(factor_type_of_nodes(forest)[leaves[is_labelled]].tolist())
        if not unseen:
            break
    unseen_by_all = sorted(set.intersection(*current_team().gather(unseen)))
    if unseen_by_all:
        offsets = [list(kinds[number].offsets) for number in unseen_by_all]
        warn(
            f"No fully labelled factor has the offsets {offsets}, so those learn nothing. Drop "
            "them, or label more."
        )


def _check_entries_fit(num_entries: int) -> None:
    check_fits(
        _BYTES_PER_ENTRY * num_entries,
        f"Fitting tables of {num_entries:,} entries",
        "Use fewer classes, or factor_types with fewer pairs and a lower max_depth.",
    )
