"""Train the heads in stages. Between them, held-out images say which augmentations do no harm."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pyro_disco.runtime.ranks import current_team, side_by_side
from pyro_disco.segmentation.unet.augmentation import Augmentation, all_changes, all_moves
from pyro_disco.segmentation.unet.training import Trainer

_STAGES = (0.15, 0.3, 0.5, 1.0)  # the share of the steps at which each ends
_BATCHES_TO_PROBE = 4
_HARMLESS_MOVE = 1.2
_BEARABLE_RISE = 0.6  # of that score, under a change
_WEAKEST_CHANGE = 0.1
_NONE = Augmentation([], {}, is_certain=True)
_PLAIN = Augmentation([], {"gain": 0.4})


def train(
    trainers: Sequence[Trainer], num_channels: int, on_step: Callable[[], object]
) -> Augmentation:
    """Changes start at full strength, and moves are at first left out."""
    can_probe = any(trainer.held_out for trainer in trainers)
    augmentation = Augmentation([], all_changes(num_channels)) if can_probe else _PLAIN
    untried = all_moves(len(trainers[0].crops.shape))
    for share in _STAGES:
        run = partial(Trainer.run, augmentation=augmentation, share=share, on_step=on_step)
        side_by_side(run, trainers)
        if can_probe and share < 1:
            augmentation = _reviewed(augmentation, untried, trainers)
            untried = []
    return augmentation


def _reviewed(
    augmentation: Augmentation, untried: Sequence[int], trainers: Sequence[Trainer]
) -> Augmentation:
    """Add the moves that hardly trouble heads that have seen none: a street scene may be mirrored,
    but not turned over. Weaken the changes that trouble heads that have seen them.
    """
    trials = [_NONE._replace(moves=[move]) for move in untried]
    trials += [_NONE._replace(strengths=dict([item])) for item in augmentation.strengths.items()]
    num_batches = min(1 + trainers[0].num_steps // 100, _BATCHES_TO_PROBE)
    plain, *scores = _scores(trainers, [_NONE, *trials], num_batches)
    moves = list(augmentation.moves)
    strengths = {}
    for trial, score in zip(trials, scores, strict=True):
        if score <= _HARMLESS_MOVE * plain:
            moves += trial.moves
        for name, strength in trial.strengths.items():
            rise = score / max(plain, 1e-9) - 1
            strengths[name] = strength * _BEARABLE_RISE / max(rise, _BEARABLE_RISE)
    return Augmentation(moves, {name: s for name, s in strengths.items() if s >= _WEAKEST_CHANGE})


def _scores(
    trainers: Sequence[Trainer], augmentations: Sequence[Augmentation], num_batches: int
) -> list[float]:
    """Summed over the heads. Every rank gets the first one's."""
    score = partial(Trainer.held_out_scores, augmentations=augmentations, num_batches=num_batches)
    by_head = [scores for scores in side_by_side(score, trainers) if scores]
    return current_team().gather(np.sum(by_head, 0).tolist())[0]
