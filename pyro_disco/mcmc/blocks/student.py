"""Proposals that leave a Student's t unchanged, which is fitted to the chain's own past.

They reach from a random walk to fresh draws (Kamatani 2018, mixed Crank–Nicolson). The fit changes
ever more rarely, so that the chain keeps its limit (Chimisov, Łatuszyński and Roberts 2018).
"""

import numpy as np

_FREEDOM = 8.0
_TARGET_ACCEPTANCE = 0.25
_GROWTH = 1.2  # of the past, between fits
_KEPT_SHARE = 0.8  # of the past, whose start may be far from the posterior
_SHRINKAGE = 2  # draws for each latent, with no correlation
_SPREAD_OF_ANGLES = 0.4
_LEAST_SD = 1e-3  # for a latent that has not moved yet


class StudentProposal:
    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.progress = 0.2  # of a proposal: one less the correlation that it leaves
        self.acceptance_rate = np.nan
        self._size = size
        self._rng = rng
        self._past: list[np.ndarray] = []
        self._trials: list[tuple[float, float]] = []  # chance, and progress if taken
        self._next_fit = 0
        self._angle = self._last_angle = 1.0

    def remember(self, position: np.ndarray) -> None:
        self._past.append(position)

    def propose(self, position: np.ndarray) -> tuple[np.ndarray, float]:
        """A position, and the log ratio of the ways back and forth."""
        if len(self._past) >= self._next_fit:
            self._fit()
        rng, exponent = self._rng, (_FREEDOM + self._size) / 2
        angle = min(self._angle * np.exp(_SPREAD_OF_ANGLES * rng.standard_normal()), np.pi / 2)
        self._last_angle = angle
        old = np.linalg.solve(self._root, position - self._mean)
        scale = np.sqrt((_FREEDOM + old @ old) / 2 / rng.gamma(exponent))
        new = np.cos(angle) * old + np.sin(angle) * scale * rng.standard_normal(self._size)
        log_ratio = exponent * np.log((_FREEDOM + new @ new) / (_FREEDOM + old @ old))
        return self._mean + self._root @ new, log_ratio

    def adapt(self, position: np.ndarray, chance: float) -> None:
        """To where the chain is after the last proposal, which had this chance."""
        self.remember(position)
        self._trials.append((chance, 1 - np.cos(self._last_angle)))

    def _fit(self) -> None:
        self._next_fit = int(_GROWTH * len(self._past)) + 5
        past = np.array(self._past[-max(int(_KEPT_SHARE * len(self._past)), 2) :])
        self._mean = past.mean(0)
        covariance = np.atleast_2d(np.cov(past, rowvar=False))
        variances = np.where(np.ptp(past, axis=0) > 0, covariance.diagonal(), _LEAST_SD**2)
        trust = len(past) / (len(past) + _SHRINKAGE * self._size)
        self._root = np.linalg.cholesky(trust * covariance + (1 - trust) * np.diag(variances))
        if self._trials:
            chances, gains = np.array(self._trials).T
            self.acceptance_rate, self.progress = float(chances.mean()), (chances * gains).mean()
            self._angle = min(self._angle * np.exp(2 * (chances.mean() - _TARGET_ACCEPTANCE)), 3.0)
            self._trials = []
