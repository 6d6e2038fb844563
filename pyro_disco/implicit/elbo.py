"""The ELBO with energy scores for implicit likelihoods."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pyro import poutine
from pyro.infer.autoguide import AutoGuide, AutoGuideList
from pyro.poutine import Trace
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.messenger import Messenger

from pyro_disco.implicit.handler import ScoredModel, ScoreHandler, run_under
from pyro_disco.implicit.observations import is_simulated
from pyro_disco.implicit.options import ScoreOptions
from pyro_disco.implicit.training import check_weights_are_registered
from pyro_disco.pyro_internals import ELBOWithOwnTraces, TracePairs, set_model_of, with_model
from pyro_disco.scoring.losses import EUCLIDEAN, Loss


class EnergyScoreELBO(ELBOWithOwnTraces):
    """``Trace_ELBO`` of the :func:`scored` model, whose options it takes.

    :param num_samples: K, the draws that each datum is scored on. By default 8, and at least 32
        where the automatic weight meets latents.
    :param dissimilarity: Δ, one of :mod:`pyro_disco.dissimilarities`, or a function of two
        tensors (…, *event) that returns (…).
    :param gamma: γ, the weight of the draws' diversity. The score is proper at 0.5.
    :param weight: w. ``"auto"`` scales the score so that the latents' posterior is calibrated, and
        refuses where it cannot.
    :param fixed_noise: score on the same noise in every call, for a validation loss that does not
        jitter.
    :param options: those of ``Trace_ELBO``.
    """

    def __init__(
        self,
        num_samples: int | None = None,
        dissimilarity: Loss = EUCLIDEAN,
        gamma: float = 0.5,
        weight: float | str = "auto",
        *,
        fixed_noise: bool = False,
        **options: object,
    ) -> None:
        super().__init__(**options)
        score_options = ScoreOptions(
            num_samples, dissimilarity, gamma, weight, fixed_noise, is_for_elbo=True
        )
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
        try:
            loss = super().loss_and_grads(model, guide, *args, **kwargs)
        finally:
            self._must_check_weights = False
        self._has_stepped = True  # not after a refusal, which a second try must meet again
        return loss

    def _own_traces(self, run: Callable[[Any], TracePairs], model: Any, guide: Any) -> TracePairs:
        _show_the_simulator(guide)
        traces = run(ScoredModel(run_under, self._handler, model))
        while True:
            with self._scoring_inside(poutine.unwrap(guide)):
                model_trace, guide_trace = next(traces, (None, None))
            if model_trace is None or guide_trace is None:
                return
            _check_stages(model_trace, guide_trace)
            if self._must_check_weights:
                self._must_check_weights = False
                check_weights_are_registered(model_trace, guide_trace)
            yield model_trace, guide_trace

    @contextmanager
    def _scoring_inside(self, guide: Any) -> Iterator[None]:
        """Pyro runs a messenger guide's own copy of the model, not the one that it is handed."""
        if not isinstance(guide, GuideMessenger):
            yield
            return
        with with_model(guide, ScoredModel(run_under, self._handler, guide.model)):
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
