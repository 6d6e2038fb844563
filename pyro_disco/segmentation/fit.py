"""The whole of a DiscoField's training.

The parts learn from three quarters of the images, and the last quarter weighs them and fits the
noise. Then a second set of trees leaves out another quarter, and the network trains on with all of
the images. On scarce data that would make it surer than was checked, so there a second network
starts afresh beside the second trees, and both are checked.
"""

import copy
import math
from collections.abc import Mapping, Sequence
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
from pyro_disco.segmentation.training import Changes, Trainer, usual_steps
from pyro_disco.trees.features.filters import FilterTests
from pyro_disco.trees.features.intensity import IntensityTests
from pyro_disco.trees.training.strokes import UNCHECKED, learn_strokes

_NUM_FOLDS = 4
_FOLDS = (0, 2)
_PROBING_SHARE = 0.2  # of the steps up to the check, which come before any flips
_MOST_IN_ONE_FOLD = 0.9  # of a class's pixels
_USERS_NOTE = "This holds only if the network was trained on other images than these."


class Fit(NamedTuple):
    marginals: Marginals
    noise: SmoothNoise
    validation: Report


class _Split(NamedTuple):
    learned: list[Tile]
    held_out: list[Tile]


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
        [({"network": network}, witnesses)], examples, rng, fits_biases=True, note=_USERS_NOTE
    )
    return Fit(Marginals(network, None, blend), noise, validation)


def fit_to_strokes(
    calibrated: IntensityTests, examples: TrainingSet, rng: np.random.Generator
) -> tuple[FilterTests, Fit]:
    """A network has too little to learn from."""
    features = FilterTests.like(calibrated)
    num_labels = len(examples.code.classes)
    stage = learn_strokes(features, examples.shared, num_labels, rng)
    blend = Blend({"trees": 1.0}, (0.0,) * num_labels)
    marginals = Marginals(None, BoostedTrees(features, stage, num_labels), blend)
    return features, current_team().gather(Fit(marginals, USUAL_NOISE, UNCHECKED))[0]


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
    splits = [_split(tiles, examples, fold) for fold in _FOLDS]
    splits = [own for own in splits if own.held_out] or splits[:1]
    checked = splits if examples.is_scarce else splits[:1]
    inputs = NetworkInputs(features, num_labels if examples.has_given() else 0)
    all_crops = _own_crops(examples, tiles, inputs)
    bar.total = num_steps = num_steps or max(team.gather(usual_steps(all_crops)))
    half = math.ceil(num_steps / 2)

    bar.set_description("Training the network")
    networks, changes = _train_networks(examples, checked, inputs, half, rng, bar)

    bar.set_description("Boosting trees")
    boost = partial(boost_trees, features, examples.shared, num_labels)
    rngs = rng.spawn(len(splits))
    trees = team.map(lambda fold: boost(*splits[fold], rngs[fold]), range(len(splits)))

    bar.set_description("Fitting the noise")
    parts: list[dict[str, Part]] = [
        {"network": network, "trees": own} for network, own in zip(networks, trees, strict=False)
    ]
    blend, noise, validation = _check(parts, examples, tiles, checked, rng)

    network = TrainedNetwork.averaging(networks)
    if not examples.is_scarce and "network" in blend.weights:
        bar.set_description("Training the network on all images")
        _trainer_of(network, rng, bar).run(all_crops, changes, half)
    return Fit(Marginals(network.cpu(), averaged(trees), blend), noise, validation)


def _train_networks(
    examples: TrainingSet,
    splits: Sequence[_Split],
    inputs: NetworkInputs,
    num_steps: int,
    rng: np.random.Generator,
    bar: tqdm,
) -> tuple[list[TrainedNetwork], Changes]:
    """One for each split. The first finds out which changes of the images do no harm."""
    networks: list[TrainedNetwork] = []
    changes = Changes()
    for split in splits:
        network = TrainedNetwork(inputs, len(examples.code.classes), int(rng.integers(2**62)))
        trainer = _trainer_of(network, rng, bar)
        crops = _own_crops(examples, split.learned, inputs)
        probing_steps = 0
        if split.held_out and not networks:
            probing_steps = round(_PROBING_SHARE * num_steps)
            trainer.run(crops, changes, probing_steps, decays=False)
            changes = trainer.harmless_changes(Crops(examples.shared, split.held_out, inputs))
        trainer.run(crops, changes, num_steps - probing_steps)
        network.moves = list(changes.moves)
        networks.append(network)
    return networks, changes


def _trainer_of(network: TrainedNetwork, rng: np.random.Generator, bar: tqdm) -> Trainer:
    team = current_team()
    return Trainer(network.unets[0], rng.spawn(team.size)[team.rank], bar.update)


def _tiles_of(examples: Sequence[Example]) -> list[Tile]:
    is_target = [example.targets() >= 0 for example in examples]
    return deal_into_groups([example.labels for example in examples], is_target)


def _split(tiles: list[Tile], examples: TrainingSet, fold: int) -> _Split:
    """No held-out group leaves with nearly all of a class."""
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
    return _Split(learned, [tile for tile in tiles if tile.group in groups])


def _own_crops(examples: TrainingSet, tiles: list[Tile], inputs: NetworkInputs) -> Crops:
    """Of this rank's share of these shared tiles, and of all its private images."""
    own = current_team().own(tiles) or tiles
    if any((example.targets() >= 0).any() for example in examples.private):
        first = len(examples.shared)
        own = own + [
            tile._replace(image=first + tile.image) for tile in _tiles_of(examples.private)
        ]
    return Crops(examples.shared + examples.private, own, inputs)


def _check(
    parts: Sequence[Mapping[str, Part]],
    examples: TrainingSet,
    tiles: list[Tile],
    splits: Sequence[_Split],
    rng: np.random.Generator,
) -> Calibration:
    """The parts of each split predict the tiles that it holds out."""
    num_labels = len(examples.code.classes)
    if not splits[0].held_out:
        even = Blend(dict.fromkeys(parts[0], 1 / len(parts[0])), (0.0,) * num_labels)
        return Calibration(even, USUAL_NOISE, empty_report("Label each class in more images."))
    shapes = [example.labels.shape for example in examples.shared]
    by_split = [
        choose_witnesses(
            tiles, {tile.group for tile in split.held_out}, shapes, num_labels, len(splits)
        )
        for split in splits
    ]
    return calibrate(list(zip(parts, by_split, strict=True)), examples, rng)
