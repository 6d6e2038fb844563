"""A runner that keeps all its chains in one process."""

import os
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.infer.mcmc.api import AbstractMCMC
from pyro.infer.mcmc.util import select_samples
from torch import Tensor
from tqdm.auto import trange

from pyro_disco.checks import as_tensor, check_count
from pyro_disco.mcmc.kernel import FieldKernel
from pyro_disco.mcmc.label_statistics import label_statistics

_ROWS_IN_SUMMARY = 10


class VectorizedMCMC(AbstractMCMC):
    """Pyro's ``MCMC`` for the field kernels, with the chains in SIMD lanes and threads, and a byte per label.

    :param warmup_steps: as in Pyro, ``num_samples`` by default.
    :param thinning: the sweeps between kept draws.
    :param initial_params: as in Pyro, with a leading axis of chains if there are several.

    >>> import pyro
    >>> from pyro_disco import FactorGraph, Gibbs
    >>> kernel = Gibbs(lambda: pyro.sample("y", FactorGraph(energies=torch.zeros(5, 3))))
    >>> mcmc = VectorizedMCMC(kernel, 100, warmup_steps=20, num_chains=16, disable_progbar=True)
    >>> mcmc.run()
    >>> mcmc.get_samples(group_by_chain=True)["y"].shape
    torch.Size([16, 100, 5])
    """

    def __init__(
        self,
        kernel: FieldKernel,
        num_samples: int,
        *,
        warmup_steps: int | None = None,
        num_chains: int = 1,
        thinning: int = 1,
        initial_params: dict[str, Any] | None = None,
        disable_progbar: bool = False,
    ) -> None:
        if not isinstance(kernel, FieldKernel):
            raise TypeError(
                "kernel must be Gibbs, SimulatedAnnealing or ParallelTempering. Run others under Pyro's MCMC."
            )
        super().__init__(kernel, check_count("num_chains", num_chains), {})
        self.num_samples, self.thinning = check_count("num_samples", num_samples), check_count("thinning", thinning)
        self.warmup_steps = num_samples if warmup_steps is None else check_count("warmup_steps", warmup_steps, 0)
        self.initial_params, self.disable_progbar = initial_params, disable_progbar
        self._draws: dict[str, np.ndarray] = {}
        self._diagnostics: list[Any] = [None] * num_chains

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Run the chains, passing these arguments to the model."""
        starts = {name: as_tensor("initial_params", value) for name, value in (self.initial_params or {}).items()}
        if self.num_chains == 1:
            starts = {name: value[None] for name, value in starts.items()}
        try:
            with poutine.block():
                self.kernel.start(self.num_chains, self.warmup_steps, starts, args, kwargs)
                self._draws = self._collect()
            self._diagnostics = [self.kernel.report(chain) for chain in range(self.num_chains)]
            self._device = self.kernel.device
        finally:
            self.kernel.cleanup()

    def _collect(self) -> dict[str, np.ndarray]:
        draws = {name: self._allocate(values) for name, values in self.kernel.draws().items()}
        for step in trange(-self.warmup_steps, self.num_samples, desc="Sampling", disable=self.disable_progbar):
            self.kernel.advance(1 if step < 0 else self.thinning)
            if step >= 0:
                for name, values in self.kernel.draws().items():
                    draws[name][:, step] = values
        return draws

    def _allocate(self, one_draw: np.ndarray) -> np.ndarray:
        size = one_draw.nbytes * self.num_samples
        if hasattr(os, "sysconf") and size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
            raise MemoryError(
                f"The kept draws would take {size / 1e9:,.0f} GB, more than this machine has. Keep fewer with "
                'thinning, or use graph.marginals("gibbs"), which keeps none.'
            )
        return np.empty((self.num_chains, self.num_samples, *one_draw.shape[1:]), one_draw.dtype)

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """The stored draws (chain, draw, ...), with labels as uint8."""
        if not self._draws:
            raise ValueError("There are no draws yet. Call run() first.")
        return self._draws

    def get_samples(self, num_samples: int | None = None, group_by_chain: bool = False) -> dict[str, Tensor]:
        """The draws, with labels as int64; or ``num_samples`` of them, chosen with replacement."""
        stored = {name: torch.from_numpy(values) for name, values in self.draws.items()}
        chosen = select_samples(stored, num_samples, group_by_chain)
        return {name: values.to(self._device, torch.long) for name, values in chosen.items()}

    def diagnostics(self) -> dict[str, Any]:
        """Each variable's worst ``r_hat`` and least ``n_eff`` over its labels, and the kernel's traces by chain.

        Both are NaN for a variable that never changes.
        """
        if self.num_samples < 4:
            raise ValueError(f"R-hat needs at least 4 draws a chain, and num_samples is {self.num_samples}. Keep more.")
        report: dict[str, Any] = {
            name: dict(zip(("r_hat", "n_eff"), map(torch.from_numpy, label_statistics(values)), strict=True))
            for name, values in self.draws.items()
        }
        traces = {
            key: {f"chain {i}": own[key] for i, own in enumerate(self._diagnostics)} for key in self._diagnostics[0]
        }
        return traces | report

    def summary(self, prob: float = 0.9) -> None:
        """Print the variables that mix worst, with the fewest labels that hold ``prob`` of their draws."""
        report = self.diagnostics()
        print(f"{'':>20}{'mode':>7}{'share':>8}{'n_eff':>10}{'r_hat':>8}  {prob:.0%} set")
        for name, labels in self.draws.items():
            r_hat, n_eff = report[name]["r_hat"].numpy(), report[name]["n_eff"].numpy()
            for flat in np.argsort(-r_hat, axis=None, kind="stable")[:_ROWS_IN_SUMMARY]:
                place = tuple(map(int, np.unravel_index(flat, r_hat.shape)))
                counts = np.bincount(labels.reshape(-1, r_hat.size)[:, flat])
                title, share = f"{name}{list(place)}", counts.max() / counts.sum()
                ranked = np.argsort(-counts, kind="stable")
                likely = ranked[: 1 + np.searchsorted(counts[ranked].cumsum(), prob * counts.sum())].tolist()
                print(f"{title:>20}{ranked[0]:>7}{share:>8.2f}{n_eff[place]:>10.1f}{r_hat[place]:>8.2f}  {likely}")
            print(f"{name}: {r_hat.size} variables, the worst first; {np.isnan(r_hat).sum()} never change.")
