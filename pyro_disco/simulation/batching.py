"""Run many simulations at once, where that is seen to equal running them one by one."""

import warnings

import torch
from torch import Tensor

from pyro_disco.simulation.runs import Simulator, Site

_NUMBERS_AT_ONCE = 2_000_000
_LARGEST_BATCH = 997  # a prime, so that it broadcasts against none of the model's own axes
_NUM_REPLAYS = 6


class Batcher:
    def __init__(self, simulator: Simulator, example: dict[str, Site], most: int) -> None:
        self._simulator = simulator
        self._example = example
        num_numbers = sum(site.value.numel() for site in example.values())
        self.size = max(min(_NUMBERS_AT_ONCE // max(num_numbers, 1), _LARGEST_BATCH, most), 1)
        self._dim = -1 - max(map(_num_batch_axes, example.values()))

    def works(self) -> bool:
        """A model may mix up the runs and not fail, as by theta[0] or by noise of its own."""
        try:
            with warnings.catch_warnings(action="ignore"):
                sites = self._run()
                indices = torch.linspace(0, self.size - 1, _NUM_REPLAYS).long().tolist()
                return all(self._equals_a_single_run(sites, index) for index in indices)
        except Exception:  # a true fault of the model shows again in the single runs
            return False

    def draw(self, names: list[str]) -> dict[str, Tensor]:
        sites = self._run()
        return {name: self._by_run(sites[name].value, self._example[name].value) for name in names}

    def _run(self) -> dict[str, Site]:
        return self._simulator.run(plate=(self.size, self._dim))

    def _by_run(self, many: Tensor, one: Tensor) -> Tensor:
        return many.reshape(self.size, *one.shape)

    def _equals_a_single_run(self, sites: dict[str, Site], index: int) -> bool:
        given = {}
        noises = {}
        for name, example in self._example.items():
            noise = sites[name].noise
            if noise is not None and example.noise is not None:
                noises[name] = self._by_run(noise, example.noise)[index]
            elif not example.is_deterministic:
                given[name] = self._by_run(sites[name].value, example.value)[index]
        single = self._simulator.run(given, noises=noises)
        if single.keys() != sites.keys():
            return False
        for name, site in single.items():
            one = _signature(site, name in given)
            many = _signature(sites[name], name in given)
            is_constant = site.is_deterministic and many.shape == one.shape
            if not _is_close(many if is_constant else self._by_run(many, one)[index], one):
                return False
        return True


def _num_batch_axes(site: Site) -> int:
    return 0 if site.is_deterministic else len(getattr(site.distribution, "batch_shape", ()))


def _signature(site: Site, was_given: bool) -> Tensor:
    return site.distribution.log_prob(site.value) if was_given else site.value


def _is_close(first: Tensor, second: Tensor) -> bool:
    first, second = first.double(), second.double()
    spread = float(second.nan_to_num(0, 0, 0).abs().mean())
    return torch.allclose(first, second, rtol=1e-5, atol=1e-5 * spread, equal_nan=True)
