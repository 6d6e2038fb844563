"""Inference on one core against peers.

Our times run from the arrays, so building and packing are included.
"""

import itertools
from functools import partial

import numpy as np
import pyro
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel

from pyro_disco import Gibbs
from pyro_disco.fields.solvers.feasibility import start_chains
from tests.benchmarks import peers, plain
from tests.benchmarks.timing import best_times, pin_to_one_core, report
from tests.benchmarks.workloads import W1, W2, W3, build
from tests.graphs import field_model, run_mcmc


def gibbs(arrays, num_sweeps):
    return lambda: build(*arrays).marginals("gibbs", num_chains=1, num_sweeps=num_sweeps)


def against_a_plain_loop(num_sweeps=1000):
    arrays = W1.arrays()
    ours, theirs = best_times(
        gibbs(arrays, num_sweeps), lambda: plain.gibbs(*plain.stack(*arrays), num_sweeps), repeats=3
    )
    rate = W1.side**2 * num_sweeps / ours / 1e6
    report(
        f"Gibbs on W1, {num_sweeps} sweeps",
        ours,
        "a plain numba loop",
        theirs,
        f"{rate:.0f} M updates/s",
    )


def against_thrml(num_sweeps=200):
    for name, workload in (("W1", W1), ("W2", W2)):
        arrays = workload.arrays()
        pack = partial(peers.thrml_sampler, *arrays, num_sweeps)
        peer = pack()
        graph = build(*arrays, num_sweeps=num_sweeps)
        ours, packing, theirs = best_times(gibbs(arrays, num_sweeps), pack, peer, repeats=2)
        note = f"energy of a draw {graph.energy(graph.sample()):.0f} and {graph.energy(peer()):.0f}"
        report(f"Gibbs on {name}, {num_sweeps} sweeps", ours, "thrml", packing + theirs, note)
        report("", ours, "thrml, already packed", theirs)


def against_dwave():
    """dwave-samplers always runs its default of 1,000 sweeps."""
    arrays = W1.arrays()
    seeds = itertools.count()
    anneal = peers.dwave_annealer(*arrays)
    our_energies = []
    their_energies = []
    ours, theirs = best_times(
        lambda: our_energies.append(build(*arrays).map("anneal").energy),
        lambda: their_energies.extend(anneal(seed=next(seeds))),
        repeats=15,
    )
    note = " and ".join(
        f"{np.mean(e):.1f} ± {np.std(e, ddof=1) / len(e) ** 0.5:.1f}"
        for e in (our_energies, their_energies)
    )
    report("Annealing W1", ours, "dwave-samplers", theirs, f"mean energy {note}")
    best = anneal(num_reads=16, seed=0).min()
    for num_sweeps in (1000, 500):

        def run(num_sweeps=num_sweeps):
            return build(*arrays).map("anneal", num_chains=16, num_sweeps=num_sweeps).energy

        ours, theirs = best_times(run, lambda: anneal(num_reads=16, seed=0), repeats=3)
        note = f"best energy {run():.1f} and {best:.1f}"
        report(
            f"Annealing W1, 16 chains, {num_sweeps} sweeps", ours, "dwave-samplers", theirs, note
        )


def trws_against_a_plain_loop(num_iterations=20):
    """Early stopping cannot cut so few iterations short. Momentum makes our bound the higher."""
    arrays = W3.arrays()
    bounds = {}
    ours, theirs = best_times(
        lambda: bounds.update(
            ours=build(*arrays).map("trws", num_sweeps=num_iterations).lower_bound
        ),
        lambda: bounds.update(theirs=plain.trws(*plain.stack(*arrays), num_iterations)),
        repeats=2,
    )
    note = f"bounds {bounds['ours']:.1f} and {bounds['theirs']:.1f}"
    report(f"TRW-S on W3, {num_iterations} iterations", ours, "a plain numba loop", theirs, note)


class DoNothing(MCMCKernel):
    def __init__(self, labels):
        self.labels = labels
        self.transforms = {}

    @property
    def initial_params(self):
        return {"y": self.labels}

    def sample(self, params):
        return params


def under_stock_mcmc(num_sweeps=200):
    arrays = W1.arrays()
    options = {"num_samples": num_sweeps, "warmup_steps": 0}
    ours, bare, idle = best_times(
        lambda: run_mcmc(Gibbs(field_model), build(*arrays), **options),
        lambda: start_chains(build(*arrays)._potentials(), 1, np.random.default_rng(0)).sweep(
            np.ones(num_sweeps)
        ),
        lambda: run_mcmc(DoNothing(torch.zeros(W1.side, W1.side, dtype=torch.long)), **options),
        repeats=30,
    )
    report(
        f"W1, {num_sweeps} sweeps under stock MCMC",
        ours,
        "bare loop + idle MCMC",
        bare + idle,
        f"{ours / (bare + idle):.2f} times as long",
    )


if __name__ == "__main__":
    pin_to_one_core()
    pyro.set_rng_seed(0)
    against_a_plain_loop()
    against_thrml()
    against_dwave()
    trws_against_a_plain_loop()
    under_stock_mcmc()
