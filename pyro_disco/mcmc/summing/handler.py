"""The effect handler that sums latent fields out."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyro
import torch
from pyro.ops.integrator import register_exception_handler
from pyro.poutine.messenger import Messenger
from pyro.poutine.plate_messenger import PlateMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_disco.fields.graph import FactorGraph
from pyro_disco.fields.pseudolikelihood import Pseudolikelihood
from pyro_disco.implicit.observations import layers_of
from pyro_disco.implicit.scopes import is_used_as_a_density
from pyro_disco.mcmc.model.bound import BoundModel, Model
from pyro_disco.mcmc.model.sites import Values
from pyro_disco.mcmc.summing.field import SummedField, Unavailable
from pyro_disco.pyro_internals import (
    active_handlers,
    enumeration_dim,
    is_deterministic,
    is_particle_plate,
)
from pyro_disco.runtime.workers import SentToWorkers

_EXTREME = 1e5
_SITE = "marginalized"
_AUXILIARY: Any = {"is_auxiliary": True}


def marginalized(model: Model) -> Callable[..., None]:
    """The model with its latent :class:`FactorGraph` sites summed out, for SVI and NUTS.

    Within the exact budget, its density is exact. Past it, chains that persist from step to step
    give SVI its gradient, and NUTS is refused. Each term of the likelihood must follow one
    pixel. The result returns nothing, as it has no labels: use the model itself to
    predict.

    :param model: a Pyro model, with any ``poutine.condition`` or :func:`scored` already applied.

    >>> import pyro.distributions as dist
    >>> from pyro import poutine
    >>> def model(x):
    ...     z = pyro.sample("z", FactorGraph.potts(1.0, logits=torch.zeros(1, 1, 2)))
    ...     pyro.sample("x", dist.Bernoulli(0.2 + 0.4 * z).to_event(2), obs=x)
    >>> poutine.trace(marginalized(model)).get_trace(torch.ones(1, 1)).log_prob_sum().exp()
    tensor(0.4000)
    """
    if isinstance(model, torch.distributions.Distribution) or not callable(model):
        raise TypeError("model must be a Pyro model: a function that calls pyro.sample.")
    return _Marginalized(model)


class _Marginalized(SentToWorkers):
    """Runs the model once for the outer handlers, then in private to find the likelihood."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._has_been_a_density = False
        self._fields: dict[str, SummedField] = {}
        self._rng = np.random.default_rng(0)  # for labels on which no result depends

    def __call__(self, *args: object, **kwargs: object) -> None:
        particles = _particle_plate()
        hider = _Hider(particles, self._rng)
        try:
            with hider:
                self.model(*args, **kwargs)
            if hider.labels:
                self._add_sums(hider, particles, args, kwargs)
        except ValueError as error:
            # At the start, such a value is the user's, and so is the error.
            if self._has_been_a_density and any(map(_is_extreme, hider.latents.values())):
                register_exception_handler("pyro_disco", _is_overflow, warn_on_overwrite=False)
                raise _OverflowError(str(error)) from error
            raise
        self._has_been_a_density = is_used_as_a_density()

    def _add_sums(
        self, hider: "_Hider", particles: PlateMessenger | None, args: Any, kwargs: Any
    ) -> None:
        replay = _Replay(self.model, hider, particles)
        model = BoundModel(replay, args, kwargs, sees_outer_parameters=True)
        values = hider.latents | hider.labels
        fields = [self._fields.setdefault(name, SummedField(name)) for name in hider.labels]
        for field in fields:
            field.probe(model, values, hider.data)
        for name, (value, event_dim) in hider.deterministic.items():
            if name not in replay.follow_labels:
                pyro.deterministic(name, value, event_dim)

        num_particles = particles.size if particles else 1
        total = _unowned_terms(fields, hider, num_particles)
        for field in fields:
            by_graph = field.log_evidence(hider.data, hider.scales[field.name])
            if by_graph is None:
                pyro.sample(_SITE, Unavailable(field.name), obs=torch.empty(0), infer=_AUXILIARY)
                return
            total = total + by_graph.reshape(num_particles, -1).sum(1)
        shape = _shape_of(particles)
        pyro.factor(_SITE, fields[0].graph._beside_unaries(total.reshape(shape)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fields": {}}


class _OverflowError(ValueError):
    """A step of NUTS has gone so far that the model fails. Pyro is to count a divergence."""


def _is_overflow(error: Exception) -> bool:
    return isinstance(error, _OverflowError)


def _is_extreme(value: Tensor) -> bool:
    size = value.detach().abs()
    return not bool(((size > 1 / _EXTREME) & (size < _EXTREME)).all())


def _particle_plate() -> PlateMessenger | None:
    plates = [handler for handler in active_handlers() if isinstance(handler, PlateMessenger)]
    if len(plates) > 1 or not all(map(is_particle_plate, plates)):
        raise ValueError(
            f"marginalized(model) is called inside the plate {plates[-1].name!r}. Open that plate "
            "inside the model."
        )
    return plates[0] if plates else None


def _shape_of(particles: PlateMessenger | None) -> tuple[int, ...]:
    if particles is None or particles.dim is None:
        return ()
    return (particles.size, *[1] * (-particles.dim - 1))


def _unowned_terms(fields: list[SummedField], hider: "_Hider", num_particles: int) -> Tensor:
    """(particle,): what the hidden sites add that follows no label."""
    for name in fields[0].site_names:
        followed = [field.name for field in fields if field.owns(name).any()]
        if followed and name not in hider.data:
            raise ValueError(
                f"The site {name!r} depends on the labels of {followed[0]!r}, but has no data of "
                "its own. Pass obs=, or condition inside marginalized(). To predict it, use the "
                "model itself; to infer it, use Gibbs."
            )
    total = torch.zeros(num_particles, dtype=torch.float64, device="cpu")
    for name in hider.data:
        num_owners = np.sum([field.owns(name) for field in fields], 0)
        if (num_owners > 1).any():
            raise ValueError(
                f"Site {name!r} depends on several fields at once, which cannot be summed out one "
                "by one. Put them in one FactorGraph, or use Gibbs."
            )
        terms = fields[0].mean_terms(name).masked_fill(torch.from_numpy(num_owners > 0), 0)
        total = total + terms.reshape(num_particles, -1).sum(1)
    return total


def _graph_of(msg: Any) -> FactorGraph | None:
    """If the site is a latent field."""
    inner = layers_of(msg["fn"])[-1]
    if msg["is_observed"] or not isinstance(inner, FactorGraph | Pseudolikelihood):
        return None
    if isinstance(inner, Pseudolikelihood):
        raise ValueError(
            f"The latent {msg['name']!r} is a pseudolikelihood, which cannot be summed. Use the "
            "graph itself."
        )
    return inner


class _Hider(Messenger):
    """Hides the fields, and the densities of the data after them. It notes what it saw."""

    def __init__(self, particles: PlateMessenger | None, rng: np.random.Generator) -> None:
        super().__init__()
        self._particle_shape = _shape_of(particles)
        self._rng = rng
        self.labels: Values = {}
        self.scales: dict[str, float] = {}
        self.latents: Values = {}
        self.subsamples: Values = {}
        self.data: Values = {}
        self.deterministic: dict[str, tuple[Tensor, int]] = {}
        self._open: set[str] = set()

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            return
        if graph := _graph_of(msg):
            self._hide_field(msg, graph)
        elif not msg["is_observed"]:
            self._open.add(name)
        elif self.labels and is_deterministic(msg):
            self.deterministic[name] = msg["value"], msg["fn"].event_dim
            msg["stop"] = True
        elif self.labels:
            self.data[name] = torch.as_tensor(msg["value"])
            msg["mask"] = False

    def _pyro_post_sample(self, msg: Any) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            self.subsamples[name] = msg["value"]
        elif name in self._open:
            if enumeration_dim(msg) is not None:
                raise ValueError(
                    f"The latent {name!r} is enumerated, which marginalized() cannot follow. Write "
                    "it as FactorGraph(logits=...), which needs no factors."
                )
            self.latents[name] = msg["value"]

    def _hide_field(self, msg: Any, graph: FactorGraph) -> None:
        if torch.as_tensor(msg["scale"]).numel() > 1:
            raise ValueError(
                f"The field {msg['name']!r} has a scale for each graph. Use one number for all."
            )
        self.scales[msg["name"]] = float(msg["scale"])
        batch_shape = np.broadcast_shapes(msg["fn"].batch_shape, self._particle_shape)
        shape = (*batch_shape, *msg["fn"].event_shape)
        counts = graph._label_counts.reshape(graph.event_shape)
        labels = torch.from_numpy(self._rng.integers(counts, size=shape))
        self.labels[msg["name"]] = msg["value"] = labels.to(graph._unary.device)
        msg["done"] = msg["stop"] = True


class _Replay(Messenger):
    """The model, on the subsamples and particles of the run that the outer handlers saw."""

    def __init__(self, model: Model, hider: _Hider, particles: PlateMessenger | None) -> None:
        super().__init__()
        self._model = model
        self._hider = hider
        self._particles = particles
        self.follow_labels: set[str] = set()  # of the deterministic sites

    def __call__(self, *args: object, **kwargs: object) -> None:  # type: ignore[override]
        with ExitStack() as handlers:
            if self._particles:  # it is still open outside, and holds its name and its axis
                handlers.enter_context(_Broadcast(_shape_of(self._particles)))
            handlers.enter_context(self)
            self._model(*args, **kwargs)

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            msg["value"] = self._hider.subsamples.get(name, msg["value"])
        elif name in self._hider.labels:
            msg["scale"] = 1.0  # the sum over the labels is scaled, not its terms
        elif name in self._hider.deterministic:
            seen, _ = self._hider.deterministic[name]
            if not torch.equal(msg["value"], seen):
                self.follow_labels.add(name)


class _Broadcast(Messenger):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._shape = shape

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            msg["fn"] = msg["fn"].expand(np.broadcast_shapes(msg["fn"].batch_shape, self._shape))
