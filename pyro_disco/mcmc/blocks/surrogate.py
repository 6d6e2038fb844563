"""A step of the labels and the continuous latents together, for one run of the model.

Near a reference point, the log density is almost linear in the latents for each pixel and label,
less one quadratic. Sums of the slopes over the labels are then sufficient statistics, and this
surrogate has Gibbs steps that need no model. A Metropolis–Hastings test against the true density
makes the step exact (Liu 2001, surrogate transitions).
"""

from contextlib import suppress
from typing import Self

import numpy as np
import torch

from pyro_disco.fields.chains.state import Chains
from pyro_disco.fields.factors import FORBIDDEN
from pyro_disco.mcmc.blocks.base import Setup, Statistics
from pyro_disco.mcmc.blocks.continuous import ContinuousBlock
from pyro_disco.mcmc.blocks.newton import OVERSHOOT
from pyro_disco.mcmc.blocks.sweep import SweepBlock
from pyro_disco.mcmc.model.conditional import Conditional, Point
from pyro_disco.mcmc.model.likelihood import FieldLikelihood
from pyro_disco.mcmc.model.sites import Sites, continuous_latents, latent_fields, latent_values
from pyro_disco.mcmc.model.terms import Terms

_MOST_SLOPES = 2**25
_LEAST_ACCEPTANCE = 0.7
_GRACE = 2  # steps that count as accepted, so that one refusal does not end the trial


