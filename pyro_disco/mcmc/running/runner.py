"""A runner that drives all its chains together."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import RLock
from types import MappingProxyType
from typing import Any

import numpy as np
import pyro
import torch
from numpy.typing import ArrayLike
from pyro import poutine
from pyro.infer import NUTS
from pyro.infer.mcmc.api import AbstractMCMC
from pyro.infer.mcmc.util import print_summary, select_samples
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from pyro_disco.mcmc.kernels.base import FieldKernel
from pyro_disco.mcmc.label_statistics import label_statistics
from pyro_disco.mcmc.model.bound import BoundModel
from pyro_disco.mcmc.running.chain_runs import NutsRun
from pyro_disco.mcmc.running.diagnostics import Diagnostics
from pyro_disco.mcmc.running.kept_draws import KeptDraws
from pyro_disco.mcmc.running.runs import Run
from pyro_disco.pyro_internals import (
    chain_reports,
    model_arguments,
    set_chain_reports,
    set_model_arguments,
)
from pyro_disco.runtime.checks import as_tensor, check_count
from pyro_disco.runtime.memory import check_fits

_ROWS_IN_SUMMARY = 10
_PYROS_HANDLERS = RLock()  # Pyro has one stack of them for all threads


class VectorizedMCMC(AbstractMCMC):
    """Like Pyro's ``MCMC``, with chains in SIMD lanes, a byte per label, and :meth:`extend`.

    :param kernel: a :class:`Gibbs`, :class:`SimulatedAnnealing` or :class:`ParallelTempering`; or
        Pyro's ``NUTS``, whose statistics are then all kept.
    :param num_samples: the draws to keep from each chain.
    :param warmup_steps: as in Pyro, ``num_samples`` by default.
    :param num_chains: how many chains to run. With continuous latents, on Linux, they are shared
        among ``torch.get_num_threads()`` processes.
    :param thinning: the sweeps between kept draws.
    :param initial_params: for any latent, its start: (num_chains, *site's shape), or in the
        site's shape if there is one chain.
    :param disable_progbar: hide the progress bar.
    :param save_warmup: keep the warm-up's draws too, for :func:`to_arviz`.

    >>> import pyro
    >>> from pyro_disco import FactorGraph, Gibbs
    >>> kernel = Gibbs(lambda: pyro.sample("y", FactorGraph(energies=torch.zeros(5, 3))))
    >>> mcmc = VectorizedMCMC(kernel, 100, warmup_steps=20, num_chains=16, disable_progbar=True)
    >>> mcmc.run()
    >>> mcmc.get_samples(group_by_chain=True)["y"].shape
    torch.Size([16, 100, 5])
    """

    _kept: KeptDraws | None = None
    _dtypes: Mapping[str, torch.dtype] = MappingProxyType({})

    def __init__(
        self,
        kernel: FieldKernel | NUTS,
        num_samples: int,
        *,
        warmup_steps: int | None = None,
        num_chains: int = 1,
        thinning: int = 1,
        initial_params: Mapping[str, ArrayLike | Tensor] | None = None,
        disable_progbar: bool = False,
        save_warmup: bool = False,
    ) -> None:
        if not isinstance(kernel, FieldKernel) and type(kernel) is not NUTS:
            raise TypeError(
                "kernel must be Gibbs, SimulatedAnnealing, ParallelTempering or NUTS. Run others "
                "under Pyro's MCMC."
            )
        super().__init__(kernel, check_count("num_chains", num_chains), {})
        self.num_samples = check_count("num_samples", num_samples)
        self.thinning = check_count("thinning", thinning)
        self.warmup_steps = (
            num_samples if warmup_steps is None else check_count("warmup_steps", warmup_steps, 0)
        )
        self.initial_params = initial_params
        self.disable_progbar = disable_progbar
        self.save_warmup = save_warmup
        self._draws: dict[str, np.ndarray] = {}
        self._warmup_draws: dict[str, np.ndarray] = {}
        set_chain_reports(self, [None] * num_chains)

    def run(self, *args: object, **kwargs: object) -> None:
        """Run the chains.

        :param args: for the model.
        :param kwargs: for the model.
        """
        model = BoundModel(self.kernel.model, args, kwargs)
        starts = {
            name: as_tensor("initial_params", value)
            for name, value in (self.initial_params or {}).items()
        }
        if self.num_chains == 1:
            starts = {name: value[None] for name, value in starts.items()}
        with _in_private():
            if isinstance(self.kernel, NUTS):
                run: Run = NutsRun(self.kernel, model, self.num_chains, self.warmup_steps, starts)
            else:
                run = self.kernel.start(model, self.num_chains, self.warmup_steps, starts)
            kept = KeptDraws(run, self.warmup_steps, self.save_warmup)
            self._go_on(kept, self.num_samples, args, kwargs)

    def extend(self, num_samples: int) -> None:
        """Go on from where the chains stopped, by themselves or by Ctrl-C, with their adaptation.

        :param num_samples: the draws to add to each chain.
        """
        check_count("num_samples", num_samples)
        kept = self._kept
        if kept is None:
            raise ValueError(
                "There are no chains to extend. Call run() first; a pickle or a copy holds only "
                "the draws."
            )
        with _in_private():
            self._go_on(kept, num_samples, *model_arguments(self))
        self.num_samples = kept.num_kept

    def _go_on(self, kept: KeptDraws, num_samples: int, args: Any, kwargs: Any) -> None:
        sweeps_by_step = kept.plan(num_samples, self.thinning)  # a refusal costs nothing
        try:
            kept.add(sweeps_by_step, show_progress=not self.disable_progbar)
        except KeyboardInterrupt as interrupt:
            self._keep(kept, args, kwargs)
            interrupt.add_note(f"{kept.num_kept} draws a chain are kept. extend() goes on.")
            raise
        except Exception:
            if kept is self._kept:  # its chains are in doubt, but its draws are not
                self._kept = None
            raise
        self._keep(kept, args, kwargs)

    def _keep(self, kept: KeptDraws, args: Any, kwargs: Any) -> None:
        run = kept.run
        self._kept = kept
        self._warmup_draws, self._draws = kept.split()
        self._devices, self._dtypes = run.devices, run.dtypes
        set_chain_reports(self, [run.report(chain) for chain in range(self.num_chains)])
        set_model_arguments(self, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None}

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """The stored draws (chain, draw, ...), with labels as uint8."""
        if not self._draws:
            raise ValueError("There are no draws. Call run() first, or extend() if it was stopped.")
        return self._draws

    @property
    def _num_kept(self) -> int:
        return next(iter(self.draws.values())).shape[1]

    def get_samples(
        self, num_samples: int | None = None, group_by_chain: bool = False
    ) -> dict[str, Tensor]:
        """Each latent's draws, (chain·draw, *site's shape), with labels as int64.

        :param num_samples: return this many, chosen with replacement, in place of all.
        :param group_by_chain: return (chain, draw, *site's shape).
        """
        stored = {name: torch.from_numpy(values) for name, values in self.draws.items()}
        count = num_samples or self.num_chains * self._num_kept
        values_per_draw = sum(values[0, 0].numel() for values in stored.values())
        remedy = "Pass num_samples, or read the bytes in .draws."
        check_fits(8 * count * values_per_draw, "The samples as int64", remedy)

        samples = {}
        for name, values in select_samples(stored, num_samples, group_by_chain).items():
            dtype = self._dtypes.get(
                name, values.dtype if values.is_floating_point() else torch.long
            )
            samples[name] = values.to(self._devices[name], dtype)
        return samples

    def diagnostics(self) -> dict[str, Any]:
        """Each variable's worst ``r_hat`` and least ``n_eff``, and the kernel's traces by chain.

        Both are taken over the variable's labels, and are NaN if it never changes. The dict prints
        as a summary, with a line for each key.
        """
        if self._num_kept < 4:
            raise ValueError(
                f"R-hat needs at least 4 draws a chain, and num_samples is {self._num_kept}. "
                "Keep more."
            )
        by_site = {name: _site_statistics(values) for name, values in self.draws.items()}
        reports = chain_reports(self)
        traces: dict[str, Any] = {}
        for chain, report in enumerate(reports):
            for key, value in report.items():
                traces.setdefault(key, {})[f"chain {chain}"] = value
        return Diagnostics(traces | by_site)

    def summary(self, prob: float = 0.9) -> None:
        """Print the continuous latents, and the variables of each field that mix worst.

        :param prob: the share of the draws that each interval, or set of labels, holds.
        """
        report = self.diagnostics()
        fields = {name: values for name, values in self.draws.items() if values.dtype == np.uint8}
        others = [name for name in self.draws if name not in fields]
        if others:
            print_summary({name: _as_floats(self.draws[name]) for name in others}, prob)
        if fields:
            print(f"{'':>20}{'mode':>7}{'share':>8}{'n_eff':>10}{'r_hat':>8}  {prob:.0%} set")
        for name, labels in fields.items():
            _print_field(name, labels, report[name], prob)


@contextmanager
def _in_private() -> Iterator[None]:
    # Pyro's MCMC turns validation off too, since NUTS steps out of bounds.
    with _PYROS_HANDLERS, poutine.block(), pyro.validation_enabled(False):
        yield


def _print_field(name: str, labels: np.ndarray, statistics: dict[str, Tensor], prob: float) -> None:
    r_hat = statistics["r_hat"].numpy()
    n_eff = statistics["n_eff"].numpy()
    worst_first = np.argsort(-r_hat, axis=None, kind="stable")
    for variable in worst_first[:_ROWS_IN_SUMMARY]:
        place = tuple(map(int, np.unravel_index(variable, r_hat.shape)))
        counts = np.bincount(labels.reshape(-1, r_hat.size)[:, variable])
        ranked = np.argsort(-counts, kind="stable")
        num_likely = 1 + np.searchsorted(counts[ranked].cumsum(), prob * counts.sum())
        title = f"{name}{list(place)}"
        share = counts.max() / counts.sum()
        print(
            f"{title:>20}{ranked[0]:>7}{share:>8.2f}{n_eff[place]:>10.1f}{r_hat[place]:>8.2f}"
            f"  {ranked[:num_likely].tolist()}"
        )
    num_constant = np.isnan(r_hat).sum()
    print(f"{name}: {r_hat.size} variables, the worst first; {num_constant} never change.")


def _as_floats(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values if values.dtype.kind == "f" else values.astype(float))


def _site_statistics(values: np.ndarray) -> dict[str, Tensor]:
    if values.dtype != np.uint8:
        draws = _as_floats(values)
        varies = (draws != draws[0, 0]).flatten(0, 1).any(0)
        n_eff = draws.new_full(varies.shape, torch.nan)
        if varies.any():  # in Pyro's sum, one constant entry would make all NaN
            n_eff[varies] = effective_sample_size(
                draws.flatten(0, 1)[:, varies].unflatten(0, draws.shape[:2])
            )
        return {"r_hat": split_gelman_rubin(draws), "n_eff": n_eff}
    r_hat, ess = label_statistics(values)
    return {"r_hat": torch.from_numpy(r_hat), "n_eff": torch.from_numpy(ess)}
