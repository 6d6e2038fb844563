"""Train a posterior network on simulations, and keep the weights that do best on held-out ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyro_disco.runtime.optim import EarlyStopping, Muon, Schedule, WeightAverage, linear_decay
from pyro_disco.runtime.progress import progress_bar
from pyro_disco.simulation.model.encoders import Inputs
from pyro_disco.simulation.model.exchangeability import Group, find_groups
from pyro_disco.simulation.model.gaps import with_gaps
from pyro_disco.simulation.model.generators import log_distance_score
from pyro_disco.simulation.model.latents import Codes, Latent, encode
from pyro_disco.simulation.model.network import PosteriorNetwork, rows_per_simulation
from pyro_disco.simulation.model.scaling import Scaling
from pyro_disco.simulation.simulator.runs import Site
from pyro_disco.simulation.simulator.simulations import Simulations

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 2000
_SIMULATIONS_PER_STEP = 6
_LEAST_STEPS = 1000
_LARGEST_BATCH = 256
_SMALLEST_BATCH = 48
_LEAST_BATCHES = 16  # in the simulations
_ROWS_IN_A_BATCH = 30_000
_DRAWS_FOR_THE_SCORE = 16

_MUON_RATE = 0.02
_ADAM_RATE = 0.003
_NARROWEST_FOR_MUON = 16
_WARMUP_STEPS = 50
_MEMORY = 0.98
_LARGEST_GRADIENT = 5.0
_NUM_CHECKS = 35
_LEAST_STEPS_BETWEEN_CHECKS = 10
_PATIENCE = 0.3  # of all steps


class Fit(NamedTuple):
    network: PosteriorNetwork
    features: Tensor  # of all simulations; the held-out ones come first
    statistics: Tensor
    num_held_out: int
    scores: dict[str, float]  # of the generator, if the latents need one


def fit_network(
    simulations: Simulations,
    latents: list[Latent],
    sites: dict[str, Site],
    users_encoders: Mapping[str, nn.Module],
    generator: str,
    num_steps: int | None,
    min_rows: int | None,
) -> Fit:
    data = simulations.data
    codes = encode(latents, simulations.latents)
    groups = _groups(simulations, sites, codes, users_encoders, min_rows)
    for group in groups if min_rows else ():
        data = data | with_gaps(group, data, min_rows or 0)
    network = PosteriorNetwork(latents, groups, users_encoders).eval()
    network.fit_scales(codes, data)
    inputs = network.prepare(data)
    num_features = network.all_features([part.take(torch.arange(2)) for part in inputs]).shape[1]
    network.build(num_features, generator)

    scaled = network.scaled(codes)
    split = _Split(len(simulations), inputs)
    num_steps = num_steps or max(len(simulations) // _SIMULATIONS_PER_STEP, _LEAST_STEPS)
    _train(network, inputs, scaled, split, num_steps)
    features = network.all_features(inputs)
    scores = {}
    if network.generator is not None:
        scores[generator] = _held_out_score(network, features, scaled, split.held_out)
    statistics = torch.cat([part.statistics for part in inputs], 1)
    return Fit(network, features, statistics, len(split.held_out), scores)


class _Split:
    def __init__(self, count: int, inputs: list[Inputs]) -> None:
        self._count = count
        self.held_out = torch.arange(min(int(count * _HELD_OUT_SHARE), _MOST_HELD_OUT))
        affordable = min(_ROWS_IN_A_BATCH // rows_per_simulation(inputs), count // _LEAST_BATCHES)
        self._batch_size = min(max(affordable, _SMALLEST_BATCH), _LARGEST_BATCH)

    def batch(self) -> Tensor:
        return torch.randint(len(self.held_out), self._count, (self._batch_size,))


def _groups(
    simulations: Simulations,
    sites: dict[str, Site],
    codes: Codes,
    users_encoders: Mapping[str, Any],
    min_rows: int | None,
) -> list[Group]:
    data, row_axes = simulations.data, simulations.row_axes
    has_gaps = min_rows is not None
    if has_gaps and row_axes:
        raise ValueError(
            f"The length of {min(row_axes)!r} varies, and so counts as evidence, which min_rows "
            "would blur. Leave out min_rows, or simulate one length."
        )
    if names := [name for name in users_encoders if has_gaps or name in row_axes]:
        raise ValueError(
            f"Your encoder of {names[0]!r} would get data with gaps, or of many sizes. Leave it "
            "out, or fill the data to one shape in the model."
        )
    latents = torch.cat([codes.numbers, codes.categories], 1)
    scaling = Scaling(latents.shape[1])
    scaling.fit(latents)
    others = {name: values for name, values in data.items() if name not in users_encoders}
    users_groups = [Group("own", {name: None}, 1, data[name][0].numel()) for name in users_encoders]
    groups = find_groups(others, sites, scaling(latents), row_axes, min_rows)
    return users_groups + [
        group._replace(has_gaps=has_gaps or not row_axes.keys().isdisjoint(group.axes))
        for group in groups
    ]


def _train(
    network: PosteriorNetwork, inputs: list[Inputs], scaled: Codes, split: _Split, num_steps: int
) -> None:
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    schedule = Schedule(_optimizers(weights), linear_decay(num_steps, _WARMUP_STEPS))
    average = WeightAverage(network, lambda step: max(1 - _MEMORY, 8 / (step + 7)))
    stopping = EarlyStopping(lambda best_step: _PATIENCE * num_steps)
    interval = max(num_steps // _NUM_CHECKS, _LEAST_STEPS_BETWEEN_CHECKS)

    network.train()
    for step in progress_bar(range(1, num_steps + 1), "Fitting"):
        batch = split.batch()
        with torch.enable_grad():
            features = network.features([part.take(batch) for part in inputs])
            _set_gradients(network.loss(features, scaled.take(batch)).mean(), weights)
        schedule.step()
        average.update()
        if step % interval and step < num_steps:
            continue
        loss = _held_out_loss(average.module, inputs, scaled, split.held_out)
        if stopping.should_stop(average.module, step, loss):
            break

    if stopping.best_state is None:
        raise FloatingPointError(
            "Training gave no finite loss. Look for huge values among the simulated data, and in "
            "the output of your encoder."
        )
    network.load_state_dict(stopping.best_state)
    network.eval().zero_grad()


@torch.no_grad()
def _held_out_loss(
    network: PosteriorNetwork, inputs: list[Inputs], scaled: Codes, held_out: Tensor
) -> float:
    features = network.all_features([part.take(held_out) for part in inputs])
    return float(network.loss(features, scaled.take(held_out)).mean())


@torch.no_grad()
def _held_out_score(
    network: PosteriorNetwork, features: Tensor, scaled: Codes, held_out: Tensor
) -> float:
    """It needs only draws, so it compares a flow with a DISCO Net, as their losses do not."""
    context = network.joined(network.trunk(features), scaled.categories)[held_out]
    draws = network.generator.sample(context.repeat(_DRAWS_FOR_THE_SCORE, 1))
    by_simulation = draws.unflatten(0, (_DRAWS_FOR_THE_SCORE, -1))
    return float(log_distance_score(by_simulation, scaled.numbers[held_out]).mean())


def _optimizers(weights: list[nn.Parameter]) -> list[torch.optim.Optimizer]:
    matrices = [weight for weight in weights if _is_matrix(weight)]
    others = [weight for weight in weights if not _is_matrix(weight)]
    return [torch.optim.Adam(others, _ADAM_RATE, fused=True), Muon(matrices, _MUON_RATE)]


def _is_matrix(weight: Tensor) -> bool:
    return weight.dim() == 2 and min(weight.shape) >= _NARROWEST_FOR_MUON


def _set_gradients(loss: Tensor, weights: list[nn.Parameter]) -> None:
    """Clipped; or none if they are not finite, so that the step is skipped."""
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.contiguous()
    if not nn.utils.clip_grad_norm_(weights, _LARGEST_GRADIENT, foreach=True).isfinite():
        for weight in weights:
            weight.grad = None
