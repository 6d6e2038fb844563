"""Train a module, and keep the averaged weights that do best on held-out simulations."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from pyro_disco.runtime.muon import Muon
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
    averaged = deepcopy(module).eval()
    optimizer = _Optimizer(weights)
    best_state = None
    best_loss = math.inf
    best_step = 0
    interval = max(num_steps // _NUM_CHECKS, _LEAST_STEPS_BETWEEN_CHECKS)

    module.train()
    for step in progress_bar(range(1, num_steps + 1), task.title):
        with torch.enable_grad():
            loss = task.batch_loss(module).mean()
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        optimizer.step(gradients, share=min(step / _WARMUP_STEPS, 1) * (1 - (step - 1) / num_steps))
        _follow(averaged, module, share=max(1 - _MEMORY, 8 / (step + 7)))
        if step % interval and step < num_steps:
            continue
        with torch.no_grad():
            held_out = float(task.held_out_loss(averaged).mean())
        if held_out < best_loss:
            best_state = deepcopy(averaged.state_dict())
            best_loss = held_out
            best_step = step
        elif step - best_step >= _PATIENCE * num_steps:
            break

    if best_state is None:
        raise FloatingPointError(
            "Training gave no finite loss. Look for huge values among the simulated data, and in "
            "the output of your encoder."
        )
    module.load_state_dict(best_state)
    module.eval().zero_grad()


class _Optimizer:
    def __init__(self, weights: list[nn.Parameter]) -> None:
        self._weights = weights
        self._muon = Muon([weight for weight in weights if _is_matrix(weight)])
        self._adam = torch.optim.Adam(
            [weight for weight in weights if not _is_matrix(weight)], fused=True
        )

    def step(self, gradients: tuple[Tensor, ...], share: float) -> None:
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient.contiguous()
        length = nn.utils.clip_grad_norm_(self._weights, _LARGEST_GRADIENT, foreach=True)
        if not length.isfinite():
            return
        self._adam.param_groups[0]["lr"] = share * _ADAM_RATE
        self._adam.step()
        self._muon.step(share * _MUON_RATE)


def _is_matrix(weight: Tensor) -> bool:
    return weight.dim() == 2 and min(weight.shape) >= _NARROWEST_FOR_MUON


@torch.no_grad()
def _follow(averaged: nn.Module, module: nn.Module, share: float) -> None:
    for average, new in zip(averaged.parameters(), module.parameters(), strict=True):
        average.lerp_(new, share)
    for own_buffer, new_buffer in zip(averaged.buffers(), module.buffers(), strict=True):
        own_buffer.copy_(new_buffer)
