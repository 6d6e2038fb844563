import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("parallel.py")


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("context", "form"),
    [
        ("fork", "script"),
        pytest.param("forkserver", "script", marks=pytest.mark.long),
        pytest.param("spawn", "notebook", marks=pytest.mark.long),
    ],
)
def test_parallel_chains_finish_from_their_own_starts_with_the_trained_parameters(context, form):
    if context not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this platform has no {context}")
    source = [SCRIPT] if form == "script" else ["-c", SCRIPT.read_text(encoding="utf-8")]
    process = python(*source, context)
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    assert results["starts"] == [0, 1]
    assert results["x"] == pytest.approx(5, abs=0.1)
    assert abs(results["agreement"] - 0.5) < 4 * 0.5 / 20  # the chains are independent
    assert results["scored"] == [2, 3]
    if context == "fork":
        assert (results["first"], results["second"]) == ([0, 1, 0, 1], [1, 0, 0])
        assert results["left_over"] is None
        assert results["types"] == ["torch.int64", "torch.float32"]


def test_a_script_that_its_workers_would_run_again_is_refused(tmp_path):
    (tmp_path / "script.py").write_text(
        """
import pyro, torch
from pyro_disco import FactorGraph, Gibbs
torch.multiprocessing.cpu_count = lambda: 8
kernel = Gibbs(lambda: pyro.sample("y", FactorGraph(logits=torch.zeros(2, 2))))
pyro.infer.MCMC(kernel, 3, num_chains=2, mp_context="spawn", disable_progbar=True).run()
"""
    )
    assert "Put the script's work under `if __name__" in python(tmp_path / "script.py").stderr
