"""What surrounds a draw: Pyro's handlers, and the state of the random numbers."""

import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.messenger import Messenger, block_messengers
from pyro.poutine.plate_messenger import PlateMessenger
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.trace_messenger import TraceMessenger
from pyro.poutine.util import site_is_subsample

from pyro_disco.pyro_internals import active_handlers, is_in_pyros_potential, is_particle_plate


def outside_data_plates() -> AbstractContextManager[object]:
    """A ``PyroSample`` weight that is read in here is one for all data, even in their plate."""
    return block_messengers(_is_per_datum)


def _is_per_datum(handler: Messenger) -> bool:
    if isinstance(handler, MaskMessenger):
        return isinstance(handler.mask, torch.Tensor)
    return isinstance(handler, PlateMessenger) and not is_particle_plate(handler)


class Memo(dict):
    """Results that hold for one inference. They do not travel between processes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()


class AsDensity(Messenger):
    """Says that the model is run as a function of its latents, as MCMC needs it."""

    def __init__(self, memo: Memo | None = None) -> None:
        super().__init__()
        self.memo = memo


def memo_of_this_inference() -> Memo | None:
    return next((one.memo for one in active_handlers() if isinstance(one, AsDensity)), None)


def is_used_as_a_density() -> bool:
    """Whether our kernels or Pyro's are evaluating the model."""
    is_declared = any(isinstance(handler, AsDensity) for handler in active_handlers())
    return is_declared or is_in_pyros_potential()


def is_conditioned_without_a_guide() -> bool:
    """As in a hand-written potential function, and equally in a hand-written training loop."""
    is_conditioned = any(isinstance(handler, ConditionMessenger) for handler in active_handlers())
    return is_conditioned and not is_under_a_guide()


def is_under_a_guide() -> bool:
    return any(
        isinstance(handler, ReplayMessenger | GuideMessenger) for handler in active_handlers()
    )


def is_under_a_messenger_guide() -> bool:
    return any(isinstance(handler, GuideMessenger) for handler in active_handlers())


def guided_sites() -> list[Any]:
    """The latents that a guide has drawn for this run."""
    traces = [
        handler.trace for handler in active_handlers() if isinstance(handler, ReplayMessenger)
    ]
    sites = [site for trace in traces if trace for _, site in trace.iter_stochastic_nodes()]
    return [site for site in sites if not site_is_subsample(site)]


def traced_parameters() -> list[Any]:
    """The sites of the ``pyro.param`` calls so far, if this run is traced."""
    traces = [handler.trace for handler in active_handlers() if isinstance(handler, TraceMessenger)]
    return [site for trace in traces for site in trace.nodes.values() if site["type"] == "param"]


@contextmanager
def same_noise(seed: int, site: str) -> Iterator[None]:
    """Give a site the same random numbers every time, and leave everyone else's alone."""
    site_seed = zlib.crc32(f"{seed} {site}".encode())
    on_gpu = torch.cuda.is_initialized()
    with torch.random.fork_rng(range(torch.cuda.device_count() if on_gpu else 0)):
        torch.default_generator.manual_seed(site_seed)
        if on_gpu:
            torch.cuda.manual_seed_all(site_seed)
        yield
