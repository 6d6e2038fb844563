"""What training loops share: Muon, learning-rate schedules, weight averaging and early stopping.

Steps count from 1.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

Module = TypeVar("Module", bound=nn.Module)
Curve = Callable[[int], float]  # from a step to a share

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.1
_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of the Newton–Schulz iteration
_NUM_ITERATIONS = 4


class Muon(Optimizer):
    """Momentum, with each layer's step made nearly orthogonal (Jordan et al. 2024).

    A small network reaches a given loss in about half of Adam's steps. torch's Muon takes no
    convolutions, and is missing from the older releases that we support.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        super().__init__([{"params": list(weights)}], {"lr": lr})  # a group may be empty

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if weight not in self.state:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            direction = weight.grad.lerp(momentum, _MOMENTUM).movedim(1, -1)
            step = orthogonalised(direction.flatten(1)).view(direction.shape).movedim(-1, 1)
            weight.mul_(1 - group["lr"] * _WEIGHT_DECAY).sub_(step, alpha=group["lr"])


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1. It is fastest on a wide matrix."""
    linear, cubic, quintic = _COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_NUM_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


class Schedule:
    """Steps optimisers, each at the curve's share of the rate that it was made with.

    A new schedule for the same optimisers keeps their momentum, and starts from the same rates.
    """

    def __init__(self, optimizers: Sequence[Optimizer], curve: Curve) -> None:
        self._schedulers = [
            LambdaLR(optimizer, lambda num_taken: curve(num_taken + 1)) for optimizer in optimizers
        ]

    def step(self) -> None:
        for scheduler in self._schedulers:
            scheduler.optimizer.step()
            scheduler.step()


def cosine_decay(num_steps: int, num_warmup: int) -> Curve:
    return lambda step: (
        min(step / num_warmup, 1) * math.cos(math.pi / 2 * step / (num_steps + 1)) ** 2
    )


def linear_decay(num_steps: int, num_warmup: int) -> Curve:
    return lambda step: min(step / num_warmup, 1) * (1 - (step - 1) / num_steps)


def trapezoid(num_steps: int, num_warmup: int, decaying_share: float) -> Curve:
    """Up, level, and down to 0 over the last share of the steps, which may be none."""

    def curve(step: int) -> float:
        decay = (1 - (step - 1) / num_steps) / decaying_share if decaying_share else 1
        return min(step / num_warmup, decay, 1)

    return curve


class WeightAverage(Generic[Module]):
    """A copy of a module, whose weights move towards the module's by the curve's share a step."""

    def __init__(self, source: Module, curve: Curve) -> None:
        def move(averages: Any, weights: Any, step: Any) -> None:
            get_ema_multi_avg_fn(decay=1 - curve(int(step)))(averages, weights, step)

        self._source = source
        self._average = AveragedModel(source, multi_avg_fn=move).eval()
        self.module = cast(Module, self._average.module)
        self.update()  # torch's first update only copies

    def update(self) -> None:
        self._average.update_parameters(self._source)


class EarlyStopping:
    """Keeps the weights with the lowest held-out loss, and says when to give up on a lower one.

    :param patience: from the best step to the number of steps that may follow it.
    :param rise: if given, training also goes on until the loss is this multiple of the lowest.
    """

    def __init__(self, patience: Callable[[int], float], rise: float | None = None) -> None:
        self._patience = patience
        self._rise = rise
        self._best_loss = math.inf
        self._best_step = 0
        self.best_state: dict[str, Any] | None = None  # None while no loss has been finite

    def should_stop(self, module: nn.Module, step: int, loss: float) -> bool:
        if loss < self._best_loss:
            self._best_loss = loss
            self._best_step = step
            self.best_state = deepcopy(module.state_dict())
            return False
        has_risen = self._rise is None or loss > self._rise * self._best_loss
        return has_risen and step - self._best_step >= self._patience(self._best_step)
