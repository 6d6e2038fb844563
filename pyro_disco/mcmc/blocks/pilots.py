"""Start a hidden segmentation from the best of a few short chains.

From one random start, two labels often settle on one class, and leave two classes to a third.
Cooling makes that likelier, since hot labels give every class the same parameters.
"""

from collections.abc import Callable

import numpy as np

from pyro_disco.mcmc.blocks.chain import JointChain
from pyro_disco.mcmc.model.sites import Sites, continuous_latents, latent_fields

_NUM_PILOTS = 6
_NUM_STEPS = 12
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


def best_start(new_chain: Callable[[], JointChain], warmup_steps: int) -> Sites:
    """A later pilot must be far better in both energy and fit, so that no rival mode is lost."""
    best: Sites = {}
    best_costs = np.full(2, np.inf)
    for _ in range(_NUM_PILOTS):
        chain = new_chain()
        chain.start(1.0, warmup_steps)
        for _ in range(_NUM_STEPS):
            chain.step(1.0)
        data = [site for site in chain.sites.values() if not site.is_latent and site.graph is None]
        costs = np.array([chain.energy(), -sum(float(site.log_terms().sum()) for site in data)])
        if not best or (costs + _MARGIN < best_costs).all():
            best, best_costs = chain.sites, costs
    return best
