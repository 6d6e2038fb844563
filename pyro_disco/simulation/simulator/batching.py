"""Run many simulations at once, where that is seen to equal running them one by one."""

import warnings
from functools import partial

import torch
from torch import Tensor

from pyro_disco.simulation.simulator.runs import Simulator, Site
from pyro_disco.simulation.simulator.seeds import GeneratorWatch

_NUMBERS_AT_ONCE = 2_000_000
_LARGEST_BATCH = 997  # a prime, so that it broadcasts against none of the model's own axes
NUM_REPLAYS = 200  # they also show randomness that cannot be watched, as in compiled code
_NUM_WATCHED = 4


class Batcher:
    def __init__(self, simulator: Simulator, example: dict[str, Site], most: int) -> None:
        self._simulator = simulator
        self._example = example
        num_numbers = sum(site.value.numel() for site in example.values())
        self.size = max(min(_NUMBERS_AT_ONCE // max(num_numbers, 1), _LARGEST_BATCH, most), 1)
        self._dim = -1 - max(map(_num_batch_axes, example.values()))

    def works(self, watch: GeneratorWatch) -> bool:
        """A model may mix up the runs and not fail, as by theta[0].

        What it draws outside its sites would be shared by all runs, however seldom that shows.
        """
        try:
            with warnings.catch_warnings(action="ignore"):
                sites = self._run()
                indices = (
                    torch.linspace(0, self.size - 1, min(NUM_REPLAYS, self.size)).long().tolist()
                )
                replays = [partial(self._replay, sites, index) for index in indices]
                if any(map(watch.states_reached, replays[:_NUM_WATCHED])):
                    return False
                return self._equal_single_runs(sites, indices)
        except Exception:  # a true fault of the model shows again in the single runs
            return False

    def draw(self, names: list[str]) -> dict[str, Tensor]:
        sites = self._run()
        return {name: self._by_run(sites[name].value, self._example[name].value) for name in names}

    def _run(self) -> dict[str, Site]:
        return self._simulator.run(plate=(self.size, self._dim))

    def _by_run(self, many: Tensor, one: Tensor) -> Tensor:
        return many.reshape(self.size, *one.shape)

    def _replay(self, sites: dict[str, Site], index: int) -> dict[str, Site]:
        """One of the many runs alone, with the random numbers that its sites had."""
        given = {}
        noises = {}
        for name, example in self._example.items():
            noise = sites[name].noise
            if noise is not None and example.noise is not None:
                noises[name] = self._by_run(noise, example.noise)[index]
            elif not example.is_deterministic:
                given[name] = self._by_run(sites[name].value, example.value)[index]
        return self._simulator.run(given, noises=noises)

    def _equal_single_runs(self, sites: dict[str, Site], indices: list[int]) -> bool:
        signatures = {name: _signature(site) for name, site in sites.items()}
        # Rounding is judged by a site's usual size, since one run's value may be near 0.
        sizes = {name: _usual_size(many) for name, many in signatures.items()}
        for index in indices:
            single = self._replay(sites, index)
            if single.keys() != sites.keys():
                return False
            for name, site in single.items():
                one, many = _signature(site), signatures[name]
                is_constant = site.is_deterministic and many.shape == one.shape
                expected = many if is_constant else self._by_run(many, one)[index]
                if not _is_close(expected, one, sizes[name]):
                    return False
        return True


def _num_batch_axes(site: Site) -> int:
    return 0 if site.is_deterministic else len(getattr(site.distribution, "batch_shape", ()))


def _signature(site: Site) -> Tensor:
    is_computed = site.is_deterministic or site.noise is not None
    return (site.value if is_computed else site.distribution.log_prob(site.value)).cpu().double()


def _usual_size(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().median().nan_to_num())


def _is_close(first: Tensor, second: Tensor, size: float) -> bool:
    rounding = 1e-5 * max(size, float(second.nan_to_num(0, 0, 0).abs().mean().nan_to_num()))
    return torch.allclose(first, second, rtol=1e-5, atol=rounding, equal_nan=True)
