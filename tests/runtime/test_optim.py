import math

import pytest
import torch
from torch import nn

from pyro_disco.runtime import optim
from pyro_disco.runtime.scaling import RobustScaling


@pytest.mark.parametrize(
    ("curve", "shares"),
    [
        (optim.cosine_decay(2, 2), [0.375, 0.25]),
        (optim.linear_decay(4, 2), [0.5, 0.75, 0.5, 0.25]),
        (optim.trapezoid(4, 2, 0.5), [0.5, 1, 1, 0.5]),
        (optim.trapezoid(4, 2, 0), [0.5, 1, 1, 1]),
    ],
)
def test_each_schedule_starts_from_the_first_rate_and_follows_its_curve(curve, shares):
    weight = torch.zeros(())
    weight.grad = -torch.ones(())
    optimizers = [torch.optim.SGD([weight], lr=2), optim.Muon([], lr=1)]
    for _ in range(2):
        schedule = optim.Schedule(optimizers, curve)
        for share in shares:
            weight.zero_()
            schedule.step()
            assert float(weight) == pytest.approx(2 * share)


def test_an_average_starts_from_the_first_weights_and_copies_buffers():
    module = nn.BatchNorm1d(1)
    average = optim.WeightAverage(module, lambda step: 1 / (1 + step))
    for value in (2, 6):
        nn.init.constant_(module.weight, value)
        module.running_mean.fill_(value)
        average.update()
    assert average.module.weight.item() == pytest.approx((1 + 2 + 6) / 3)
    assert average.module.running_mean.item() == 6
    assert module.training
    assert not average.module.training


@pytest.mark.parametrize(("rise", "last_step"), [(None, 5), (2, 6)])
def test_early_stopping_waits_and_keeps_the_best_weights(rise, last_step):
    module = nn.Linear(1, 1)
    stopping = optim.EarlyStopping(lambda best_step: 2, rise)
    for step, loss in enumerate([math.nan, 3, 1, 5, 1.5, 2.5, 0], 1):
        nn.init.constant_(module.bias, step)
        if stopping.should_stop(module, step, loss):
            break
    assert step == last_step
    assert stopping.best_state["bias"] == 3


def test_robust_scaling_draws_in_only_heavy_tails_and_has_an_inverse():
    scaling = RobustScaling(torch.ones(2), torch.full((2,), 2.0), 3, torch.tensor([True, False]))
    values = torch.tensor([[1.2, 1.2], [601, 601]])
    expected = torch.tensor([[0.1, 0.1], [3 * math.log(200), 300]])
    torch.testing.assert_close(scaling.apply(values), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(scaling.invert(scaling.apply(values)), values)
