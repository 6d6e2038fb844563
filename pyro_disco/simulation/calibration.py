"""Simulation-based calibration of any way of inferring (Talts et al. 2018)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pyro.params.param_store import ParamStoreDict
from pyro.primitives import get_param_store
from torch import Tensor

from pyro_disco.runtime.checks import as_tensor, check_count, check_finite
from pyro_disco.runtime.progress import progress_bar
from pyro_disco.simulation.ranks import Ranks, rank, rank_jointly
from pyro_disco.simulation.report import CalibrationReport, judge
from pyro_disco.simulation.simulator.simulations import (
    as_names,
    check_sites,
    latents_of,
    prepare,
    simulate,
)

_FEWEST_RUNS = 20
_FEWEST_DRAWS = 10


def check_calibration(
    model: Callable[..., object],
    infer: Callable[[dict[str, Tensor]], Any],
    observed: Sequence[str] | None = None,
    num_runs: int = 200,
    *,
    latents: Sequence[str] | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> CalibrationReport:
    """Simulate data from the prior, infer the latents from them, and see whether intervals hold.

    Each number is tested alone, and then all together, so the sites' draws must belong together
    row by row.

    :param model: a Pyro model. Any data that it is given are replaced by simulated ones.
    :param infer: maps {site: data} to {site: draws}, each (draw, *site), or to a finished MCMC.
        Each call starts from the parameter store as it is now.
    :param observed: the sites that are the data; by default those with ``obs=``.
    :param num_runs: 200 show a posterior that is 30% too narrow, or off by half its sd.
    :param latents: the sites to judge; by default each latent that ``infer`` returns.
    :param args: for the model.
    :param kwargs: for the model.

    >>> import pyro, pyro.distributions as dist
    >>> def model():
    ...     loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
    ...     pyro.sample("x", dist.Normal(loc, 1.0))
    >>> def infer(data):  # the true sd is 0.71
    ...     return {"loc": dist.Normal(data["x"] / 2, 0.3).sample((100,))}
    >>> check_calibration(model, infer, ["x"]).verdicts
    {'loc': 'too narrow'}
    """
    if not callable(infer):
        raise TypeError(
            f"infer is a {type(infer).__name__}. Pass a function of the data, as in "
            "lambda data: posterior.sample(data, 200)."
        )
    check_count("num_runs", num_runs, _FEWEST_RUNS)
    asked = as_names("latents", latents)
    simulator, example = prepare(model, tuple(args), kwargs or {}, as_names("observed", observed))
    check_sites("latents", asked or [], example)
    simulations = simulate(simulator, example, asked or latents_of(simulator, example), num_runs)
    if len(simulations) < _FEWEST_RUNS:
        raise ValueError(f"Only {len(simulations)} simulations did not fail. Raise num_runs.")

    results: dict[str, list[Ranks]] = {}
    joint = []
    for run in progress_bar(range(len(simulations)), "Calibrating"):
        data = {name: values[run].clone() for name, values in simulations.data.items()}
        returned = _draws_of(infer, data)
        results = results or {name: [] for name in asked or _shared(simulations.latents, returned)}
        truths = {name: simulations.latents[name][run] for name in results}
        draws = {name: _like(truth, name, returned) for name, truth in truths.items()}
        _check_counts(draws)
        for name, ranks in results.items():
            ranks.append(rank(draws[name], truths[name]))
        joint.append(rank_jointly(draws, truths))
    stacked = {
        name: Ranks(*map(torch.stack, zip(*by_run, strict=True)))
        for name, by_run in results.items()
    }
    return judge(stacked, simulations.latents, torch.stack(joint))


def _check_counts(draws: dict[str, Tensor]) -> None:
    counts = {name: len(values) for name, values in draws.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"infer returned {counts} draws, which are no joint draws. Return as many of each "
            "site, or check one site at a time with latents=."
        )


def _draws_of(infer: Callable[[dict[str, Tensor]], Any], data: dict[str, Tensor]) -> Any:
    store = get_param_store()
    with store.scope(_copy_of(store)):
        draws = infer(data)
    draws = draws.get_samples() if hasattr(draws, "get_samples") else draws
    if not isinstance(draws, Mapping):
        raise TypeError(
            f"infer returned a {type(draws).__name__}. Return {{site: draws}} or a finished MCMC."
        )
    return draws


def _copy_of(store: ParamStoreDict) -> Any:
    state = store.get_state()
    state["params"] = {
        name: value.detach().clone().requires_grad_() for name, value in state["params"].items()
    }
    return state


def _shared(latents: Mapping[str, Tensor], draws: Mapping[str, Any]) -> list[str]:
    if names := [name for name in latents if name in draws]:
        return names
    raise ValueError(
        f"infer returned {list(draws)}, but the model's latents are {list(latents)}. Use "
        "those names."
    )


def _like(truth: Tensor, name: str, draws: Mapping[str, Any]) -> Tensor:
    """Without the axes of size 1 that Predictive pads with."""
    if name not in draws:
        raise ValueError(f"infer returned no draws of {name!r}. Add them, or set latents=.")
    what = f"infer's draws of {name!r}"
    values = as_tensor(what, draws[name]).detach().cpu()
    if (
        values.dim() == 0
        or len(values) < _FEWEST_DRAWS
        or values[0].squeeze().shape != truth.squeeze().shape
    ):
        raise ValueError(
            f"{what} have shape {tuple(values.shape)}. Return at least {_FEWEST_DRAWS} draws of "
            f"shape {tuple(truth.shape)} along one leading axis, with the chains joined."
        )
    check_finite(what, values, "Find what broke in the inference.")
    return values.reshape(len(values), *truth.shape)
