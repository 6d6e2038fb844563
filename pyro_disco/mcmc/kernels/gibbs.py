"""The Gibbs sampler."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from pyro_disco.fields.chains.schedules import START_TEMPERATURE, cooling
from pyro_disco.mcmc.blocks.gibbs_chain import GibbsChain
from pyro_disco.mcmc.blocks.nuts import check_nuts_options
from pyro_disco.mcmc.kernels.base import FieldKernel
from pyro_disco.mcmc.model.bound import BoundModel, Model
from pyro_disco.mcmc.model.sites import Values, continuous_latents
from pyro_disco.mcmc.model.survey import survey
from pyro_disco.mcmc.running.chain_runs import JointRun
from pyro_disco.mcmc.running.runs import FieldRun, Run, suits_a_field_run, sweeps_of_step
from pyro_disco.runtime.checks import check_positive

_COOLING_SHARE = 0.1  # of the warm-up, where NUTS needs the rest to adapt to the true posterior


class Gibbs(FieldKernel):
    """Gibbs sampling of latent :class:`FactorGraph` sites: Algorithm 1 of the DTF supplement.

    ``warmup_steps=B`` runs B + 1 sweeps that cool geometrically to temperature 1. Each draw is one
    more sweep. Potts fields also get cluster moves, where those help.

    The model may have any likelihood, several fields, and other latents: continuous, discrete or
    :class:`Implicit`. Cooling then takes half of the warm-up, or a tenth with continuous latents.
    A field may depend on other latents at any size: where exact inference would be slow, the
    exchange algorithm moves them. Labels of −1 in an observed field are drawn too.

    :param model: a Pyro model with a field, or with a discrete or implicit latent.
    :param start_temperature: 1 turns the cooling off, and so keeps the influence of
        ``initial_params``.
    :param nuts_options: for ``pyro.infer.NUTS``, such as ``target_accept_prob`` or
        ``init_strategy``. With any but the latter, NUTS takes every step, where by default cheaper
        jumps take most if they do as well.
    :param cluster_moves: False changes the latent labels one at a time, as Algorithm 1 does.

    >>> import pyro, torch
    >>> from pyro_disco import FactorGraph
    >>> agree = {(0, 1): -torch.eye(2)}
    >>> graph = FactorGraph.grid(energies=torch.zeros(4, 4, 2), pair_energies=agree)
    >>> kernel = Gibbs(lambda: pyro.sample("y", graph))
    >>> mcmc = pyro.infer.MCMC(kernel, num_samples=20, warmup_steps=10, disable_progbar=True)
    >>> mcmc.run()
    >>> mcmc.get_samples()["y"].shape
    torch.Size([20, 4, 4])
    """

    def __init__(
        self,
        model: Model,
        start_temperature: float = START_TEMPERATURE,
        *,
        nuts_options: Mapping[str, object] | None = None,
        cluster_moves: bool = True,
    ) -> None:
        super().__init__(model)
        self.cluster_moves = cluster_moves
        self.start_temperature = check_positive("start_temperature", start_temperature)
        self.nuts_options = dict(nuts_options or {})
        check_nuts_options(self.nuts_options)

    def start(self, model: BoundModel, num_chains: int, warmup_steps: int, starts: Values) -> Run:
        """Start some chains. The runners call this.

        :param model: the model with its arguments.
        :param num_chains: how many chains to start.
        :param warmup_steps: the steps before the first kept draw.
        :param starts: the initial values of any latents, each (num_chains, *site's shape).
        """
        model, sites = survey(model)
        if not suits_a_field_run(model, sites):
            share = _COOLING_SHARE if continuous_latents(sites) else 0.5
            return JointRun(
                partial(GibbsChain, cluster_moves=self.cluster_moves),
                model,
                sites,
                num_chains,
                warmup_steps,
                starts,
                cooling(self.start_temperature, 1.0, int(share * warmup_steps)),
                self.nuts_options,
            )
        run = _GibbsRun(model, sites, num_chains, warmup_steps, starts)
        run.prepare(cooling(self.start_temperature, 1.0, warmup_steps), self.cluster_moves)
        return run


class _GibbsRun(FieldRun):
    def prepare(self, schedule: np.ndarray, cluster_moves: bool) -> None:
        self._schedule = schedule
        self._chains.may_move_clusters = cluster_moves

    def _move(self, step: int, num_sweeps: int) -> float:
        temperatures = sweeps_of_step(self._schedule, step, num_sweeps)
        self._chains.mix(temperatures)
        return temperatures[-1]
