"""Train a module, and keep the averaged weights that do best on held-out simulations."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from pyro_disco.runtime.optim import EarlyStopping, Muon, Schedule, WeightAverage, linear_decay
from pyro_disco.runtime.progress import progress_bar

Module = TypeVar("Module", bound=nn.Module)
_MUON_RATE = 0.02
_ADAM_RATE = 0.003
_NARROWEST_FOR_MUON = 16
_WARMUP_STEPS = 50
_MEMORY = 0.98
_LARGEST_GRADIENT = 5.0
_NUM_CHECKS = 35
_LEAST_STEPS_BETWEEN_CHECKS = 10
_PATIENCE = 0.3  # of all steps


class Task(NamedTuple, Generic[Module]):
    title: str
    batch_loss: Callable[[Module], Tensor]
    held_out_loss: Callable[[Module], Tensor]


def descend(module: Module, task: Task[Module], num_steps: int) -> None:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    schedule = Schedule(_optimizers(weights), linear_decay(num_steps, _WARMUP_STEPS))
    average = WeightAverage(module, lambda step: max(1 - _MEMORY, 8 / (step + 7)))
    stopping = EarlyStopping(lambda best_step: _PATIENCE * num_steps)
    interval = max(num_steps // _NUM_CHECKS, _LEAST_STEPS_BETWEEN_CHECKS)

    module.train()
    for step in progress_bar(range(1, num_steps + 1), task.title):
        with torch.enable_grad():
            _set_gradients(task.batch_loss(module).mean(), weights)
        schedule.step()
        average.update()
        if step % interval and step < num_steps:
            continue
        with torch.no_grad():
            held_out_loss = float(task.held_out_loss(average.module).mean())
        if stopping.should_stop(average.module, step, held_out_loss):
            break

    if stopping.best_state is None:
        raise FloatingPointError(
            "Training gave no finite loss. Look for huge values among the simulated data, and in "
            "the output of your encoder."
        )
    module.load_state_dict(stopping.best_state)
    module.eval().zero_grad()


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
