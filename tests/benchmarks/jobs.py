"""Each job runs on one thread, in a process of its own. Two run at once."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.benchmarks.data import data_folder


def show(title, figures):
    print(f"{title:<26}", *(f"{name} {value:.3g} " for name, value in figures.items()), flush=True)


def run_jobs(module, jobs):
    """Those that the arguments name, or all. Each is a list of steps."""
    data_folder("images")
    if sys.argv[1:2] == ["job"]:
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        for step in jobs[sys.argv[2]]:
            step()
    else:
        commands = [[sys.executable, "-m", module, "job", job] for job in sys.argv[1:] or jobs]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(subprocess.check_call, commands))
