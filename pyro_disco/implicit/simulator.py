"""The effect handler that runs a simulator K times at once."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pyro.distributions import Delta
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import get_plates
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_disco.implicit.density import Scored
from pyro_disco.implicit.observations import is_simulated, plate_shape
from pyro_disco.implicit.stages import Stages
from pyro_disco.pyro_internals import is_deterministic, mark_deterministic, split_by_obs_mask


class SimulatorHandler(Messenger, ABC):
    """Draws the unobserved implicit sites K times. A subclass sees to the observed ones."""

    _stages: Stages

    @abstractmethod
    def _count(self, event_size: int) -> int:
        """K, for a site that follows no stage."""

    @abstractmethod
    def _observe(self, msg: Any) -> None: ...

    def __enter__(self) -> Any:
        self._values: dict[str, Tensor] = {}  # of the sites that this run has drawn or scored
        self._stages = Stages(0)
        return super().__enter__()

    def __exit__(self, exc_type: Any, error: Any, traceback: Any) -> None:
        super().__exit__(exc_type, error, traceback)
        if isinstance(error, RuntimeError | IndexError) and self._stages.names:
            error.add_note(
                f"The values of {self._stages.names} carry {self._stages.num_samples} draws on "
                "extra leading axes. Count their axes from the right, as in z[..., group] and "
                "z.sum(-1)."
            )
        self._values = {}

    def _pyro_sample(self, msg: Any) -> None:
        if isinstance(msg["fn"], Scored) or site_is_subsample(msg) or is_deterministic(msg):
            return
        if not is_simulated(msg):
            self._check_ordinary(msg)
            return
        if not self._stages.names:
            self._stages.num_samples = self._count(msg["fn"].event_shape.numel())
        if msg["is_observed"]:
            self._observe(msg)
        else:
            self._draw_stage(msg)

    def _check_ordinary(self, msg: Any) -> None:
        batch_shape = getattr(msg["fn"], "batch_shape", ())
        if self._stages.reach(batch_shape, plate_shape(get_plates())):
            kind = "unscored likelihood" if msg["is_observed"] else "latent variable"
            raise ValueError(
                f"The {kind} {msg['name']!r} depends on an unobserved implicit site "
                f"{self._stages.names}, "
                'which has no density. Make it part of the simulator, with infer={"score": True}; '
                "or make that site a latent, with reparameterized(model)."
            )

    def _draw_stage(self, msg: Any) -> None:
        name = msg["name"]
        plates = plate_shape(get_plates())
        whole, observed_part = split_by_obs_mask(name) or (None, None)
        if observed_part in self._values:
            raise ValueError(
                f"obs_mask cannot impute at the implicit site {whole!r}. Hide the missing "
                "data with poutine.mask, and draw them afterwards with Predictive."
            )
        with self._noise_of(name):
            value = self._stages.add(name, msg["fn"], plates)
        # From here on it looks like pyro.deterministic, which guides and kernels pass over.
        point_mass = Delta(value, event_dim=value.dim(), validate_args=False)
        msg["fn"] = point_mass.expand(plates).mask(False)
        msg["infer"] = {"_simulated": True}
        mark_deterministic(msg)
        msg["value"] = self._values.setdefault(name, value)
        msg["is_observed"] = True
        msg["done"] = True

    def _draw(self, msg: Any) -> Tensor:
        """(K, *batch, *event)."""
        with self._noise_of(msg["name"]):
            return self._stages.draw(msg["name"], msg["fn"], plate_shape(get_plates()))

    def _noise_of(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()
