"""Cancel partition functions, as in the exchange algorithm (Murray, Ghahramani and MacKay 2006).

A labelling is drawn from each field at the proposal. In the ratio of the two states, with those
labellings exchanged, the partition functions cancel.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from pyro_disco.fields.chains.bridges import CHEAP_VISITS, Bridge
from pyro_disco.fields.potentials import Potentials
from pyro_disco.fields.solvers.exact import Exact
from pyro_disco.fields.solvers.inner_chains import MOST_TEST_STEPS, InnerChain
from pyro_disco.mcmc.model.sites import Site, Sites

_EARLY_TEST_STEPS = 256
_FIRST_RETEST = 50  # steps after the warm-up. Each later one waits twice as long


def steps_of_tests(warmup_steps: int) -> set[int]:
    """At which the inner chains are tested."""
    steps = {warmup_steps * eighths // 8 for eighths in (0, 1, 2, 4, 6, 8)}
    return steps | {warmup_steps + _FIRST_RETEST * 2**doublings for doublings in range(40)}


class Normalisers:
    """Of some fields whose partition functions are unknown, and change with a latent."""

    def __init__(self, names: Sequence[str], rng: np.random.Generator) -> None:
        self.fields = [_Field(name, rng) for name in names]
        self._present: tuple[Sites, list] = {}, []
        self._proposed = self._present
        self._draws: list[np.ndarray] = []

    def log_ratio(self, present: Sites, proposal: Sites, num_latents: int = 0) -> float:
        """What stands for the fields' log density at the proposal, less that at the present.

        Where ``num_latents`` go far at once, the draws come back along a bridge.
        """
        if not self.fields:
            return 0.0
        if self._present[0] is not present:
            self._present = present, [field.read(present[field.name]) for field in self.fields]
        try:
            self._proposed = proposal, [field.read(proposal[field.name]) for field in self.fields]
        except ValueError:  # its energies have overflowed
            return -np.inf

        log_ratio = 0.0
        self._draws = []
        for field, (old, labels, is_seen), (new, new_labels, _) in zip(
            self.fields, self._present[1], self._proposed[1], strict=True
        ):
            draw = field.draw(new)
            self._draws.append(draw)
            num_sweeps = field.sweeps_of_bridge(new, num_latents) if is_seen.all() else 0
            back, heat = field.bridge.cross(new, old, draw, num_sweeps)
            before = old.energies(np.concatenate([labels, back]))[:, is_seen].sum(1)
            after = new.energies(np.concatenate([new_labels, draw]))[:, is_seen].sum(1)
            with np.errstate(invalid="ignore"):
                log_ratio += (before[0] - after[0]) + (after[1] - before[1]) + heat
        return -np.inf if np.isnan(log_ratio) else log_ratio

    def accept(self) -> None:
        self._present = self._proposed
        for field, draw in zip(self.fields, self._draws, strict=True):
            field.chain.labels = draw  # so the next chain starts from a typical labelling

    def test(self, here: Sites, nearby: list[Sites], step: int, warmup_steps: int) -> np.ndarray:
        """Find how long the inner chains must be.

        Returns Fisher's information, in units of the steps to ``nearby``.
        """
        information = np.zeros((len(nearby), len(nearby)))
        for field in self.fields:
            if step <= warmup_steps // 2:
                field.num_steps = 0
                # Only labels that are all seen keep the parameters from wandering.
                field.chain.tries_sweeps_alone = not here[field.name].is_latent
            information += field.information(here, nearby, step < warmup_steps)
        return information


class _Field:
    """One field's auxiliary draws."""

    def __init__(self, name: str, rng: np.random.Generator) -> None:
        self.name = name
        self.chain = InnerChain(rng)
        self.bridge = Bridge(rng)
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

    def sweeps_of_bridge(self, potentials: Potentials, num_latents: int) -> int:
        """So that its noise is about one nat, where that is cheap."""
        affordable = CHEAP_VISITS // potentials.fixed.size + self.num_steps
        return min(num_latents * self.num_steps, affordable)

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
