"""The exchange algorithm (Murray, Ghahramani and MacKay 2006), for the parameters of fields.

A random walk proposes parameters, and a labelling is drawn from each field at the proposal. In the
ratio of the two states, with the parameters exchanged, the partition functions cancel.
"""

from functools import partial
from typing import Self

import numpy as np
import torch

from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.exact import Exact
from pyro_disco.fields.solvers.inner_chains import MOST_TEST_STEPS, InnerChain
from pyro_disco.mcmc.blocks.base import Setup, Statistics
from pyro_disco.mcmc.model.conditional import (
    Point,
    check_unmoved,
    made_positive,
    root_of_covariance,
)
from pyro_disco.mcmc.model.sites import Site, Sites

_TARGET_ACCEPTANCE = 0.3
_EARLY_GAIN = 0.6  # of the step's log size
_FEWEST_PROPOSALS = 3  # a step, and one more for each further parameter
_MOST_PROPOSALS = 10
_SPREAD_OF_STEP_SIZES = 0.4
_SPACING = 0.01  # of finite differences
_WIDEST = 10.0  # sd of a proposal, as a multiple of a latent's size
_EARLY_TEST_STEPS = 256
_FIRST_RETEST = 50  # steps after the warm-up. Each later one waits twice as long


class _Field:
    """One field's auxiliary draws."""

    def __init__(self, name: str, rng: np.random.Generator) -> None:
        self.name = name
        self.chain = InnerChain(rng)
        self.num_steps = 0
        self.draws_exactly = False
        self._rng = rng

    def read(self, site: Site) -> tuple[Potentials, np.ndarray, np.ndarray]:
        """A graph for each of the site's labellings, those (1, B, V), and which are not masked."""
        assert site.graph is not None
        labels = site.graph._flat_labels(self.name, site.value)
        batch_shape = labels.shape[:-1]
        is_seen = torch.tensor(True) if site.mask is None else site.mask
        return (
            site.graph.expand(batch_shape)._potentials(with_copies=True),
            labels.reshape(1, -1, labels.shape[-1]).byte().numpy(force=True),
            is_seen.expand(batch_shape).flatten().numpy(force=True),
        )

    def draw(self, potentials: Potentials) -> np.ndarray:
        exact = Exact.within_budget(potentials, {}) if self.draws_exactly else None
        if exact is not None:
            return exact.sample(1, self._rng)
        return self.chain.draw(potentials, np.ones(self.num_steps))

    def information(self, here: Sites, nearby: list[Sites], is_early: bool) -> np.ndarray:
        """Fisher's information, in units of the steps to ``nearby``. It also tests the chain."""
        potentials, _, is_seen = self.read(here[self.name])
        others = [self.read(sites[self.name])[0] for sites in nearby]
        slopes = partial(_energy_changes, potentials, others, is_seen)
        mixing = self.chain.test(
            potentials, slopes, _EARLY_TEST_STEPS if is_early else MOST_TEST_STEPS
        )
        self.num_steps = max(mixing.num_steps, self.num_steps)
        if not mixing.has_mixed and not is_early:
            self._give_up_on_chains(potentials)
        return np.atleast_2d(np.cov(mixing.statistics, rowvar=False))

    def _give_up_on_chains(self, potentials: Potentials) -> None:
        self.draws_exactly = Exact.within_budget(potentials, {}) is not None
        if not self.draws_exactly:
            raise ValueError(
                f"The inner chains on the field {self.name!r} do not mix: after "
                f"{MOST_TEST_STEPS:,} sweeps, they still depend on their start. The posterior of "
                "its parameters would be wrong. Keep the prior away from couplings that freeze the "
                "field, or use a field that is small enough for exact inference."
            )


