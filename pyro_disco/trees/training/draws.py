"""Choose how a fitted field draws: by its own sweeps if those are honest, and else by smooth noise.

Local factors cannot express doubt about a whole region, so on most real images the sweeps' draws
are far too alike. But only the sweeps keep hard rules between neighbours.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pyro_disco.images.data.hold_out import Tile
from pyro_disco.images.data.training_set import TrainingSet
from pyro_disco.images.draws.calibration import Calibration, calibrate, calibrate_own_draws
from pyro_disco.images.draws.held_out import HeldOut, Units
from pyro_disco.images.measures.scores import ImageScores, brier_scores, score_image
from pyro_disco.runtime.ranks import current_team
from pyro_disco.runtime.threads import thread_map
from pyro_disco.trees.compiled.layout import Forest
from pyro_disco.trees.model.forests import Tables
from pyro_disco.trees.model.graphs import NUM_SWEEPS, to_potentials
from pyro_disco.trees.model.pixel_table import PixelTable
from pyro_disco.trees.model.prediction import (
    Solver,
    draw_solver,
    marginal_solver,
    mean_field_solver,
)
from pyro_disco.trees.model.unrolling import Unrolled, compact, unroll

_NUM_SWEPT_DRAWS = 19  # the fewest that have a 90% interval
_SHARES = (1.0, 0.5, 0.25, 0.1)
# Of the Brier score. Held-out unaries are from one fold, and new images get the mean of all, which
# leaves less for the sweeps to mend.
_TOLERATED_LOSS = 0.08


class HeldOutGraph(NamedTuple):
    """An image, or a tile of one, whose labels its unaries did not learn from."""

    graph: Unrolled
    labels: np.ndarray  # (*shape)
    is_given: np.ndarray  # (*shape)
    objects: np.ndarray | None

    @classmethod
    def of(
        cls, forests: Sequence[Forest], table: PixelTable, examples: TrainingSet, tile: Tile
    ) -> "HeldOutGraph":
        labels = table.view(table.labels, tile.image)[tile.window].copy()
        is_given = table.view(table.is_given, tile.image)[tile.window].copy()
        objects = examples.shared[tile.image].objects_in(tile.window)
        return cls(compact(unroll(forests, table, tile)), labels, is_given, objects)

    def solve(self, solver: Solver, energies: Tables, rng: np.random.Generator) -> np.ndarray:
        results = solver.of_known(self.labels)
        potentials = to_potentials(self.graph, energies.weakened(solver.share_of_tables))
        solved = solver.solve(potentials, rng)
        results[~self.is_given] = solved[~self.graph.is_given]
        return results


class Draws(NamedTuple):
    calibration: Calibration
    mean_field_share: float | None  # None stands for the sweeps


def choose_draws(
    held_out: Sequence[HeldOutGraph],
    units: Units,
    energies: Tables,
    examples: TrainingSet,
    rng: np.random.Generator,
    may_use_mean_field: bool,
) -> Draws:
    code = examples.code
    rngs = rng.spawn(len(held_out))

    def try_sweeps(number: int) -> tuple[HeldOut, ImageScores | None]:
        graph = held_out[number]
        solver = marginal_solver(len(code.classes), None, NUM_SWEEPS)
        probabilities = graph.solve(solver, energies, rngs[number])
        case = HeldOut(probabilities, np.where(graph.is_given, -1, graph.labels), graph.objects)
        if code.are_objects:  # whose counts only the noise can be fitted to
            return case, None
        draws = graph.solve(draw_solver(_NUM_SWEPT_DRAWS, "gibbs"), energies, rngs[number])
        return case, score_image(probabilities, case.truth, np.moveaxis(draws, -1, 0))

    cases: Sequence[HeldOut]
    cases, scores = zip(*current_team().map(try_sweeps, range(len(held_out))), strict=True)
    if all(scores) and (calibration := calibrate_own_draws(scores, units, code.classes)):
        return Draws(calibration, None)
    share = None
    if may_use_mean_field:
        share, cases = _try_mean_field(held_out, cases, energies, rng)
    return Draws(calibrate(cases, units, code.reported, rng, examples.grid.aspect), share)


def _try_mean_field(
    held_out: Sequence[HeldOutGraph],
    swept: Sequence[HeldOut],
    energies: Tables,
    rng: np.random.Generator,
) -> tuple[float | None, Sequence[HeldOut]]:
    """The share of the tables with which it scores best, if that is about as well as the sweeps.

    With all of them, mean field can make strongly coupled pixels too sure of each other.
    """
    best: tuple[float | None, Sequence[HeldOut]] = None, swept
    of_sweeps = _squared_error(swept)
    to_beat = (1 + _TOLERATED_LOSS) * of_sweeps
    for share in _SHARES:
        solver = mean_field_solver(swept[0].probabilities.shape[-1], share)
        solve = partial(HeldOutGraph.solve, solver=solver, energies=energies, rng=rng)
        solved = thread_map(solve, held_out)
        cases = [
            case._replace(probabilities=chances)
            for chances, case in zip(solved, swept, strict=True)
        ]
        if (error := _squared_error(cases)) <= to_beat:
            best = share, cases
            to_beat = error
        if error <= of_sweeps:
            break
    return best


def _squared_error(cases: Sequence[HeldOut]) -> float:
    scores = (brier_scores(chances[truth >= 0], truth[truth >= 0]) for chances, truth, _ in cases)
    return sum(by_pixel.sum(dtype=float) for by_pixel in scores)
