"""The ELBO with energy scores for implicit likelihoods."""

from typing import Any

from pyro.infer import Trace_ELBO

from pyro_disco.implicit.handler import ScoreHandler
from pyro_disco.scoring.losses import EUCLIDEAN, Loss


class EnergyScoreELBO(Trace_ELBO):
    """``Trace_ELBO`` in which each observed :class:`Implicit` site has the log density −w·(energy score).

    :param num_samples: K, the draws that each datum is scored on.
    :param weight: w. ``"auto"`` is D / (β·mean score), with D the event size and a running mean for each
        site, which makes the fit independent of the data's scale. It is 1 for other losses than Euclidean.
    :param options: those of ``Trace_ELBO``.
    """

    def __init__(
        self,
        num_samples: int = 8,
        dissimilarity: Loss = EUCLIDEAN,
        gamma: float = 0.5,
        weight: float | str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._handler = ScoreHandler(num_samples, dissimilarity, gamma, weight)

    def _get_trace(self, model: Any, guide: Any, args: Any, kwargs: Any) -> Any:
        return super()._get_trace(self._handler(model), guide, args, kwargs)
