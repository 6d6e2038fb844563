"""How fast UAI files are read, and how close the approximate methods come on a frustrated grid."""

import math
import re
import tempfile
import time
import timeit
import tracemalloc
from pathlib import Path

import numpy as np
import pyro

from pyro_disco import FactorGraph, Factors, Gibbs, ParallelTempering, VectorizedMCMC
from tests.benchmarks.data import data_folder
from tests.graphs import field_model, run_mcmc


def marginal_error(kernel, graph):
    options = {"num_samples": 10_000, "warmup_steps": 1000, "num_chains": 16, "thinning": 2}
    draws = run_mcmc(kernel(field_model), graph, runner=VectorizedMCMC, **options).draws["y"]
    return abs(draws.mean((0, 1)) - graph.marginals()[:, 1].numpy()).max()


def read_naively(path):
    """A word at a time, with no checks and no graph."""
    words = iter(path.read_text().split()[1:])
    counts = [int(next(words)) for _ in range(int(next(words)))]
    scopes = [[int(next(words)) for _ in range(int(next(words)))] for _ in range(int(next(words)))]
    tables = [[-math.log(float(next(words))) for _ in range(int(next(words)))] for _ in scopes]
    return counts, scopes, tables


def write_grid(path, side, num_labels):
    """Every factor has its own table, with six digits an entry as in the competitions' files."""
    rng = np.random.default_rng(0)
    pixels = np.arange(side * side).reshape(side, side)
    firsts = np.append(pixels[:, :-1], pixels[:-1])
    seconds = np.append(pixels[:, 1:], pixels[1:])
    tables = rng.normal(size=(len(firsts), num_labels, num_labels))
    pairs = Factors(np.column_stack([firsts, seconds]), energies=tables)
    FactorGraph(energies=rng.normal(size=(side * side, num_labels)), factors=[pairs]).to_uai(path)
    path.write_text(re.sub(r"(\.\d{5})\d+", r"\1", path.read_text()))


def report_reading(name, path):
    def seconds(read):
        return min(timeit.repeat(lambda: read(path), timer=time.process_time, number=1, repeat=3))

    mebibytes = path.stat().st_size / 2**20
    ours = seconds(FactorGraph.from_uai)
    naive = seconds(read_naively)
    tracemalloc.start()
    FactorGraph.from_uai(path)
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    print(
        f"Reading {name}, {mebibytes:.1f} MiB: {naive / ours:.1f} times the naive reader's rate; "
        f"{ours / mebibytes:.3f} s and {megabytes / mebibytes:.1f} MB a MiB"
    )


def report_reading_rates():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "grid.uai"
        write_grid(path, side=200, num_labels=2)
        report_reading("many small tables", path)
        write_grid(path, side=2, num_labels=400)
        report_reading("four large tables", path)


if __name__ == "__main__":
    report_reading_rates()
    graph = FactorGraph.from_uai(data_folder("uai") / "Grids_11.uai")
    rows = []
    for seed in range(5):
        pyro.set_rng_seed(seed)
        value, stderr = graph.estimate_log_partition()
        errors = [marginal_error(kernel, graph) for kernel in (ParallelTempering, Gibbs)]
        rows.append([*errors, abs(value - graph.log_partition()), stderr])
    names = [
        "ParallelTempering, largest marginal error",
        "Gibbs, the same",
        "AIS error",
        "AIS standard error",
    ]
    for name, column in zip(names, np.array(rows).T, strict=True):
        print(f"Grids_11, {name}: {column.min():.3f} to {column.max():.3f} over {len(rows)} seeds")