def _energy_changes(
    potentials: Potentials, others: list[Potentials], is_seen: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """(chain, other)"""
    base = potentials.energies(labels)
    return np.stack([(other.energies(labels) - base)[:, is_seen].sum(1) for other in others], 1)


class ExchangeBlock:
    """Its walk is shaped by Fisher's information, and its size adapts over the warm-up."""

    def __init__(self, setup: Setup, latents: list[str]) -> None:
        self.latents = latents
        self._density = density = setup.density_of(latents)
        self._fields = [_Field(name, setup.rng) for name in setup.routes.exchanged]
        self._unmoved_fields = setup.routes.constant
        self._rng = setup.rng
        self._num_proposals = min(_FEWEST_PROPOSALS + density.size - 1, _MOST_PROPOSALS)
        self._log_size = np.log(1.7 / np.sqrt(density.size))
        self._precisions: list[np.ndarray] = []
        self._chances: list[float] = []

    @classmethod
    def claim(cls, setup: Setup, latents: list[str]) -> Self | None:
        parameters = [name for name in latents if name in setup.routes.parameters]
        return cls(setup, parameters) if parameters else None

    def start(self, sites: Sites, temperature: float, warmup_steps: int) -> Sites:
        self._density.check_start(sites)
        self._warmup_steps = warmup_steps
        self._tests = {warmup_steps * eighths // 8 for eighths in (0, 1, 2, 4, 6, 8)}
        self._tests |= {warmup_steps + _FIRST_RETEST * 2**doublings for doublings in range(40)}
        return sites

    def step(self, sites: Sites, step: int, temperature: float) -> tuple[Sites, Statistics]:
        if step in self._tests:
            self._calibrate(sites, step)
        point = self._density.start_from(sites, with_gradient=False)
        present = [field.read(point.sites[field.name]) for field in self._fields]
        for _ in range(self._num_proposals):
            point, present, chance = self._exchange(point, present)
            self._adapt(step, chance)
        check_unmoved(self._unmoved_fields, sites, point.sites)
        return point.sites, {}

    def report(self) -> Statistics:
        return {
            "exchange acceptance rate": float(np.mean(self._chances or np.nan)),
            "inner sweeps": {field.name: field.num_steps for field in self._fields},
        }

    def _exchange(
        self, point: Point, present: list[tuple[Potentials, np.ndarray, np.ndarray]]
    ) -> tuple[Point, list[tuple[Potentials, np.ndarray, np.ndarray]], float]:
        size = np.exp(self._log_size + _SPREAD_OF_STEP_SIZES * self._rng.standard_normal())
        step = size * self._root @ self._rng.standard_normal(self._density.size)
        proposal = self._density.at(point.position + step, with_gradient=False)
        if proposal.log_density == -np.inf:
            return point, present, 0.0
        try:
            proposed = [field.read(proposal.sites[field.name]) for field in self._fields]
        except ValueError:  # its energies have overflowed
            return point, present, 0.0

        log_ratio = proposal.log_density - point.log_density
        draws = []
        for field, (old, labels, is_seen), (new, _, _) in zip(
            self._fields, present, proposed, strict=True
        ):
            draws.append(field.draw(new))
            both = np.concatenate([labels, draws[-1]])
            with np.errstate(invalid="ignore"):
                of_labels, of_draw = _energy_changes(old, [new], is_seen, both)[:, 0]
                log_ratio += of_draw - of_labels
        chance = float(np.exp(min(np.nan_to_num(log_ratio, nan=-np.inf), 0)))
        if self._rng.random() >= chance:
            return point, present, chance
        for field, draw in zip(self._fields, draws, strict=True):
            field.chain.labels = draw  # so the next chain starts from a typical labelling
        return proposal, proposed, chance

    def _adapt(self, step: int, chance: float) -> None:
        if step >= self._warmup_steps:
            self._chances.append(chance)
            return
        steps_since_half = max(step - self._warmup_steps // 2, 0)
        gain = _EARLY_GAIN / (1 + steps_since_half * self._num_proposals) ** 0.6
        self._log_size += gain * (chance - _TARGET_ACCEPTANCE)

    def _calibrate(self, sites: Sites, step: int) -> None:
        """Find how long the inner chains must be, and during the warm-up the walk's shape."""
        here = self._density.start_from(sites)
        sizes = np.maximum(abs(here.position), 1)
        spacings = _SPACING * sizes
        nearby = [self._density.at(here.position + move) for move in np.diag(spacings)]
        nearby = [point if point.log_density > -np.inf else here for point in nearby]
        slopes = [here.gradient - point.gradient for point in nearby]
        precision = made_positive(np.stack(slopes) / spacings[:, None])

        is_on_its_way = step <= self._warmup_steps // 2
        for field in self._fields:
            if is_on_its_way:
                field.num_steps = 0
            is_early = step < self._warmup_steps
            information = field.information(here.sites, [point.sites for point in nearby], is_early)
            precision += information / np.outer(spacings, spacings)

        if step < self._warmup_steps or step == 0:
            self._precisions = [precision] if is_on_its_way else [*self._precisions, precision]
            self._root = root_of_covariance(np.mean(self._precisions, 0), _WIDEST * sizes)
