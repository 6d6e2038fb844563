"""The whole of a DiscoField's training.

The parts first learn from three quarters of the images. The last quarter weighs them and fits the
noise. Then the parts that were kept go on to learn from all of the images.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import nn
from tqdm.auto import tqdm

from pyro_disco.images.folds import NUM_GROUPS, Tile, choose_witnesses, deal_into_groups
from pyro_disco.images.noise import SmoothNoise
from pyro_disco.images.noise_fitting import USUAL_NOISE
from pyro_disco.images.report import Report, empty_report
from pyro_disco.images.training_set import Example, TrainingSet
from pyro_disco.runtime.ranks import current_team
from pyro_disco.segmentation.blend import Blend
from pyro_disco.segmentation.boosting import averaged, boost_trees
from pyro_disco.segmentation.checking import Calibration, Part, calibrate
from pyro_disco.segmentation.crops import Crops
from pyro_disco.segmentation.marginals import Marginals
from pyro_disco.segmentation.parts import BoostedTrees, NetworkInputs, TrainedNetwork, UsersNetwork
from pyro_disco.segmentation.training import Trainer, usual_steps
from pyro_disco.trees.features.intensity import IntensityTests

_NUM_FOLDS = 4
_PROBING_SHARE = 0.12  # of the network's steps, which come before any flips
_FIRST_SHARE = 0.45  # up to the check
_MOST_IN_ONE_FOLD = 0.9  # of a class's pixels
_USERS_NOTE = "This holds only if the network was trained on other images than these."


class Fit(NamedTuple):
    marginals: Marginals
    noise: SmoothNoise
    validation: Report


def calibrate_network(
    module: nn.Module, examples: TrainingSet, rng: np.random.Generator, bar: tqdm
) -> Fit:
    """Every image counts as held out. The copy cannot drift from its calibration."""
    bar.set_description("Fitting the noise")
    num_labels = len(examples.code.classes)
    network = UsersNetwork(copy.deepcopy(module), num_labels)
    shapes = [example.labels.shape for example in examples.shared]
    witnesses = choose_witnesses(_tiles_of(examples.shared), range(NUM_GROUPS), shapes, num_labels)
    witnesses = witnesses._replace(num_images=len({tile.image for tile in witnesses.tiles}))
    blend, noise, validation = calibrate(
        {"network": network}, examples, witnesses, rng, fits_biases=True, note=_USERS_NOTE
    )
    return Fit(Marginals(network, None, blend), noise, validation)


def fit_parts(
    features: IntensityTests,
    examples: TrainingSet,
    num_steps: int | None,
    rng: np.random.Generator,
    bar: tqdm,
) -> Fit:
    """Every rank passes a generator in the same state, and gets the same result."""
    team = current_team()
    num_labels = len(examples.code.classes)
    tiles = _tiles_of(examples.shared)
    learned, held_out = _split(tiles, examples, fold=0)
    boost = partial(boost_trees, features, examples.shared, num_labels)
    tree_rngs = rng.spawn(2)

    inputs = NetworkInputs(features, num_labels if examples.has_given() else 0)
    network = TrainedNetwork(inputs, num_labels, seed=int(rng.integers(2**62)))
    trainer = Trainer(network.unet, rng.spawn(team.size)[team.rank], bar.update)
    crops = _own_crops(examples, learned, inputs)
    all_crops = _own_crops(examples, tiles, inputs)
    bar.total = num_steps = num_steps or max(team.gather(usual_steps(all_crops)))
    probing_steps = round(_PROBING_SHARE * num_steps)
    first_steps = round(_FIRST_SHARE * num_steps)

    bar.set_description("Training the network")
    trainer.run(crops, (), probing_steps, decays=False)
    if held_out:
        network.moves = trainer.harmless_moves(Crops(examples.shared, held_out, inputs))
    trainer.run(crops, network.moves, first_steps - probing_steps)

    bar.set_description("Boosting trees")
    trees = _on_first_rank(partial(boost, learned, held_out, tree_rngs[0]))

    bar.set_description("Fitting the noise")
    parts: dict[str, Part] = {"network": network, "trees": trees}
    blend, noise, validation = _check(parts, examples, tiles, held_out, rng)

    if "trees" in blend.weights and held_out:
        bar.set_description("Boosting trees on all images")
        second = _on_first_rank(partial(boost, *_split(tiles, examples, fold=2), tree_rngs[1]))
        trees = averaged(trees, second)
    if "network" in blend.weights:
        bar.set_description("Training the network on all images")
        trainer.run(all_crops, network.moves, num_steps - first_steps)
    return Fit(Marginals(network.cpu(), trees, blend), noise, validation)


def _tiles_of(examples: Sequence[Example]) -> list[Tile]:
    is_target = [example.targets() >= 0 for example in examples]
    return deal_into_groups([example.labels for example in examples], is_target)


def _split(tiles: list[Tile], examples: TrainingSet, fold: int) -> tuple[list[Tile], list[Tile]]:
    """Tiles to learn from, and tiles to hold out. No group leaves with nearly all of a class."""
    num_groups = max(tile.group for tile in tiles) + 1
    counts = np.zeros((num_groups, len(examples.code.classes)))
    for tile in tiles:
        targets = examples.shared[tile.image].targets(tile.window)
        counts[tile.group] += np.bincount(targets[targets >= 0], minlength=counts.shape[1])
    groups: list[int] = []
    for group in range(num_groups - 1 - fold, -1, -_NUM_FOLDS):
        if (counts[[*groups, group]].sum(0) <= _MOST_IN_ONE_FOLD * counts.sum(0)).all():
            groups.append(group)
    learned = [tile for tile in tiles if tile.group not in groups]
    return learned, [tile for tile in tiles if tile.group in groups]


def _own_crops(examples: TrainingSet, tiles: list[Tile], inputs: NetworkInputs) -> Crops:
    """Of this rank's share of these shared tiles, and of all its private images."""
    own = current_team().own(tiles) or tiles
    if any((example.targets() >= 0).any() for example in examples.private):
        first = len(examples.shared)
        own = own + [
            tile._replace(image=first + tile.image) for tile in _tiles_of(examples.private)
        ]
    return Crops(examples.shared + examples.private, own, inputs)


def _on_first_rank(boost: partial[BoostedTrees]) -> BoostedTrees:
    team = current_team()
    trees = team.gather(boost() if team.rank == 0 else None)[0]
    assert trees is not None
    return trees


def _check(
    parts: dict[str, Part],
    examples: TrainingSet,
    tiles: list[Tile],
    held_out: list[Tile],
    rng: np.random.Generator,
) -> Calibration:
    num_labels = len(examples.code.classes)
    if not held_out:
        even = Blend(dict.fromkeys(parts, 1 / len(parts)), (0.0,) * num_labels)
        return Calibration(even, USUAL_NOISE, empty_report("Label each class in more images."))
    shapes = [example.labels.shape for example in examples.shared]
    witnesses = choose_witnesses(tiles, {tile.group for tile in held_out}, shapes, num_labels)
    return calibrate(parts, examples, witnesses, rng)
