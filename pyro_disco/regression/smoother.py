"""A Gaussian process's mean, as a second opinion on where the networks' draws belong.

It needs fewer rows than a network does for a smooth trend, and it follows detail that is too fine for one.
"""

import math

import torch
from torch import Tensor, nn

MOST_ANCHORS = 5000
_ROWS_PER_STEP = 200
_FEW_ROWS = 600
_NUM_STEPS = 64
_PRIOR_SD = 2.0  # of the log rates
_LEAST_NOISE = 1e-6
_ENTRIES_AT_ONCE = 2**18


class Smoother(nn.Module):
    """The kernel is a Matérn 5/2 plus an exponential one, each with its own rate along each input."""

    anchors: Tensor
    coefficients: Tensor
    log_rates: Tensor
    log_variances: Tensor  # of the two kernels and the noise

    def __init__(self, num_anchors: int, num_inputs: int, num_outputs: int) -> None:
        super().__init__()
        log_rates = torch.tensor([[0.3], [1.0]]).expand(2, num_inputs) - math.log(num_inputs) / 2
        self.register_buffer("anchors", torch.zeros(num_anchors, num_inputs, dtype=torch.float64))
        self.register_buffer(
            "coefficients", torch.zeros(num_anchors, num_outputs, dtype=torch.float64)
        )
        self.register_buffer("log_rates", log_rates.double())
        self.register_buffer("log_variances", torch.tensor([0, -2.5, -3], dtype=torch.float64))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat(
            [self._kernel(rows, self.anchors) @ self.coefficients for rows in self._blocks(inputs)]
        )

    def learn(
        self,
        inputs: Tensor,
        targets: Tensor,
        weights: Tensor,
        folds: Tensor,
        generator: torch.Generator,
    ) -> Tensor:
        """Return predictions (fold, row, output) for the rows in ``folds``, each from all the other rows.

        A kernel would flatter the few rows that it was fitted to, so on small tables each fold gets its own.
        """
        self.anchors, targets, noise = (
            inputs.double(),
            targets.double(),
            weights.mean() / weights.double(),
        )
        start, kernels, predictions = (self.log_rates, self.log_variances), [], []
        for fold in folds[:, None] if len(inputs) < _FEW_ROWS else [folds]:
            self.log_rates, self.log_variances = (tensor.clone() for tensor in start)
            others = (
                torch.ones(len(inputs), dtype=torch.bool)
                .index_fill(0, fold.flatten(), False)
                .nonzero()[:, 0]
            )
            self._learn_kernel(others, targets, noise, generator)
            kernels.append((self.log_rates, self.log_variances))
            predictions.append(self._solve(targets, noise, fold))
        if len(kernels) > 1:
            self.log_rates, self.log_variances = (
                torch.stack(parts).mean(0) for parts in zip(*kernels, strict=True)
            )
            self._solve(targets, noise, folds)
        return torch.cat(predictions)

    def _solve(self, targets: Tensor, noise: Tensor, rows: Tensor) -> Tensor:
        """Set the coefficients, and return the leave-one-out predictions at some rows, best the last ones."""
        covariance = torch.cat(
            [self._kernel(block, self.anchors) for block in self._blocks(self.anchors)]
        )
        covariance.diagonal().add_(self._noise(noise))
        root, first = torch.linalg.cholesky(covariance), int(rows.min())
        self.coefficients = torch.cholesky_solve(targets, root).contiguous()
        precisions = torch.cholesky_inverse(
            root[first:, first:]
        ).diagonal()  # the last rows' need no other block
        return targets[rows] - self.coefficients[rows] / precisions[rows - first, None]

    def _blocks(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs.split(_ENTRIES_AT_ONCE // max(len(self.anchors), 1))

    def _kernel(self, rows: Tensor, columns: Tensor) -> Tensor:
        smooth, rough = (
            torch.cdist(rows * rates, columns * rates) for rates in self.log_rates.exp()
        )
        return (1 + smooth * (1 + smooth / 3)) * (self.log_variances[0] - smooth).exp() + (
            self.log_variances[1] - rough
        ).exp()

    def _noise(self, relative: Tensor) -> Tensor:
        return relative * self.log_variances[2].exp() + _LEAST_NOISE * (
            1 + self.log_variances[:2].exp().sum()
        )

    def _learn_kernel(
        self, among: Tensor, targets: Tensor, noise: Tensor, generator: torch.Generator
    ) -> None:
        """By the marginal likelihood of a few rows at a time."""
        start, learned = (
            self.log_rates.clone(),
            [self.log_rates.requires_grad_(), self.log_variances.requires_grad_()],
        )
        optimizer = torch.optim.Adam(learned, betas=(0.8, 0.9))
        for step in range(_NUM_STEPS):
            rows = self._some_rows(among, step % 8 > 0, generator)
            covariance = (
                self._kernel(self.anchors[rows], self.anchors[rows])
                + self._noise(noise[rows]).diag()
            )
            precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance.detach()))
            solved = precision @ targets[rows]
            slope = (
                targets.shape[1] * precision - solved @ solved.T
            ) / 2  # of the loss in the covariance
            optimizer.zero_grad()
            (
                (slope * covariance).sum()
                + (self.log_rates - start).square().sum() / (2 * _PRIOR_SD**2)
            ).backward()
            optimizer.param_groups[0]["lr"] = 0.25 * (1 - step / _NUM_STEPS)
            optimizer.step()
        self.log_rates, self.log_variances = (tensor.detach() for tensor in learned)

    def _some_rows(self, among: Tensor, are_neighbours: bool, generator: torch.Generator) -> Tensor:
        """Neighbours show the fine detail, and scattered rows the trend."""
        rows = among[torch.randperm(len(among), generator=generator)]
        if are_neighbours:
            scaled = self.anchors[rows] * self.log_rates[0].detach().exp()
            rows = rows[(scaled - scaled[0]).norm(dim=1).argsort()]
        return rows[: _ROWS_PER_STEP if len(self.anchors) >= _FEW_ROWS else _ROWS_PER_STEP * 2 // 3]
