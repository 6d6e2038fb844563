"""Move all the continuous latents of a model with a field, nearly as if that were summed out.

Hidden labels hold a field's parameters back, and the exchange algorithm's one draw allows only
short steps. Here both follow a proposal along a bridge, so that it can be nearly a fresh draw.
"""

from typing import NamedTuple

import numpy as np
import torch

from pyro_disco.fields.chains.bridges import CHEAP_VISITS, Bridge
from pyro_disco.fields.potentials import Potentials
from pyro_disco.mcmc.blocks.chain import JointChain
from pyro_disco.mcmc.blocks.exchange import ExchangeBlock
from pyro_disco.mcmc.blocks.normalisers import Normalisers
from pyro_disco.mcmc.blocks.student import StudentProposal
from pyro_disco.mcmc.blocks.sweep import SweepBlock
from pyro_disco.mcmc.model.conditional import Conditional, Point, check_unmoved
from pyro_disco.mcmc.model.likelihood import FieldLikelihood
from pyro_disco.mcmc.model.sites import Sites, continuous_latents, latent_fields, latent_values
from pyro_disco.runtime.checks import RefusalError

_MOST_LATENTS = 16
_FEWEST_SWEEPS, _MOST_SWEEPS = 8, 200
PROGRESS_OF_A_STEP = 0.2  # towards a fresh draw
_MOST_PROPOSALS = 5


def collapsed_moves(chain: JointChain) -> "CollapsedMoves | None":
    """For a few continuous latents that change a field, and at most one small hidden field."""
    sites, routes = chain.sites, chain.routes
    names, hidden = continuous_latents(sites), list(latent_fields(sites))
    moved = [field for field, movers in routes.movers.items() if movers]
    if not moved or len(hidden) > 1 or len(names) + len(hidden) < len(latent_values(sites)):
        return None
    density = chain.setup.density_of(names) if names else None
    if density is None or density.size > _MOST_LATENTS or not set(hidden) <= set(moved):
        return None
    likelihood, normalisers = None, Normalisers([], chain.setup.rng)
    for block in chain.blocks:
        if isinstance(block, ExchangeBlock):
            normalisers = block.normalisers
        if isinstance(block, SweepBlock):
            likelihood = block.likelihood
    if hidden and (likelihood is None or likelihood.terms.is_coupled):
        return None
    if likelihood and (likelihood.prior.fixed < 0).sum() * _FEWEST_SWEEPS > CHEAP_VISITS:
        return None
    return CollapsedMoves(density, likelihood, normalisers, routes.constant, chain.setup.rng)


class _State(NamedTuple):
    point: Point
    posterior: Potentials | None  # of the hidden field


class CollapsedMoves:
    def __init__(
        self,
        density: Conditional,
        likelihood: FieldLikelihood | None,
        normalisers: Normalisers,
        unmoved_fields: list[str],
        rng: np.random.Generator,
    ) -> None:
        self.proposal = StudentProposal(density.size, rng)
        self._density = density
        self._likelihood = likelihood
        self._normalisers = normalisers
        self._unmoved_fields = unmoved_fields
        self._rng = rng
        self._bridge = Bridge(rng)
        self._state: _State | None = None

    def step(self, sites: Sites, step: int, warmup_steps: int) -> Sites:
        if step < warmup_steps // 4:
            self.proposal.remember(self._density.flatten(self._density.hold(sites)).numpy())
            return sites
        state = self._state
        if state is None or state.point.sites is not sites:
            point = self._density.start_from(sites, with_gradient=False)
            state = _State(point, self._posterior_at(point.position))
        needed = PROGRESS_OF_A_STEP / max(self.proposal.progress, 1e-9)
        for _ in range(round(min(max(needed, 1), _MOST_PROPOSALS))):
            position, log_ratio = self.proposal.propose(state.point.position)
            proposed, log_odds = self._try(state, position)
            chance = float(np.exp(min(log_ratio + log_odds, 0)))
            if self._rng.random() < chance:
                state = proposed
                self._normalisers.accept()
            self.proposal.adapt(state.point.position, chance)
        check_unmoved(self._unmoved_fields, sites, state.point.sites)
        self._state = state
        return state.point.sites

    def _try(self, state: _State, position: np.ndarray) -> tuple[_State, float]:
        """The state that this position leads to, and its log odds against the present one."""
        sites, density, heat = state.point.sites, self._density, 0.0
        posterior = self._posterior_at(position)
        if self._likelihood:
            if posterior is None or state.posterior is None:
                return state, -np.inf
            site = sites[self._likelihood.terms.name]
            labels = site.labels.byte().numpy(force=True).reshape(1, *posterior.fixed.shape)
            num_sweeps = min(CHEAP_VISITS // max((posterior.fixed < 0).sum(), 1), _MOST_SWEEPS)
            labels, heat = self._bridge.cross(state.posterior, posterior, labels, num_sweeps)
            density.hold_value(site.name, site.value_of(torch.from_numpy(labels)))
        point = density.at(position, with_gradient=False)
        if point.log_density == -np.inf:
            return state, -np.inf
        log_odds = point.log_density - state.point.log_density + heat
        log_odds += self._normalisers.log_ratio(sites, point.sites, density.size)
        return _State(point, posterior), -np.inf if np.isnan(log_odds) else log_odds

    def _posterior_at(self, position: np.ndarray) -> Potentials | None:
        if self._likelihood is None:
            return None
        try:
            return self._likelihood.posterior({}, self._density.unflatten(torch.tensor(position)))
        except RefusalError:
            raise
        except (ValueError, torch.linalg.LinAlgError):  # so far out that the model overflows
            return None
