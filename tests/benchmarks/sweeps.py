"""Inference on one core against peers.

Our times run from the arrays, so building and packing are included.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pyro
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel

from pyro_disco import Gibbs
from pyro_disco.fields.solvers.feasibility import start_chains
from tests.benchmarks import peers, plain
from tests.benchmarks.timing import best_times, pin_to_one_core, report
from tests.benchmarks.workloads import BINARY, W1, W2, W3, build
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


def by_the_update():
    for name, workload, num_chains in [
        ("W1", W1, 1),
        ("W1, 16 chains", W1, 16),
        *((f"W2, {count} labels", replace(W2, num_labels=count), 1) for count in (3, 5, 7, 8)),
    ]:
        potentials = build(*workload.arrays())._potentials()
        chains = start_chains(potentials, num_chains, np.random.default_rng(0))
        runs = [partial(chains.sweep, np.full(20, temperature)) for temperature in (1, 1.0001)]
        at_one, beside = np.array(best_times(*runs)) / (20 * num_chains * workload.side**2) * 1e9
        print(f"{name}: {at_one:.1f} ns an update at temperature 1, and {beside:.1f} at others")


def against_dwave(num_repeats=6):
    """The time to its mean energy, by the quickest setting that beat it on another graph."""
    settings = [(1, count) for count in (100, 150, 200, 300, 400, 600, 1000)]
    settings += [(chains, count) for chains in (8, 16) for count in (12, 20, 30, 50, 80, 150, 300)]

    def timed(function):
        energies = []
        (seconds,) = best_times(lambda: energies.append(function()), repeats=num_repeats - 1)
        return seconds, np.mean(energies), np.std(energies, ddof=1)

    def ours(arrays, chains, sweeps):
        return timed(
            lambda: build(*arrays).map("anneal", num_chains=chains, num_sweeps=sweeps).energy
        )

    for name, make in BINARY.items():
        trial, arrays = make(1), make(0)
        results = sorted((*ours(trial, *setting), setting) for setting in settings)
        for reads in (1, 16):
            (_, goal, spread), (seconds, energy, _) = (
                timed(lambda anneal=anneal, reads=reads: anneal(num_reads=reads).min())
                for anneal in (peers.dwave_annealer(*trial), peers.dwave_annealer(*arrays))
            )
            setting = next(
                setting for _, reached, _, setting in results if reached <= goal - spread
            )
            our_seconds, our_energy, _ = ours(arrays, *setting)
            note = f"{setting[0]} × {setting[1]} sweeps; {our_energy:.0f} and {energy:.0f}"
            report(f"Annealing {name}", our_seconds, f"dwave, {reads} reads", seconds, note)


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
    by_the_update()
    against_a_plain_loop()
    against_thrml()
    against_dwave()
    trws_against_a_plain_loop()
    under_stock_mcmc()
