"""Upgrades, memory caps, code pages and logs."""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyro_disco
from pyro_disco import DecisionTreeField, Gibbs, VectorizedMCMC
from pyro_disco.__main__ import main
from pyro_disco.diagnostics.lazy_arviz import import_arviz
from pyro_disco.runtime.jit import SOURCES
from pyro_disco.runtime.memory import memory_left
from pyro_disco.runtime.ranks import Team
from tests.graphs import field_model, ising

PACKAGE = Path(pyro_disco.__file__).parent
LOOP = """
from pyro_disco.runtime.jit import compiled
from pyro_disco.trees.compiled.helper import answer

@compiled
def loop():
    return answer()
"""
HELPER = """
from pyro_disco.runtime.jit import inlined

@inlined
def answer():
    return {}
"""


def test_an_upgrade_in_place_recompiles_a_loop_whose_helper_changed(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "pyro_disco", ignore=shutil.ignore_patterns("__pycache__"))
    folder = tmp_path / "pyro_disco/trees/compiled"
    (folder / "loop.py").write_text(LOOP)
    code = (
        "from pyro_disco.trees.compiled.loop import loop; print(loop(), len(loop.stats.cache_hits))"
    )
    outputs = []
    for answer in (1, 1, 22):
        (folder / "helper.py").write_text(HELPER.format(answer))
        outputs.append(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split())
    assert outputs == [[b"1", b"0"], [b"1", b"1"], [b"22", b"0"]]


def test_compiled_files_take_nothing_from_files_that_the_cache_does_not_follow():
    paths = [path for pattern in SOURCES for path in PACKAGE.glob(pattern)]
    modules = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in paths}
    sources = "".join(path.read_text(encoding="utf-8") for path in paths)
    imported = re.findall(r"^(?:from|import) (pyro_disco\S*)", sources, re.MULTILINE)
    assert imported
    assert set(imported) <= modules | {"pyro_disco.runtime.compiling"}  # which only watches


@pytest.fixture
def cap_memory():
    """Leave the process this many more bytes of address space."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces the limit")
    import resource

    import psutil

    limits = resource.getrlimit(resource.RLIMIT_AS)
    process = psutil.Process()
    yield lambda size: resource.setrlimit(
        resource.RLIMIT_AS, (process.memory_info().vms + size, limits[1])
    )
    resource.setrlimit(resource.RLIMIT_AS, limits)


def test_many_exact_draws_take_little_more_than_their_own_size(cap_memory):
    graph = ising(2, 0.0, field=0.5)
    graph.sample((10**5,))
    cap_memory(150 * 10**6)
    assert memory_left() <= 150 * 10**6
    draws = graph.sample((2 * 10**6,))  # 64 MB
    assert draws.numpy().mean() == pytest.approx(1 / (1 + np.exp(-1)), abs=1e-3)
    with pytest.raises(MemoryError, match="Draw fewer"):
        graph.sample((10**7,))


@pytest.mark.filterwarnings("ignore:labels holds 256 values")
def test_tables_of_many_classes_are_refused_before_any_training(cap_memory, monkeypatch):
    labels = np.arange(512).reshape(2, 16, 16) % 256
    dtf = DecisionTreeField(classes=range(256), progress=False)
    monkeypatch.delattr("pyro_disco.trees.training.fit.fit_stage")
    cap_memory(4 * 10**9)
    with pytest.raises(MemoryError, match="Use fewer classes"):
        dtf.fit(labels / 255, labels)


def test_the_command_line_writes_to_a_windows_code_page(monkeypatch, tmp_path):
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    monkeypatch.setattr("pyro_disco.experiments.toy.run", lambda *arguments: print("γ ↑"))
    main(["reproduce", "toy", "--output", str(tmp_path)])
    assert stdout.buffer.getvalue().startswith(rb"\u03b3 \u2191")


def test_a_cache_folder_that_arviz_cannot_write_gets_a_remedy(monkeypatch, tmp_path):
    (tmp_path / "arviz.py").write_text("raise PermissionError(13, 'Permission denied', '.cache')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "arviz", raising=False)
    with pytest.raises(OSError, match="XDG_CACHE_HOME"):
        import_arviz()


@pytest.mark.parametrize(
    ("backends", "sends_from_cpu"), [("cpu:gloo,cuda:nccl", True), ("cuda:nccl", False)]
)
def test_a_group_of_undefined_backend_is_judged_by_its_devices(
    monkeypatch, backends, sends_from_cpu
):
    answers = {"is_initialized": True, "get_backend": "undefined", "get_backend_config": backends}
    for name, answer in (answers | {"get_rank": 1, "get_world_size": 2}).items():
        monkeypatch.setattr(f"torch.distributed.{name}", lambda *group, answer=answer: answer)
    if sends_from_cpu:
        assert Team.asked_for(True).size == 2
    else:
        with pytest.raises(ValueError, match="gloo"):
            Team.asked_for(True)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_in_a_terminal(monkeypatch, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    VectorizedMCMC(Gibbs(field_model), 5).run(ising(2, 0.1))
    assert ("Sampling" in stderr.getvalue()) == is_terminal
