"""The ELBO with energy scores for implicit likelihoods."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pyro import poutine
from pyro.infer.autoguide import AutoGuide, AutoGuideList
from pyro.poutine import Trace
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from pyro_disco.implicit.density import Scored
from pyro_disco.implicit.handler import SAMPLES_FOR_SVI, ScoreHandler, ScoreOptions
from pyro_disco.implicit.observations import is_simulated
from pyro_disco.pyro_internals import ELBOWithOwnTraces, TracePairs, set_model_of, with_model
from pyro_disco.runtime.checks import warn
from pyro_disco.scoring.losses import EUCLIDEAN, Loss


class EnergyScoreELBO(ELBOWithOwnTraces):
    """``Trace_ELBO`` of the :func:`scored` model, whose options it takes.

    :param num_samples: K, the draws that each datum is scored on.
    :param dissimilarity: Δ, one of :mod:`pyro_disco.dissimilarities`, or a function of two
        tensors (…, *event) that returns (…).
    :param gamma: γ, the weight of the draws' diversity. The score is proper at 0.5.
    :param weight: w. ``"auto"`` is D / (β·mean score) at each site, with D the event size, which
        makes the posterior independent of the data's scale. It is 1 for other losses than
        ``Euclidean``.
    :param fixed_noise: score on the same noise in every call, for a validation loss that does not
        jitter.
    :param options: those of ``Trace_ELBO``.
    """

    def __init__(
        self,
        num_samples: int = SAMPLES_FOR_SVI,
        dissimilarity: Loss = EUCLIDEAN,
        gamma: float = 0.5,
        weight: float | str = "auto",
        *,
        fixed_noise: bool = False,
        **options: object,
    ) -> None:
        super().__init__(**options)
        score_options = ScoreOptions(num_samples, dissimilarity, gamma, weight, fixed_noise)
        self._handler = ScoreHandler(score_options)
        self._must_check_weights = False
        self._has_stepped = False

    def loss_and_grads(
        self,
        model: Callable[..., object],
        guide: Callable[..., object],
        *args: object,
        **kwargs: object,
    ) -> float:
        """Return the loss, and add its gradients to the parameters. ``SVI.step`` calls this.

        :param model: the plain model, or one that is scored with the same options.
        :param guide: its guide, which takes the same arguments.
        :param args: for both.
        :param kwargs: for both.
        """
        self._must_check_weights = not self._has_stepped
        self._has_stepped = True
        return super().loss_and_grads(model, guide, *args, **kwargs)

    def _own_traces(self, run: Callable[[Any], TracePairs], model: Any, guide: Any) -> TracePairs:
        _show_the_simulator(guide)
        traces = run(self._handler(model))
        while True:
            with self._scoring_inside(poutine.unwrap(guide)):
                model_trace, guide_trace = next(traces, (None, None))
            if model_trace is None or guide_trace is None:
                return
            _check_stages(model_trace, guide_trace)
            if self._must_check_weights:
                self._must_check_weights = False
                _check_weights(model_trace, guide_trace)
            yield model_trace, guide_trace

    @contextmanager
    def _scoring_inside(self, guide: Any) -> Iterator[None]:
        """Pyro runs a messenger guide's own copy of the model, not the one that it is handed."""
        if not isinstance(guide, GuideMessenger):
            yield
            return
        with with_model(guide, self._handler(guide.model)):
            yield
        if names := self._handler.stage_names:
            raise ValueError(
                f"The guide would later sample the implicit sites {names}. Build it on "
                "scored(model)."
            )


class _SimulatorPreview(Messenger):
    """Shows an automatic guide the weights that generators sample, and hides the stages."""

    def _pyro_sample(self, msg: Any) -> None:
        if is_simulated(msg):
            value = msg["fn"].sample()
            if not msg["is_observed"]:
                msg["value"] = value
                msg["done"] = True
                msg["stop"] = True


def _show_the_simulator(guide: Any) -> None:
    """An automatic guide traces its own copy of the model, behind a block that we cannot pass."""
    if isinstance(guide, AutoGuide) and guide.prototype_trace is None and guide.model is not None:
        set_model_of(guide, _SimulatorPreview()(guide.model))
        for part in guide if isinstance(guide, AutoGuideList) else ():
            _show_the_simulator(part)


def _check_stages(model_trace: Trace, guide_trace: Trace) -> None:
    for name, _ in guide_trace.iter_stochastic_nodes():
        if name in model_trace and (model_trace.nodes[name].get("infer") or {}).get("_simulated"):
            raise ValueError(
                f"The guide samples {name!r}, an implicit site without a density. Leave it out, or "
                "build an automatic guide on scored(model)."
            )


def _check_weights(model_trace: Trace, guide_trace: Trace) -> None:
    """SVI steps only what is in the parameter store, where an older net may hold the names."""
    sites: list[Any] = [*model_trace.nodes.values(), *guide_trace.nodes.values()]
    registered = _leaves([site["value"] for site in sites if site["type"] == "param"])
    used = _leaves([site["fn"].log_density for site in sites if isinstance(site.get("fn"), Scored)])
    if count := sum(isinstance(leaf, nn.Parameter) for leaf in used - registered):
        warn(
            f"SVI will not train {count} weight tensors that the score depends on. Call "
            "pyro.module(name, net) with a name for each net, and pyro.clear_param_store() after "
            "making a net anew. If they are meant to stay fixed, call "
            ".requires_grad_(False).eval()."
        )


def _leaves(tensors: list[Any]) -> set[Tensor]:
    """The tensors in which the gradients of these would end."""
    tensors = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
    leaves = {t for t in tensors if t.is_leaf}
    pending = [t.grad_fn for t in tensors]
    visited = {None}
    while pending:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(node.variable)
    return leaves
