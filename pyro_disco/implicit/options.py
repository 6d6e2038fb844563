"""The options of a scored model, and the numbers of draws that follow from them."""

from dataclasses import dataclass

from pyro_disco.dissimilarities import Euclidean
from pyro_disco.runtime.checks import check_count, check_positive
from pyro_disco.scoring.losses import Loss, check_loss
from pyro_disco.scoring.score import check_gamma

SAMPLES_FOR_SVI = 8
SAMPLES_FOR_MCMC = 64
LARGEST_SCALED_EVENT = 32
_LEAST_SCALED_SAMPLES = 16
_HIGHEST_ORDER = 32


@dataclass(frozen=True)
class ScoreOptions:
    num_samples: int | None
    dissimilarity: Loss
    gamma: float
    weight: float | str
    fixed_noise: bool | None
    is_for_elbo: bool = False  # whose fixed noise is for a validation loss, and not for MCMC

    def __post_init__(self) -> None:
        count = 2 if self.num_samples is None else check_count("num_samples", self.num_samples)
        check_gamma(self.gamma, count)
        check_loss(self.dissimilarity)
        if self.weight != "auto":
            check_positive('weight, unless "auto",', self.weight)

    @property
    def is_automatic(self) -> bool:
        return self.weight == "auto" and isinstance(self.dissimilarity, Euclidean)

    def count(self, event_size: int, has_latents: bool, is_fixed: bool) -> int:
        """K. The errors of fixed noise do not average out, so it takes more draws."""
        if self.num_samples is not None:
            return self.num_samples
        scaled = max(128, 24 * event_size) if is_fixed else max(32, 3 * event_size)
        if has_latents and self.is_automatic and self.can_scale(scaled, event_size):
            return scaled
        return SAMPLES_FOR_MCMC if is_fixed and not self.is_for_elbo else SAMPLES_FOR_SVI

    def can_scale(self, count: int, event_size: int) -> bool:
        """Whether the automatic weight can scale each datum's score."""
        is_plain = getattr(self.dissimilarity, "beta", None) == 1 and self.gamma == 0.5
        has_enough = count >= max(_LEAST_SCALED_SAMPLES, 3 * event_size)
        return is_plain and has_enough and event_size <= LARGEST_SCALED_EVENT


def order_of_spacings(count: int, is_fixed: bool) -> int:
    """A higher one follows the density more closely, and leaves more of the draws' noise."""
    order = count // 8 if is_fixed else count // 2
    return min(order, _HIGHEST_ORDER)
