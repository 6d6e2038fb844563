"""What surrounds a draw: Pyro's handlers, and the state of the random numbers."""

import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.messenger import Messenger, block_messengers
from pyro.poutine.plate_messenger import PlateMessenger
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.runtime import _PYRO_STACK

_PARTICLE_PLATES = ("num_particles_vectorized", "_num_predictive_samples")


def outside_data_plates() -> AbstractContextManager[object]:
    """A ``PyroSample`` weight that is read in here is one for all data, even if the call stands in their plate."""
    return block_messengers(_is_per_datum)


def _is_per_datum(handler: Messenger) -> bool:
    if isinstance(handler, MaskMessenger):
        return isinstance(handler.mask, torch.Tensor)
    return isinstance(handler, PlateMessenger) and handler.name not in _PARTICLE_PLATES


def is_used_as_a_density() -> bool:
    """Whether the caller fixes the latents, as MCMC does, where SVI would replay a guide."""
    return any(isinstance(handler, ConditionMessenger) for handler in _PYRO_STACK) and not any(
        isinstance(handler, ReplayMessenger) for handler in _PYRO_STACK
    )


@contextmanager
def same_noise(seed: int, site: str) -> Iterator[None]:
    """Give a site the same random numbers every time, and leave everyone else's alone."""
    own_seed, on_gpu = zlib.crc32(f"{seed} {site}".encode()), torch.cuda.is_initialized()
    with torch.random.fork_rng(range(torch.cuda.device_count() if on_gpu else 0)):
        torch.default_generator.manual_seed(own_seed)
        if on_gpu:
            torch.cuda.manual_seed_all(own_seed)
        yield
