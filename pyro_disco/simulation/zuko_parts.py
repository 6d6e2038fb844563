"""Importing zuko turns off the checks of every distribution's arguments. This puts them back."""

import pyro.distributions

with pyro.distributions.validation_enabled(pyro.distributions.is_validation_enabled()):
    from zuko.flows import GeneralCouplingTransform, MaskedAutoregressiveTransform
    from zuko.nn import MaskedMLP
    from zuko.transforms import MonotonicRQSTransform

__all__ = [
    "GeneralCouplingTransform",
    "MaskedAutoregressiveTransform",
    "MaskedMLP",
    "MonotonicRQSTransform",
]