class SurrogateBlock:
    """For one latent field, and continuous latents that do not change it.

    A surrogate transition takes the place of a Newton jump and a sweep, while it is accepted often.
    In all other steps, the latents and the labels move in turn.
    """

    def __init__(self, setup: Setup, field: str, continuous: list[str]) -> None:
        self.latents = [*continuous, field]
        self._continuous = ContinuousBlock(setup, continuous)
        self._sweep = SweepBlock(setup, field)
        self._heat = setup.model.heat
        self._rng = setup.rng
        self._surrogate: _Surrogate | None = None

    @classmethod
    def claim(cls, setup: Setup, latents: list[str]) -> Self | None:
        fields = latent_fields(setup.sites)
        are_all_unclaimed = len(latents) == len(latent_values(setup.sites))
        if len(fields) != 1 or not are_all_unclaimed:
            return None
        ((field, graph),) = fields.items()
        continuous = [name for name in latents if name != field]
        if field not in setup.routes.constant or not continuous:
            return None
        if continuous != continuous_latents(setup.sites):
            return None
        if Terms(setup.model, setup.sites, field, setup.routes).is_coupled:
            return None
        num_slopes = graph.shape().numel() * graph.num_labels * setup.density_of(continuous).size
        return cls(setup, field, continuous) if num_slopes <= _MOST_SLOPES else None

    def start(self, sites: Sites, temperature: float, warmup_steps: int) -> Sites:
        self._warmup_steps = warmup_steps
        self._attempts = [1 + warmup_steps * eighths // 8 for eighths in range(2, 7)]
        sites = self._sweep.start(sites, temperature, warmup_steps)
        return self._continuous.start(sites, temperature, warmup_steps)

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        if step <= self._warmup_steps:
            self._adapt(sites, step)
        if self._surrogate and self._continuous.would_only_jump(step):
            return self._surrogate.step(sites), self._continuous.statistics_of_a_jump()
        sites, statistics = self._continuous.step(sites, step, temperature)
        sites, _ = self._sweep.step(sites, step, temperature)
        return sites, statistics

    def report(self) -> Statistics:
        return self._continuous.report() | self._sweep.report()

    def _adapt(self, sites: Sites, step: int) -> None:
        """Drop the surrogate when it is refused too often, and now and then fit another."""
        is_refused = self._surrogate and not self._surrogate.is_accepted
        if is_refused or step == self._attempts[-1]:
            self._surrogate = None
        jump = self._continuous.jump
        if step in self._attempts and not self._surrogate and jump and self._heat.beta == 1:
            density = self._continuous.density
            with suppress(ValueError):  # the model may fail one sd away
                self._surrogate = _Surrogate(density, self._sweep, sites, jump.root, self._rng)


class _Surrogate:
    """The density near one reference point. It works in whitened coordinates."""

    _point: Point
    _labels: np.ndarray  # flat
    _sums: np.ndarray  # of the terms at those labels

    def __init__(
        self,
        density: Conditional,
        sweep: SweepBlock,
        sites: Sites,
        root: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        """``root @ root.T`` is the latents' covariance given the labels."""
        self._density = density
        self._name = sweep.name
        self._cluster_moves = sweep.cluster_moves
        self._root = root
        self._rng = rng
        self._chances: list[float] = []

        reference = density.start_from(sites)
        self._origin = reference.position
        self._posterior = sweep.likelihood.posterior(latent_values(sites))
        self._chains = Chains(self._posterior, 1, rng)
        self._terms = _expand(density, sweep.likelihood, reference, root)
        self._slopes = np.ascontiguousarray(self._terms[:, 1:].T, np.float32)

        self._rows = np.arange(self._posterior.fixed.size) * self._posterior.max_labels
        self._adopt(reference)
        self._gradient_without_labels = root.T @ reference.gradient + self._sums[1:]

    @property
    def is_accepted(self) -> bool:
        chances = self._chances
        return (sum(chances) + _GRACE) / (len(chances) + _GRACE) >= _LEAST_ACCEPTANCE

    def step(self, sites: Sites) -> Sites:
        if sites is not self._point.sites:
            self._adopt(self._density.start_from(sites, with_gradient=False))
        whitened = np.linalg.solve(self._root, self._point.position - self._origin)

        # Either order is the reverse of the other, so a random one is reversible.
        if self._rng.random() < 0.5:
            new_whitened = self._draw_latents(whitened, self._sums)
            labels, sums = self._draw_labels(new_whitened, backwards=False)
        else:
            labels, sums = self._draw_labels(whitened, backwards=True)
            new_whitened = self._draw_latents(whitened, sums)

        value = sites[self._name].value
        self._density.hold_value(self._name, torch.from_numpy(labels).to(value).view(value.shape))
        proposal = self._density.at(self._origin + self._root @ new_whitened, with_gradient=False)
        log_ratio = proposal.log_density - self._log_surrogate(new_whitened, sums)
        log_ratio -= self._point.log_density - self._log_surrogate(whitened, self._sums)
        self._chances.append(float(np.exp(min(log_ratio, 0))))
        if self._rng.random() < self._chances[-1]:
            self._point, self._labels, self._sums = proposal, labels, sums
        return self._point.sites

    def _adopt(self, point: Point) -> None:
        self._point = point
        self._labels = point.sites[self._name].value.byte().flatten().numpy(force=True)
        self._sums = self._terms[self._rows + self._labels].sum(0)

    def _log_surrogate(self, whitened: np.ndarray, sums: np.ndarray) -> float:
        """Without the field's own energy, which the true density leaves out too."""
        gradient = self._gradient_without_labels - sums[1:]
        return float(gradient @ whitened - whitened @ whitened / 2 - sums[0])

    def _draw_latents(self, whitened: np.ndarray, sums: np.ndarray) -> np.ndarray:
        mean = self._gradient_without_labels - sums[1:]
        noise = self._rng.standard_normal(len(mean))
        return mean - OVERSHOOT * (whitened - mean) + np.sqrt(1 - OVERSHOOT**2) * noise

    def _draw_labels(self, whitened: np.ndarray, backwards: bool) -> tuple[np.ndarray, np.ndarray]:
        """New labels, and their sums of the terms."""
        posterior = self._posterior
        change = (whitened.astype(np.float32) @ self._slopes).reshape(posterior.unary.shape)
        moved = posterior.with_unary(torch.from_numpy(posterior.unary_array + change))
        if self._chains.can_set_energies(moved):
            self._chains.set_energies(moved)
        else:
            self._chains = Chains(moved, 1, self._rng)
        self._chains.labels = self._labels.reshape(1, *posterior.fixed.shape)
        self._chains.may_move_clusters = self._cluster_moves
        self._chains.mix_once(backwards=backwards)

        labels = self._chains.labels.flatten()
        changed = np.flatnonzero(labels != self._labels)
        gained = self._terms[self._rows[changed] + labels[changed]]
        lost = self._terms[self._rows[changed] + self._labels[changed]]
        return labels, self._sums + (gained - lost).sum(0)


def _expand(
    density: Conditional, likelihood: FieldLikelihood, reference: Point, root: np.ndarray
) -> np.ndarray:
    """(pixel·label, 1 + latent): the likelihood's energy at the reference, and its slopes.

    The slopes are rounded to float32, in which the sweeps read them.
    """
    positions = reference.position + np.vstack([np.zeros(len(root)), root.T])
    energies = []
    for position in positions:
        sites = density.run(density.unflatten(torch.from_numpy(position)))
        likelihood.posterior(latent_values(sites))
        energies.append(np.minimum(likelihood.energies.ravel(), FORBIDDEN))
    terms = np.stack(energies, 1)
    is_possible = (terms < FORBIDDEN).all(1, keepdims=True)
    slopes = np.where(is_possible, terms[:, 1:] - terms[:, :1], 0)
    terms[:, 1:] = slopes.astype(np.float32)
    return terms
