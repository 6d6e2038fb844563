"""Run the model of a finished inference again, at its draws."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import SVI
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_disco.diagnostics.draws import Arrays, Draws, is_labels
from pyro_disco.fields.graph import FactorGraph
from pyro_disco.implicit.observations import layers_of
from pyro_disco.implicit.scopes import AsDensity, Memo
from pyro_disco.mcmc.model.missing import JoinsObsMask
from pyro_disco.pyro_internals import model_arguments
from pyro_disco.runtime.independent import IndependentDraws
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.progress import progress_bar

Values = dict[str, Tensor]


@dataclass(frozen=True)
class Replay:
    model: Callable[..., object]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    draws: Draws
    examples: Values  # with each latent's type and device, where those are known
    memo: Memo = field(default_factory=Memo)

    def values(self, chain: int, draw: int) -> Values:
        values = {}
        for name, draws in self.draws.sites.items():
            dtype = torch.long if is_labels(draws) and draws.dtype != bool else None
            like = self.examples.get(name)
            if like is not None and like.is_floating_point():  # as Bernoulli's labels are
                dtype = like.dtype
            device = None if like is None else like.device
            values[name] = torch.tensor(draws[chain, draw], dtype=dtype, device=device)
        return values

    def sites(self, values: Values) -> dict[str, Any]:
        """Pyro's sample sites. A latent that has no draws is left unobserved.

        An observed field with gaps is among the draws. Its data get a site of their own.
        """
        gaps = _NotesGaps(values)
        with in_private(), AsDensity(self.memo):
            traced = poutine.trace(poutine.condition(gaps(JoinsObsMask()(self.model)), values))
            nodes = traced.get_trace(*self.args, **self.kwargs).nodes
        sites: dict[str, Any] = {name: site for name, site in nodes.items() if _is_variable(site)}
        for name, given in gaps.given.items():
            data = {"name": f"{name}_observed", "value": given, "completed": values[name]}
            sites[f"{name}_observed"] = sites[name] | data
        return sites

    def at_each_draw(self, read: Callable[[Values], Arrays], title: str) -> Arrays:
        """What ``read`` gives, as (chain, draw, ...)."""
        shape = self.draws.shape
        results: Arrays = {}
        for chain, draw in progress_bar(list(np.ndindex(shape)), title, delay=1):
            found = read(self.values(chain, draw))
            if not results:
                num_bytes = int(np.prod(shape)) * sum(array.nbytes for array in found.values())
                check_fits(num_bytes, title, "Keep fewer draws.")
                results = {
                    name: np.empty(shape + array.shape, array.dtype)
                    for name, array in found.items()
                }
            for name, array in results.items():
                array[chain, draw] = found[name]
        return results


class _NotesGaps(Messenger):
    def __init__(self, values: Values) -> None:
        super().__init__()
        self._values = values
        self.given: Values = {}

    def _pyro_sample(self, msg: Any) -> None:
        is_field = isinstance(layers_of(msg["fn"])[-1], FactorGraph)
        if is_field and msg["is_observed"] and msg["name"] in self._values:
            self.given[msg["name"]] = torch.as_tensor(msg["value"])


@contextmanager
def in_private() -> Iterator[None]:
    with (
        poutine.block(),
        torch.no_grad(),
        torch.random.fork_rng([]),
        pyro.validation_enabled(False),
    ):
        yield


def replay_of(
    source: Any, draws: Draws, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Replay | None:
    """None if no model is known."""
    examples = {}
    if hasattr(source, "kernel"):
        model = model or getattr(source.kernel, "model", None)
        if not args and not kwargs:
            args, kwargs = model_arguments(source)
        with torch.random.fork_rng([]):
            source = source.get_samples(1)
    if isinstance(source, Mapping):
        examples = {name: value for name, value in source.items() if isinstance(value, Tensor)}
    return (
        None if model is None or not draws.sites else Replay(model, args, kwargs, draws, examples)
    )


def draw_from_guide(
    source: Any, count: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> IndependentDraws:
    guide = source.guide if isinstance(source, SVI) else source
    if getattr(guide, "prototype_trace", ()) is None:
        raise ValueError("source is a guide that has never run. Fit it with SVI first.")
    draws = []
    with poutine.block(), torch.no_grad():
        for _ in range(count):
            nodes = poutine.trace(guide).get_trace(*args, **kwargs).nodes
            draws.append({name: site["value"] for name, site in nodes.items() if _is_drawn(site)})
    return IndependentDraws(
        {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}
    )


def _is_variable(site: Any) -> bool:
    if site["type"] != "sample":
        return False
    return not site_is_subsample(site) and not site["infer"].get("is_auxiliary")


def _is_drawn(site: Any) -> bool:
    if (
        site["type"] == "sample"
        and site_is_subsample(site)
        and len(site["value"]) < site["fn"].size
    ):
        raise ValueError(
            f"The guide subsamples the plate {site['name']!r}. Pass args under which it sees all "
            "the data."
        )
    return _is_variable(site) and not site["is_observed"]
