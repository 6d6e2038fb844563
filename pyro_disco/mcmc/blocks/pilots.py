"""Start a hidden segmentation from the best of a few short chains.

From one random start, two labels often settle on one class, and leave two classes to a third.
"""

from collections.abc import Callable

import numpy as np

from pyro_disco.fields.chains.schedules import cooling
from pyro_disco.mcmc.blocks.chain import JointChain
from pyro_disco.mcmc.model.sites import Sites, continuous_latents, latent_fields

_NUM_PILOTS = 3
_NUM_STEPS = 16
_COOLING_STEPS = 4
_SHORTEST_WARM_UP = 100
_FEWEST_VARIABLES = 512  # a smaller field finds its own way out
_FEWEST_LABELS = 3
_MARGIN = 30.0  # nats


def needs_pilots(chain: JointChain, warmup_steps: int) -> bool:
    graphs = latent_fields(chain.sites).values()
    return (
        warmup_steps >= _SHORTEST_WARM_UP
        and not chain.setup.initial_params
        and not set(continuous_latents(chain.sites)) <= set().union(*chain.routes.movers.values())
        and any(
            graph.num_labels >= _FEWEST_LABELS and graph.shape().numel() >= _FEWEST_VARIABLES
            for graph in graphs
        )
    )


def best_start(new_chain: Callable[[], JointChain], temperature: float, warmup_steps: int) -> Sites:
    """A later pilot must be far better in both energy and fit, so that no rival mode is lost."""
    temperatures = np.pad(cooling(temperature, 1.0, _COOLING_STEPS), (0, _NUM_STEPS), "edge")
    best: Sites = {}
    best_costs = np.full(2, np.inf)
    for _ in range(_NUM_PILOTS):
        chain = new_chain()
        chain.start(temperature, warmup_steps)
        for temperature_of_step in temperatures[:_NUM_STEPS]:
            chain.step(temperature_of_step)
        data = [site for site in chain.sites.values() if not site.is_latent and site.graph is None]
        costs = np.array([chain.energy(), -sum(float(site.log_terms().sum()) for site in data)])
        if not best or (costs + _MARGIN < best_costs).all():
            best, best_costs = chain.sites, costs
    return best
