"""Hand draws to ArviZ, in the container of whichever version is installed."""

from typing import Any

import numpy as np

from pyro_disco.diagnostics.draws import read_draws


def to_arviz(source: Any) -> Any:
    """The draws as ArviZ's ``InferenceData`` (0.23) or ``DataTree`` (1.x).

    A field kernel's energy and temperature go into ``sample_stats`` and ``warmup_sample_stats``.

    :param source: a finished MCMC, an ArviZ object, or {name: array of shape (chain, draw, ...)}.
    """
    import arviz

    if hasattr(source, "posterior"):
        return source
    draws = read_draws(source)
    sites = {
        name: values.astype(np.int64) if values.dtype == np.uint8 else values for name, values in draws.sites.items()
    }
    groups = {"posterior": sites, "sample_stats": draws.stats, "warmup_sample_stats": draws.warmup_stats}
    groups = {name: arrays for name, arrays in groups.items() if arrays}
    # 0.23 accepts the call of 1.x and silently builds nonsense, so go by the version.
    if arviz.__version__.startswith("0."):
        data = arviz.from_dict(**groups, save_warmup=True)
    else:
        data = arviz.from_dict(groups, save_warmup=True)
    data.posterior.attrs["draws_are_posterior"] = int(draws.is_posterior)
    return data
