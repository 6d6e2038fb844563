"""Recover the log density of each draw from a finished run of Pyro's own kernels."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import HMC

from pyro_disco.diagnostics.draws import Draws


def with_log_density(source: Any, draws: Draws) -> Draws:
    """As Stan's, it is that of the unconstrained values, which the kernel moves."""
    kernel: Any = getattr(source, "kernel", None)
    transforms = getattr(source, "transforms", None) or {}
    is_whole = transforms.keys() <= draws.sites.keys()  # save_params may have dropped some
    if getattr(kernel, "potential_fn", None) is None or "lp" in draws.stats or not is_whole:
        return draws

    samples = source.get_samples()
    values = []
    num_free = 0
    with pyro.poutine.block(), pyro.validation_enabled(False), torch.no_grad():
        for index in range(int(np.prod(draws.shape))):
            draw = {name: column[index] for name, column in samples.items()}
            free = draw | {name: to_free(draw[name]) for name, to_free in transforms.items()}
            values.append(-float(kernel.potential_fn(free)))
            num_free = sum(value.numel() for value in free.values())
    stats = draws.stats | {"lp": np.reshape(values, draws.shape)}
    return replace(draws, stats=stats, num_momenta=num_free if isinstance(kernel, HMC) else 0)
