"""How close the approximate methods come on a frustrated grid, over several seeds."""

import numpy as np
import pyro

from pyro_disco import FactorGraph, Gibbs, ParallelTempering, VectorizedMCMC
from tests.benchmarks.data import data_folder
from tests.graphs import field_model, run_mcmc


def marginal_error(kernel, graph):
    options = {"num_samples": 10_000, "warmup_steps": 1000, "num_chains": 16, "thinning": 2}
    draws = run_mcmc(kernel(field_model), graph, runner=VectorizedMCMC, **options).draws["y"]
    return abs(draws.mean((0, 1)) - graph.marginals()[:, 1].numpy()).max()


if __name__ == "__main__":
    graph, rows = FactorGraph.from_uai(data_folder("uai") / "Grids_11.uai"), []
    for seed in range(5):
        pyro.set_rng_seed(seed)
        value, stderr = graph.estimate_log_partition()
        errors = [marginal_error(kernel, graph) for kernel in (ParallelTempering, Gibbs)]
        rows.append([*errors, abs(value - graph.log_partition()), stderr])
    names = ["ParallelTempering, largest marginal error", "Gibbs, the same", "AIS error", "AIS standard error"]
    for name, column in zip(names, np.array(rows).T, strict=True):
        print(f"Grids_11, {name}: {column.min():.3f} to {column.max():.3f} over {len(rows)} seeds")
