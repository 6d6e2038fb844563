"""The log density of some continuous latents given all the others, in unconstrained space."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.model.sites import (
    Sites,
    Values,
    latent_values,
    same_field,
    unconstrained,
)
from pyro_disco.runtime.checks import RefusalError
from pyro_disco.runtime.precision import in_float64


class Point(NamedTuple):
    position: np.ndarray
    log_density: float  # −inf where the model fails
    gradient: np.ndarray
    sites: Sites


class Conditional:
    counts_jacobians = True

    def __init__(
        self, model: BoundModel, sites: Sites, names: list[str], left_out: Collection[str]
    ) -> None:
        """``left_out`` names the sites whose ``log_prob`` is not part of this density."""
        self.model = model
        self.names = names
        self._left_out = left_out
        self._template = unconstrained(sites, names)
        self.size = sum(value.numel() for value in self._template.values())
        self._values = latent_values(sites)

    def hold(self, sites: Sites) -> Values:
        """Hold the other latents at their values in ``sites``. Returns where these are."""
        self._values = latent_values(sites)
        return unconstrained(sites, self.names)

    def hold_value(self, name: str, value: Tensor) -> None:
        self._values = self._values | {name: value}

    def run(self, free: Values) -> Sites:
        return self.model.run(self._values, free)

    def totals(self, sites: Sites) -> Tensor:
        """The parts of the log density, in float64."""
        terms = [site.log_jacobian for site in sites.values() if site.log_jacobian is not None]
        terms = terms if self.counts_jacobians else []
        terms += [site.log_terms() for name, site in sites.items() if name not in self._left_out]
        return torch.stack([in_float64(term).sum().cpu() for term in terms])

    def flatten(self, free: Values) -> Tensor:
        return torch.cat([free[name].flatten().cpu().double() for name in self.names])

    def unflatten(self, position: Tensor) -> Values:
        parts = position.split([value.numel() for value in self._template.values()])
        return {
            name: part.reshape(like.shape).to(like.dtype).to(like.device)
            for (name, like), part in zip(self._template.items(), parts, strict=True)
        }

    def start_from(self, sites: Sites, *, with_gradient: bool = True) -> Point:
        """The chain's present point, at which an error of the model is the user's to see."""
        position = self.flatten(self.hold(sites)).numpy()
        return self._evaluate(position, with_gradient)

    def at(self, position: np.ndarray, *, with_gradient: bool = True) -> Point:
        """A proposed point, which may be so far out that the model overflows."""
        try:
            return self._evaluate(position, with_gradient)
        except RefusalError:
            raise
        except (ValueError, torch.linalg.LinAlgError):
            return Point(position, -np.inf, np.zeros(self.size), {})

    def _evaluate(self, position: np.ndarray, with_gradient: bool) -> Point:
        flat = torch.tensor(position, requires_grad=with_gradient, device="cpu")
        gradient = np.zeros(self.size)
        with torch.set_grad_enabled(with_gradient):
            sites = self.run(self.unflatten(flat))
            total = self.totals(sites).sum()
            if with_gradient and total.requires_grad:
                gradient = torch.autograd.grad(total, flat, materialize_grads=True)[0].numpy()
        log_density = float(total.detach())
        if not np.isfinite(log_density) or not np.isfinite(gradient).all():
            return Point(position, -np.inf, np.zeros(self.size), sites)
        return Point(position, log_density, gradient, sites)

    def check_start(self, sites: Sites) -> None:
        if self.start_from(sites, with_gradient=False).log_density == -np.inf:
            raise ValueError(
                f"The model's density is zero or NaN where {self.names} start. Pass "
                "initial_params inside their supports, and mask missing data."
            )


def check_unmoved(fields: Collection[str], before: Sites, after: Sites) -> None:
    for name in fields:
        if not same_field(before[name], after[name]):
            raise ValueError(
                f"The field {name!r} depends on continuous latents at only some of their values, "
                "unseen at the start. Make the dependence smooth, or pass initial_params at which "
                "it shows."
            )


def root_of_covariance(precision: np.ndarray, widest: np.ndarray) -> np.ndarray:
    """R with R·Rᵀ = precision⁻¹, once that is made positive and no sd exceeds ``widest``."""
    bounded = made_positive(precision) + np.diag(widest**-2.0)
    scales = np.sqrt(np.diag(bounded))
    values, vectors = np.linalg.eigh(bounded / np.outer(scales, scales))
    return vectors / np.sqrt(values.clip(min=1e-10)) / scales[:, None]


def made_positive(curvature: np.ndarray) -> np.ndarray:
    """Symmetric, and with the signs of its eigenvalues dropped, whatever the latents' units."""
    symmetric = (curvature + curvature.T) / 2
    scales = np.sqrt(abs(symmetric).max(0))
    scales[scales == 0] = 1
    units = np.outer(scales, scales)
    values, vectors = np.linalg.eigh(symmetric / units)
    return (vectors * abs(values)) @ vectors.T * units
