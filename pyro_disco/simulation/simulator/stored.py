"""Read simulations that the user has stored, and check them against the model's prior."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from scipy.stats import ks_2samp
from torch import Tensor

from pyro_disco.runtime.precision import as_exact_tensor
from pyro_disco.simulation.simulator.batching import Batcher
from pyro_disco.simulation.simulator.drawing import Rows, joined
from pyro_disco.simulation.simulator.runs import Simulator, Site
from pyro_disco.simulation.simulator.seeds import GeneratorWatch

_PRIOR_DRAWS = 2000
_FALSE_ALARMS = 1e-5
_SINGLE_RUNS_AT_ONCE = 500


def read_rows(simulations: Any) -> Rows:
    if not isinstance(simulations, Mapping):
        raise TypeError(
            f"simulations is a {type(simulations).__name__}. Pass {{site: a row for each}}."
        )
    rows: Rows = {}
    for name, values in simulations.items():
        what = f"simulations[{name!r}]"
        if isinstance(values, list | tuple) and values:
            rows |= joined(
                [{name: as_exact_tensor(what, row).detach().cpu()[None]} for row in values]
            )
        else:
            rows[name] = torch.atleast_1d(as_exact_tensor(what, values).detach().cpu())
    lengths = {name: len(values) for name, values in rows.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"simulations needs a row for each run at every site, but has {lengths}.")
    return rows


def as_the_prior_has_them(
    rows: Rows, prior: Simulator, example: dict[str, Site], latents: list[str]
) -> Rows:
    """With the latents in their sites' shapes and types."""
    parts = prior_draws(prior, example, latents)
    drawn = next(parts)
    while len(drawn[latents[0]]) < _PRIOR_DRAWS:
        drawn = joined([drawn, next(parts)])
    rows = dict(rows)
    for name in latents:
        like, values = example[name].value, rows[name]
        if not isinstance(values, Tensor) or values[0].squeeze().shape != like.squeeze().shape:
            raise ValueError(
                f"Each row of simulations[{name!r}] needs the site's shape, {tuple(like.shape)}."
            )
        _check_follows(name, values, drawn[name], len(latents))
        rows[name] = values.reshape(-1, *like.shape).to(like.dtype)
    return rows


def prior_draws(prior: Simulator, example: dict[str, Site], names: list[str]) -> Iterator[Rows]:
    """Without end. ``example`` is a run of ``prior``, which stops before the simulator."""
    batcher = Batcher(prior, example, _PRIOR_DRAWS)
    is_batched = batcher.size > 1 and batcher.works(GeneratorWatch())
    while True:
        if is_batched:
            yield {name: values.cpu() for name, values in batcher.draw(names).items()}
        else:
            runs = [prior.run() for _ in range(_SINGLE_RUNS_AT_ONCE)]
            yield joined([{name: run[name].value[None].cpu() for name in names} for run in runs])


def _check_follows(name: str, values: Tensor, drawn: Tensor, num_sites: int) -> None:
    """The network learns the posterior under whatever the latents were drawn from."""
    ours, theirs = (part.reshape(len(part), -1).float().numpy() for part in (values, drawn))
    chances = ks_2samp(ours, theirs, nan_policy="omit", method="asymp").pvalue
    if np.nanmin(chances, initial=1) < _FALSE_ALARMS / (ours.shape[1] * num_sites):
        raise ValueError(
            f"simulations[{name!r}] are no draws from that site's prior, so the posterior would be "
            "that of another prior. Give the model the prior that they came from, and keep failed "
            "runs in, with NaN as their data."
        )
