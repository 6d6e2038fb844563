"""A Gaussian process's mean, as a second estimate of where the networks' draws belong.

It needs fewer rows than a network for a smooth trend, and follows detail too fine for one.
"""

import math

import torch
from torch import Tensor, nn

from pyro_disco.runtime.optim import Schedule, linear_decay

MOST_ANCHORS = 5000
_ROWS_PER_STEP = 200
_FEW_ROWS = 600
_FEW_INPUTS = 32  # many rows in few inputs show fine detail, whose rates take longer to reach
_NUM_STEPS = 64
_PRIOR_SD = 2.0  # of the log rates
_LEAST_NOISE = 1e-6
_ENTRIES_AT_ONCE = 2**18


class GaussianProcess(nn.Module):
    """A Matérn 5/2 kernel plus an exponential one, each with its own rate along each input."""

    anchors: Tensor
    coefficients: Tensor
    log_rates: Tensor
    log_variances: Tensor  # of the two kernels and the noise

    def __init__(self, num_anchors: int, num_inputs: int, num_outputs: int) -> None:
        super().__init__()
        log_rates = torch.tensor([[0.3], [1.0]]).expand(2, num_inputs) - math.log(num_inputs) / 2
        anchors = torch.zeros(num_anchors, num_inputs, dtype=torch.float64)
        coefficients = torch.zeros(num_anchors, num_outputs, dtype=torch.float64)
        self.register_buffer("anchors", anchors)
        self.register_buffer("coefficients", coefficients)
        self.register_buffer("log_rates", log_rates.double())
        self.register_buffer("log_variances", torch.tensor([0, -2.5, -3], dtype=torch.float64))

    def forward(self, inputs: Tensor) -> Tensor:
        blocks = self._blocks(inputs)
        return torch.cat([self._kernel(rows, self.anchors) @ self.coefficients for rows in blocks])

    def learn(
        self,
        inputs: Tensor,
        targets: Tensor,
        weights: Tensor,
        folds: Tensor,
        generator: torch.Generator,
    ) -> Tensor:
        """Return predictions (fold, row, output) for the rows in ``folds``, each from all others.

        A kernel would flatter the few rows that it was fitted to, so on small tables each fold gets
        its own.
        """
        self.anchors = inputs.double()
        targets = targets.double()
        noise = weights.mean() / weights.double()
        first_rates = self.log_rates
        first_variances = self.log_variances

        groups = folds[:, None] if len(inputs) < _FEW_ROWS else folds[None]
        rates = []
        variances = []
        predictions = []
        for group in groups:
            self.log_rates = first_rates.clone()
            self.log_variances = first_variances.clone()
            is_other = torch.ones(len(inputs), dtype=torch.bool)
            is_other[group.flatten()] = False
            self._learn_kernel(is_other.nonzero()[:, 0], targets, noise, generator)
            rates.append(self.log_rates)
            variances.append(self.log_variances)
            predictions.append(self._solve(targets, noise, group))
        if len(groups) > 1:
            self.log_rates = torch.stack(rates).mean(0)
            self.log_variances = torch.stack(variances).mean(0)
            self._solve(targets, noise, folds)
        return torch.cat(predictions)

    def _solve(self, targets: Tensor, noise: Tensor, rows: Tensor) -> Tensor:
        """Set the coefficients, and return the leave-one-out predictions at some rows."""
        blocks = self._blocks(self.anchors)
        covariance = torch.cat([self._kernel(block, self.anchors) for block in blocks])
        covariance.diagonal().add_(self._noise(noise))
        root = torch.linalg.cholesky(covariance)
        self.coefficients = torch.cholesky_solve(targets, root).contiguous()
        # The precisions of the last rows need only the root's last block.
        first = int(rows.min())
        precisions = torch.cholesky_inverse(root[first:, first:]).diagonal()
        return targets[rows] - self.coefficients[rows] / precisions[rows - first, None]

    def _blocks(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs.split(_ENTRIES_AT_ONCE // max(len(self.anchors), 1))

    def _kernel(self, rows: Tensor, columns: Tensor) -> Tensor:
        smooth_rates, rough_rates = self.log_rates.exp()
        smooth = torch.cdist(rows * smooth_rates, columns * smooth_rates)
        rough = torch.cdist(rows * rough_rates, columns * rough_rates)
        matern = (1 + smooth * (1 + smooth / 3)) * (self.log_variances[0] - smooth).exp()
        exponential = (self.log_variances[1] - rough).exp()
        return matern + exponential

    def _noise(self, relative: Tensor) -> Tensor:
        learned = relative * self.log_variances[2].exp()
        jitter = _LEAST_NOISE * (1 + self.log_variances[:2].exp().sum())
        return learned + jitter

    def _learn_kernel(
        self, among: Tensor, targets: Tensor, noise: Tensor, generator: torch.Generator
    ) -> None:
        """By the marginal likelihood of a few rows at a time."""
        prior_mean = self.log_rates.clone()
        learned = [self.log_rates.requires_grad_(), self.log_variances.requires_grad_()]
        optimizer = torch.optim.Adam(learned, lr=0.25, betas=(0.8, 0.9))
        has_detail = len(self.anchors) >= _FEW_ROWS and self.anchors.shape[1] <= _FEW_INPUTS
        num_steps = 2 * _NUM_STEPS if has_detail else _NUM_STEPS
        schedule = Schedule([optimizer], linear_decay(num_steps, num_warmup=1))
        for step in range(num_steps):
            rows = self._some_rows(among, step % 8 > 0, generator)
            misfit = self._surrogate_loss(rows, targets, noise)
            penalty = (self.log_rates - prior_mean).square().sum() / (2 * _PRIOR_SD**2)
            optimizer.zero_grad()
            (misfit + penalty).backward()
            schedule.step()
        self.log_rates = self.log_rates.detach()
        self.log_variances = self.log_variances.detach()

    def _surrogate_loss(self, rows: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        """It has the gradient of the negative log likelihood, but not its value."""
        points = self.anchors[rows]
        covariance = self._kernel(points, points) + self._noise(noise[rows]).diag()
        precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance.detach()))
        solved = precision @ targets[rows]
        slope = (targets.shape[1] * precision - solved @ solved.T) / 2
        return (slope * covariance).sum()

    def _some_rows(self, among: Tensor, are_neighbours: bool, generator: torch.Generator) -> Tensor:
        """Neighbours show the fine detail, and scattered rows the trend."""
        rows = among[torch.randperm(len(among), generator=generator)]
        if are_neighbours:
            scaled = self.anchors[rows] * self.log_rates[0].detach().exp()
            distances = (scaled - scaled[0]).norm(dim=1)
            rows = rows[distances.argsort()]
        count = _ROWS_PER_STEP if len(self.anchors) >= _FEW_ROWS else _ROWS_PER_STEP * 2 // 3
        return rows[:count]
