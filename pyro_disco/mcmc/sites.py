"""Find the latent field in a Pyro model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch.distributions import Independent

from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.pseudolikelihood import Pseudolikelihood


class FieldSite(NamedTuple):
    name: str
    graph: FactorGraph


def find_field(model: Callable[..., Any], args: Any, kwargs: Any) -> FieldSite:
    finder = _FieldFinder()
    with poutine.block(), torch.no_grad(), finder:
        model(*args, **kwargs)
    if finder.field is None:
        raise ValueError(
            'model has no latent field. Give it an unobserved site such as pyro.sample("y", FactorGraph(...)), '
            "or use NUTS for continuous models."
        )
    if finder.unsupported:
        raise NotImplementedError(
            f"model has the sites {finder.unsupported} beside the field {finder.field.name!r}. The kernel takes "
            "one latent field and no likelihood after it: add the evidence to the field's unaries, and fix "
            "other latents with poutine.condition."
        )
    return finder.field


class _FieldFinder(Messenger):
    def __init__(self) -> None:
        self.field: FieldSite | None = None
        self.unsupported: list[str] = []

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg) or msg["infer"].get("_deterministic"):
            return
        graph = None if msg["is_observed"] else _graph_at(msg)
        if graph is not None:
            # Every label occurs, so that sites which only some labels bring about are seen too.
            labels = torch.arange(graph.shape().numel(), device=graph._unary.device) % graph.num_labels
            msg["value"] = (graph.num_labels - 1 - labels).reshape(graph.shape())
        if graph is not None and self.field is None:
            self.field = FieldSite(msg["name"], graph)
        elif self.field is not None or not msg["is_observed"]:
            self.unsupported.append(msg["name"])


def _graph_at(msg: Any) -> FactorGraph | None:
    distribution, masked = msg["fn"], msg["mask"] is not None
    while isinstance(distribution, Independent | ExpandedDistribution | MaskedDistribution):
        masked = masked or isinstance(distribution, MaskedDistribution)
        distribution = distribution.base_dist
    if isinstance(distribution, Pseudolikelihood):
        distribution = distribution.graph
    if not isinstance(distribution, FactorGraph):
        return None
    if masked:
        raise ValueError(
            f"The field {msg['name']!r} is masked, which cannot hide single pixels. Hold known labels with "
            "graph.clamp(given) instead."
        )
    if (torch.as_tensor(msg["scale"]) != 1).any():
        raise ValueError(f"The field {msg['name']!r} is scaled or subsampled. Remove that, or scale its energies.")
    return distribution.expand(msg["fn"].shape()[: -distribution.event_dim])
