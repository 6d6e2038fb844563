"""What the worker processes of Pyro's ``MCMC`` need, which it runs where cores outnumber chains."""

import pickle
import sys
from contextvars import ContextVar
from multiprocessing.context import get_spawning_popen
from multiprocessing.spawn import get_preparation_data
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import pyro
import torch

from pyro_disco.pyro_internals import chain_of_this_worker

_SIGNS_OF_A_GUARD = (b"__name__", b"current_process", b"parent_process")
_is_packing = ContextVar("is_packing", default=False)


def use_one_thread_in_a_worker() -> None:
    """A forked worker would wait for ever for its parent's OpenMP threads, which it lacks."""
    if chain_of_this_worker() is not None:
        torch.set_num_threads(1)


class SentToWorkers:
    """Reaches a spawned worker by value, so that lambdas and a notebook's functions arrive too.

    Any other pickle or copy is made as usual.
    """

    holds_a_model: ClassVar[bool] = True

    def __reduce_ex__(self, protocol: Any) -> Any:
        if get_spawning_popen() is None or _is_packing.get():
            return super().__reduce_ex__(protocol)
        if self.holds_a_model:
            _check_main_is_guarded()
        # A spawned worker has an empty store, so a model would read its parameters' first values.
        parameters = pyro.get_param_store().get_state() if self.holds_a_model else None
        settings = pyro.settings.get()
        token = _is_packing.set(True)
        try:
            return _unpack, (_pack((self, parameters, settings)),)
        finally:
            _is_packing.reset(token)


def _pack(parcel: Any) -> bytes:
    try:
        return cloudpickle.dumps(parcel)
    except (TypeError, pickle.PicklingError):
        # A script's function may use a lock or an open file, which the worker's import makes anew.
        return pickle.dumps(parcel)


def _unpack(data: bytes) -> Any:
    sent, parameters, settings = pickle.loads(data)
    pyro.settings.set(**settings)
    if parameters is not None:
        pyro.get_param_store().set_state(parameters)
    return sent


def _check_main_is_guarded() -> None:
    """Workers die in an unguarded script, and Pyro would wait for them for ever."""
    preparation = get_preparation_data("")
    module_name = preparation.get("init_main_from_name", "__main__")
    runs_again = "init_main_from_path" in preparation or not module_name.endswith("__main__")
    script = Path(getattr(sys.modules["__main__"], "__file__", ""))
    if not runs_again or script.suffix != ".py" or not script.is_file():
        return
    source = script.read_bytes()
    if not any(sign in source for sign in _SIGNS_OF_A_GUARD):
        raise RuntimeError(
            f"Each parallel chain would run {script.name} again from the top. Put the script's "
            'work under `if __name__ == "__main__":`, or use VectorizedMCMC, which starts no '
            "processes."
        )
