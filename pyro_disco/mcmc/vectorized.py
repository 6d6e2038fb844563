"""A runner that keeps all its chains in one process."""

from threading import RLock
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer.mcmc.api import AbstractMCMC
from pyro.infer.mcmc.util import print_summary, select_samples
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from pyro_disco.mcmc.kernel import KEEP_FEWER, FieldKernel
from pyro_disco.mcmc.label_statistics import label_statistics
from pyro_disco.mcmc.runs import Run
from pyro_disco.mcmc.sites import BoundModel
from pyro_disco.runtime.checks import as_tensor, check_count
from pyro_disco.runtime.memory import check_fits
from pyro_disco.runtime.progress import progress_bar

_ROWS_IN_SUMMARY = 10
_PYROS_HANDLERS = RLock()  # Pyro has one stack of them for all threads


class VectorizedMCMC(AbstractMCMC):
    """Pyro's ``MCMC`` for the field kernels, with the chains in SIMD lanes and threads, and a byte per label.

    :param warmup_steps: as in Pyro, ``num_samples`` by default.
    :param thinning: the sweeps between kept draws.
    :param save_warmup: keep the warm-up's draws too, for :func:`to_arviz`.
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
        save_warmup: bool = False,
    ) -> None:
        if not isinstance(kernel, FieldKernel):
            raise TypeError(
                "kernel must be Gibbs, SimulatedAnnealing or ParallelTempering. Run others under Pyro's MCMC."
            )
        super().__init__(kernel, check_count("num_chains", num_chains), {})
        self.num_samples, self.thinning = (
            check_count("num_samples", num_samples),
            check_count("thinning", thinning),
        )
        self.warmup_steps = (
            num_samples if warmup_steps is None else check_count("warmup_steps", warmup_steps, 0)
        )
        self.initial_params, self.disable_progbar = initial_params, disable_progbar
        self.save_warmup = save_warmup
        self._draws: dict[str, np.ndarray] = {}
        self._warmup_draws: dict[str, np.ndarray] = {}
        self._diagnostics: list[Any] = [None] * num_chains

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Run the chains, passing these arguments to the model."""
        starts = {
            name: as_tensor("initial_params", value)
            for name, value in (self.initial_params or {}).items()
        }
        if self.num_chains == 1:
            starts = {name: value[None] for name, value in starts.items()}
        # Pyro's MCMC turns validation off too, since NUTS steps out of bounds.
        with _PYROS_HANDLERS, poutine.block(), pyro.validation_enabled(False):
            run = self.kernel.start(
                BoundModel(self.kernel.model, args, kwargs),
                self.num_chains,
                self.warmup_steps,
                starts,
            )
            draws = self._collect(run)
        split = self.warmup_steps if self.save_warmup else 0
        self._draws = {name: values[:, split:] for name, values in draws.items()}
        self._warmup_draws = {name: values[:, :split] for name, values in draws.items() if split}
        self._diagnostics = [run.report(chain) for chain in range(self.num_chains)]
        self._devices, self._args, self._kwargs = run.devices, args, kwargs

    def _collect(self, run: Run) -> dict[str, np.ndarray]:
        first_kept = -self.warmup_steps if self.save_warmup else 0
        count, first = self.num_samples - first_kept, run.draws()
        check_fits(
            count * sum(values.nbytes for values in first.values()), "The kept draws", KEEP_FEWER
        )
        draws = {
            name: np.empty((self.num_chains, count, *own.shape[1:]), own.dtype)
            for name, own in first.items()
        }
        steps = range(-self.warmup_steps, self.num_samples)
        for step in progress_bar(steps, "Sampling", show=not self.disable_progbar):
            run.advance(1 if step < 0 else self.thinning)
            if step >= first_kept:
                for name, values in run.draws().items():
                    draws[name][:, step - first_kept] = values
        return draws

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """The stored draws (chain, draw, ...), with labels as uint8."""
        if not self._draws:
            raise ValueError("There are no draws yet. Call run() first.")
        return self._draws

    def get_samples(
        self, num_samples: int | None = None, group_by_chain: bool = False
    ) -> dict[str, Tensor]:
        """The draws, with labels as int64; or ``num_samples`` of them, chosen with replacement."""
        stored = {name: torch.from_numpy(values) for name, values in self.draws.items()}
        size = (num_samples or self.num_chains * self.num_samples) * sum(
            own[0, 0].numel() for own in stored.values()
        )
        check_fits(
            8 * size, "The samples as int64", "Pass num_samples, or read the bytes in .draws."
        )
        chosen = select_samples(stored, num_samples, group_by_chain)
        return {
            name: values.to(
                self._devices[name], values.dtype if values.is_floating_point() else torch.long
            )
            for name, values in chosen.items()
        }

    def diagnostics(self) -> dict[str, Any]:
        """Each variable's worst ``r_hat`` and least ``n_eff`` over its labels, and the kernel's traces by chain.

        Both are NaN for a variable that never changes.
        """
        if self.num_samples < 4:
            raise ValueError(
                f"R-hat needs at least 4 draws a chain, and num_samples is {self.num_samples}. Keep more."
            )
        report: dict[str, Any] = {
            name: _site_statistics(values) for name, values in self.draws.items()
        }
        traces = {
            key: {f"chain {i}": own[key] for i, own in enumerate(self._diagnostics)}
            for key in self._diagnostics[0]
        }
        return traces | report

    def summary(self, prob: float = 0.9) -> None:
        """Print the variables that mix worst, with the fewest labels that hold ``prob`` of their draws."""
        report = self.diagnostics()
        fields = {name: values for name, values in self.draws.items() if values.dtype == np.uint8}
        if others := {
            name: torch.from_numpy(values)
            for name, values in self.draws.items()
            if name not in fields
        }:
            print_summary(others, prob)
        print(f"{'':>20}{'mode':>7}{'share':>8}{'n_eff':>10}{'r_hat':>8}  {prob:.0%} set")
        for name, labels in fields.items():
            r_hat, n_eff = report[name]["r_hat"].numpy(), report[name]["n_eff"].numpy()
            for flat in np.argsort(-r_hat, axis=None, kind="stable")[:_ROWS_IN_SUMMARY]:
                place = tuple(map(int, np.unravel_index(flat, r_hat.shape)))
                counts = np.bincount(labels.reshape(-1, r_hat.size)[:, flat])
                title, share = f"{name}{list(place)}", counts.max() / counts.sum()
                ranked = np.argsort(-counts, kind="stable")
                likely = ranked[
                    : 1 + np.searchsorted(counts[ranked].cumsum(), prob * counts.sum())
                ].tolist()
                print(
                    f"{title:>20}{ranked[0]:>7}{share:>8.2f}{n_eff[place]:>10.1f}{r_hat[place]:>8.2f}  {likely}"
                )
            print(
                f"{name}: {r_hat.size} variables, the worst first; {np.isnan(r_hat).sum()} never change."
            )


def _site_statistics(values: np.ndarray) -> dict[str, Tensor]:
    if values.dtype != np.uint8:
        draws = torch.from_numpy(values)
        return {"r_hat": split_gelman_rubin(draws), "n_eff": effective_sample_size(draws)}
    r_hat, ess = label_statistics(values)
    return {"r_hat": torch.from_numpy(r_hat), "n_eff": torch.from_numpy(ess)}
