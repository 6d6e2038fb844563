"""What a scored site has in place of a distribution."""

from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from pyro_disco.runtime.checks import warn


class Scored(TorchDistribution):
    """Stands in for a distribution at the one value that it was scored on."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real
    is_noise_in_doubt = False  # whether the density's reader may need fixed noise, and lacks it

    def __init__(
        self,
        log_density: Tensor,
        event_shape: torch.Size,
        recipe: tuple[Any, ...],
        is_noise_in_doubt: bool,
    ) -> None:
        self.log_density = log_density
        self.recipe = recipe
        self.is_noise_in_doubt = is_noise_in_doubt
        super().__init__(log_density.shape, event_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Scored":
        log_density = self.log_density.expand(batch_shape)
        return Scored(log_density, self.event_shape, self.recipe, self.is_noise_in_doubt)

    def log_prob(self, value: Tensor) -> Tensor:
        if self.is_noise_in_doubt:
            warn(
                "This conditioned model is scored on fresh noise, so its density differs from call "
                "to call. Pass scored(model, fixed_noise=True) for your own MCMC or potential "
                "function, or fixed_noise=False for training."
            )
        return self.log_density
