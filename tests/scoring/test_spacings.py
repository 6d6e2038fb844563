"""The spacing score against enumeration, and against the log likelihood."""

from itertools import combinations

import pytest
import torch

from pyro_disco.scoring import spacings
from pyro_disco.scoring.spacings import spacing_score


def test_the_expected_spacings_are_those_of_all_subsets():
    points = torch.randn(9, dtype=torch.float64).sort().values
    subsets = torch.tensor(list(combinations(points.tolist(), 4)), dtype=torch.float64)
    floor = spacings._SHARE_OF_MEAN * torch.pdist(points[:, None]).mean()
    found = points.diff() @ torch.tensor(spacings._gap_weights(9, 4))
    assert torch.allclose(found, 4 * subsets.diff().mean(0) + floor)


@pytest.mark.parametrize("order", [2, 16])
def test_the_mean_gradient_is_zero_at_the_truth(order):
    count = 20_000
    loc, log_scale = torch.zeros(2, count, 1, 1, requires_grad=True).unbind()
    draws = loc + log_scale.exp() * torch.randn(count, 1, 32)
    total = spacing_score(draws, torch.randn(count, 1), order).sum()
    for slopes, information in zip(
        torch.autograd.grad(total, [loc, log_scale]), (1, 2), strict=True
    ):
        assert abs(slopes.mean()) < 4 * slopes.std() / count**0.5
        assert 0.55 < slopes.var() / information < 2.3  # with the draws' own noise


def test_a_linear_map_adds_its_log_determinant():
    draws, data = torch.randn(50, 3, 32).double(), torch.randn(50, 3).double()
    matrix = torch.tensor([[2.0, 0, 0], [5, 0.1, 0], [-1, 3, 40]]).double()
    before = spacing_score(draws, data, 16).sum(1)
    after = spacing_score(matrix @ draws, data @ matrix.T, 16).sum(1)
    assert (after - before).mean() == pytest.approx(float(matrix.logdet()), abs=0.1)
