"""Draw from the prior where a posterior lies (Deistler, Gonçalves and Macke 2022).

Within that region the draws still follow the prior. So simulations from there teach the true
posterior of these data, with no correction of the loss.
"""

import torch
from torch import Tensor

from pyro_disco.simulation.model.latents import encode
from pyro_disco.simulation.model.network import PosteriorNetwork
from pyro_disco.simulation.simulator.drawing import Given, joined
from pyro_disco.simulation.simulator.runs import Simulator
from pyro_disco.simulation.simulator.stored import prior_draws

_POSTERIOR_DRAWS = 4000
# A flow's farthest draws are strays, so the region starts from its bulk. With the margin, a normal
# posterior of up to five numbers loses under a thousandth of its mass.
_LEFT_OUT = 0.01
_MARGIN = 3.0  # nats
_MOST_PRIOR_DRAWS = 1000  # for each simulation. Past that, the region is as wide as it must be


@torch.no_grad()
def truncated_prior(
    prior: Simulator, network: PosteriorNetwork, features: Tensor, count: int
) -> list[Given]:
    """Values of all the sites that ``prior`` draws, given the features (1, …) of a data set."""

    def losses(values: dict[str, Tensor]) -> Tensor:
        scaled = network.scaled(encode(network.latents, values))
        return network.loss(features.expand(len(scaled.numbers), -1), scaled).nan_to_num(torch.inf)

    draws = {
        name: values[:, 0] for name, values in network.sample(features, _POSTERIOR_DRAWS).items()
    }
    highest = losses(draws).quantile(1 - _LEFT_OUT, interpolation="higher") + _MARGIN
    example = prior.run()
    inferred = [latent.name for latent in network.latents]
    names = [
        name for name, site in example.items() if not site.is_deterministic or name in inferred
    ]
    kept, kept_losses, num_drawn = None, torch.empty(0), 0
    for part in prior_draws(prior, example, names):
        new_losses = losses(part)
        num_drawn += len(new_losses)
        # Inside the region, draws are kept in their own order; outside it, the nearest are.
        kept_losses, best = torch.cat([kept_losses, new_losses.clamp(min=highest)]).sort(
            stable=True
        )
        both = joined([kept, part] if kept else [part])
        kept = {name: values[best[:count]] for name, values in both.items()}
        kept_losses = kept_losses[:count]
        is_full = len(kept_losses) == count and kept_losses[-1] <= highest
        if is_full or num_drawn >= _MOST_PRIOR_DRAWS * count:
            break
    assert kept is not None
    return [{name: values[row] for name, values in kept.items()} for row in range(count)]
