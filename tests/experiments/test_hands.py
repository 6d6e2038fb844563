import math
from functools import partial

import numpy as np
import pytest
import torch

from pyro_disco import find_modes
from pyro_disco.experiments.hands.evaluation import bic_prefers_two, score_draws
from pyro_disco.experiments.hands.frames import Frames, Split
from pyro_disco.experiments.hands.networks import Encoder, disco_net, initialise
from pyro_disco.experiments.hands.training import (
    Schedule,
    disco_learner,
    encode,
    gan_learner,
    train,
    validation_loss,
)

FRAMES = Frames(
    torch.linspace(-1, 1, 4 * 128**2).view(4, 128, 128),
    torch.full((4, 14, 3), 0.1),
    torch.zeros(4, 3),
)


def test_the_network_has_the_papers_size_and_initialisation():
    net = initialise(disco_net())
    convolutions = 8 * 26 + 2 * 8 * 201
    dense = 1024 * (648 + 200 + 1) + 1024 * 1025 + 42 * 1025
    assert sum(weights.numel() for weights in net.parameters()) == convolutions + dense
    assert net.noise_layer.weight.std().item() == pytest.approx(0.01, 0.02)
    assert not any(layer.bias.any() for layer in net.layers)


def test_validation_has_fixed_noise_and_leaves_the_training_noise_alone():
    net = disco_net()
    state = torch.get_rng_state()
    loss = validation_loss(net, FRAMES)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(5)
    assert validation_loss(net, FRAMES) == loss


def test_training_lowers_the_validation_loss_or_reports_divergence():
    split = Split(FRAMES, FRAMES, FRAMES, "")
    schedule = Schedule(4, 9, 3)
    good, bad = (
        train("", partial(disco_learner, 0.5), decay, 0, split, schedule) for decay in (1e-3, 1e4)
    )
    assert good.final_loss < 0.7 * good.curve[0][1]
    assert bad.final_loss == math.inf
    assert good.has_learnt
    assert not bad.has_learnt


def test_a_cgan_tunes_a_copy_of_the_convolutions():
    encoder = Encoder()
    before = encoder.layers[0].weight.clone()
    generator, step = gan_learner(encoder, 1e-2, False)
    step(FRAMES)
    assert torch.equal(encoder.layers[0].weight, before)
    assert not torch.equal(generator.encoder.layers[0].weight, before)


def test_a_cgan_trained_on_features_works_on_crops_behind_their_encoder():
    encoder = Encoder()
    features = encode(Split(FRAMES, FRAMES, FRAMES, ""), encoder)
    learner = partial(gan_learner, torch.nn.Identity())
    trial = train("", learner, 1e-3, 0, features, Schedule(4, 2, 1))
    trial.network.encoder = encoder
    assert validation_loss(trial.network, FRAMES) == pytest.approx(trial.final_loss)


def test_a_cgan_under_adam_finds_the_pose():
    features = encode(Split(FRAMES, FRAMES, FRAMES, ""), Encoder())
    learner = partial(gan_learner, torch.nn.Identity(), with_adam=True)
    trial = train("", learner, 1e-3, 0, features, Schedule(4, 40, 20))
    assert min(loss for _, loss in trial.curve) < 0.5 * trial.curve[0][1]


def test_each_method_decides_as_the_supplement_says():
    draws = torch.tensor([0.0, 10, 200]).view(3, 1, 1, 1) * torch.tensor([1.0, 0, 0]).expand(
        2, 14, 3
    )
    scores = score_draws(draws.split(1, 1), torch.zeros(2, 14, 3))
    assert [scores[method]["MeJEE"].value for method in ("MEU", "MEAN")] == [10, 70]
    assert scores["MEU"]["FF"].value == 100
    assert scores["MEAN"]["ProbLoss"].value == pytest.approx(14**0.5 * (70 - 400 / 6), 1e-4)


def test_bic_takes_skew_for_two_modes_where_find_modes_does_not():
    normal = np.random.default_rng(0).normal(size=1000)
    samples = normal, np.exp(normal / 2), normal + 8 * (np.arange(1000) % 2)
    assert [bic_prefers_two(sample) for sample in samples] == [False, True, True]
    assert [len(find_modes(sample).weights) for sample in samples] == [1, 1, 2]
