import bz2
import gzip
import lzma
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pyro_disco import FactorGraph, Factors, ParallelTempering, VectorizedMCMC
from pyro_disco.fields.uai import tokens
from tests.graphs import field_model, ising, random_graph, run_mcmc

# P(rain), and P(traffic | rain) over three levels.
NETWORK = "BAYES\n2\n2 3\n2\n1 0\n2 0 1\n\n2\n0.8 0.2\n\n6\n0.5 0.5 0\n0.1 0.3 0.6\n"
JOINT = np.array([[0.4, 0.4, 0], [0.02, 0.06, 0.12]])
NAMES = ["a.uai", "a.uai.gz", "a.uai.bz2", "a.uai.xz", "a.LG", "a.LG.gz", "a.lg.XZ"]
MINIMA = {"Grids_11": -387.894789, "Segmentation_11": 56.036789, "ObjectDetection_11": 241.359037}


def read(folder, model, evidence=None):
    (folder / "model.uai").write_bytes(model if isinstance(model, bytes) else model.encode())
    (folder / "model.evid").write_text(evidence or "")
    return FactorGraph.from_uai(
        folder / "model.uai", None if evidence is None else folder / "model.evid"
    )


def joint(graph):
    return graph.log_prob(np.moveaxis(np.indices((2, 3)), 0, -1)).exp()


@pytest.mark.parametrize(
    "text",
    [
        NETWORK,
        NETWORK.replace("BAYES", "markov"),
        NETWORK.replace("\n", "\r\n"),
        NETWORK.replace("\n", "\r"),
        NETWORK.replace("\n", " \t ").replace("0.5", "5E-1"),
        NETWORK.replace(" ", "\u00a0").strip(),
        NETWORK.encode("utf-8-sig"),
        NETWORK.encode("utf-16"),
        gzip.compress(NETWORK.encode("utf-8-sig"), mtime=0),
        bz2.compress(NETWORK.encode()),
        lzma.compress(NETWORK.encode()),
        "c made by tool #1\n" + NETWORK.replace("\n\n", "\n  c 2 tables\nc\n") + "c---",
    ],
)
def test_a_network_reads_the_same_however_it_was_saved(tmp_path, text):
    assert_allclose(joint(read(tmp_path, text)), JOINT)


@pytest.mark.parametrize("evidence", ["1 1 1", "1\n1 1 1\n"])
def test_evidence_conditions_the_model(tmp_path, evidence):
    graph = read(tmp_path, NETWORK, evidence)
    assert_allclose(graph.log_partition().exp(), 0.46)
    assert_allclose(graph.marginals()[0], [0.4 / 0.46, 0.06 / 0.46, 0])


def test_constant_factors_and_values_beyond_floats(tmp_path):
    graph = read(tmp_path, "MARKOV 1 2 2 0 1 0 1 3 2 1e-400 1e400")
    assert_allclose(graph.energy([[0], [1]]), 400 * np.log(10) * np.array([1, -1]) - np.log(3))


@given(st.integers(0, 10**6), st.sampled_from([1, 1000]), st.sampled_from(NAMES))
def test_writing_then_reading_keeps_every_energy(tmp_path, seed, scale, name):
    graph, naive = random_graph(seed, 4, 3, (1, 2, 3), forbidden=0.1, clamped=1, scale=scale)
    graph.to_uai(tmp_path / name, evidence=tmp_path / "a.evid")
    for evidence in (None, tmp_path / "a.evid"):
        restored = FactorGraph.from_uai(tmp_path / name, evidence)
        assert_allclose(
            restored.energy(naive.labellings()), naive.energy(naive.labellings()), atol=1e-9
        )


def test_label_counts_survive_writing(tmp_path):
    read(tmp_path, NETWORK, "1 0 1").to_uai(tmp_path / "copy.uai", tmp_path / "copy.evid")
    assert (tmp_path / "copy.uai").read_text().splitlines()[:3] == ["MARKOV", "2", "2 3"]
    assert (tmp_path / "copy.evid").read_text() == "1 0 1\n"
    assert_allclose(
        joint(FactorGraph.from_uai(tmp_path / "copy.uai")), [[0, 0, 0], [0.1, 0.3, 0.6]]
    )


def test_a_batch_cannot_be_written(tmp_path):
    with pytest.raises(ValueError, match="one graph"):
        ising(2, 0.1).expand((2,)).to_uai(tmp_path / "a.uai")


@pytest.mark.parametrize(
    ("model", "evidence", "message"),
    [
        ("", None, "line 1: the file ends in the header"),
        ("1 0 1", None, "line 1: a model starts with MARKOV or BAYES"),
        (
            NETWORK[:-5],
            None,
            "line 13: the file ends in the table of factor 1, which needs 6 values and has 5",
        ),
        (gzip.compress(NETWORK.encode(), mtime=0)[:-9], None, "cut-off gzip"),
        (bz2.compress(NETWORK.encode())[:-9], None, "cut-off bzip2"),
        (lzma.compress(NETWORK.encode())[:-9], None, "cut-off xz"),
        (b"BZh9" + bytes(50), None, "damaged or cut-off bzip2"),
        (NETWORK.replace("2 0 1", "2 0 1 # traffic"), None, "line 6: # .* pgmpy or pyAgrum"),
        ("c one\nc two\n" + NETWORK + "7", None, "line 16: 1 values are left over"),
        (NETWORK.replace("\n6\n", "\n6.0\n"), None, "line 11: .* '6.0' where an integer"),
        (NETWORK.replace("0.3", "-1e-400"), None, "line 13: .* '-1e-400'"),
        (NETWORK + "7", None, "line 14: 1 values are left over"),
        (NETWORK.replace("2 0 1", "2 0 2"), None, "line 6: the scope of factor 1 has '2'"),
        (NETWORK.replace("2 0 1", "2 0 0"), None, "line 6: .* lists a variable twice"),
        (
            NETWORK.replace("\n6\n", "\n5\n"),
            None,
            r"line 11: .* declares 5 entries, .* \(2, 3\) make 6",
        ),
        (NETWORK.replace("0.3", "-0.3"), None, "line 13: .* '-0.3' where a finite, non-negative"),
        (NETWORK.replace("0.3", "0,3"), None, "line 13: .* '0,3'"),
        (NETWORK.replace("0.3", "nan"), None, "line 13: .* 'nan'"),
        (NETWORK.replace("0.3", "inf"), None, "line 13: .* 'inf'"),
        ("MARKOV 2000000000 2", None, "needs 2,000,000,000 values and has 1"),
        ("MARKOV 1 2000000000 0", None, "pass the limit"),
        ("MARKOV 2 40000 40000 1 2 0 1 1600000000 1", None, "needs 1,600,000,000 values"),
        (NETWORK, "1 1 3", "model.evid, line 1: the label of variable 1 has '3'"),
        (NETWORK, "2 0 1 0 0", "two different labels"),
        (NETWORK, "1 0", "cut off"),
        (NETWORK, "2 0 1 1", "cut off, or holds several cases"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(tmp_path, model, evidence, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, model, evidence)


@pytest.mark.parametrize("block_length", [1, 7, 50])
@pytest.mark.parametrize("seed", range(3))
def test_the_blocks_of_a_long_file_may_end_anywhere(tmp_path, monkeypatch, block_length, seed):
    monkeypatch.setattr(tokens, "_BLOCK_LENGTH", block_length)
    graph, naive = random_graph(seed, 4, 3, (1, 2, 3), forbidden=0.1)
    graph.to_uai(tmp_path / "a.uai")
    restored = FactorGraph.from_uai(tmp_path / "a.uai")
    labels = naive.labellings()
    assert_allclose(restored.energy(labels), naive.energy(labels), atol=1e-9)
    with pytest.raises(ValueError, match=r"line 13: the table of factor 1 has '-0\.3'"):
        read(tmp_path, NETWORK.replace("0.3", "-0.3"))


def test_an_lg_file_holds_natural_logarithms(tmp_path):
    text = b"MARKOV 1 3 2 1 0 0 3 -2.5 -inf 800 1 1"
    (tmp_path / "a.LG.gz").write_bytes(gzip.compress(text, mtime=0))
    graph = FactorGraph.from_uai(tmp_path / "a.LG.gz")
    assert graph.energy([[0], [1], [2]]).tolist() == [1.5, np.inf, -801]
    (tmp_path / "a.LG").write_bytes(text.replace(b"-inf", b"inf"))
    with pytest.raises(ValueError, match="'inf' where -inf or a logarithm"):
        FactorGraph.from_uai(tmp_path / "a.LG")


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_the_name_chooses_what_is_written(tmp_path, suffix, module):
    path = tmp_path / f"a.LG.{suffix}"
    FactorGraph(energies=[[0.0, 2.0, np.inf]]).to_uai(path)
    assert module.decompress(path.read_bytes()) == b"MARKOV\n1\n3\n1\n1 0\n\n3\n0.0 -2.0 -inf\n"


def test_a_child_written_first_is_refused_unless_it_is_to_be_read_as_it_stands(tmp_path):
    text = NETWORK.replace("0.5 0.5 0\n0.1 0.3 0.6", "0.5 0.1 0.5 0.3 0 0.6")
    with pytest.raises(ValueError, match=r"factor 1 does not sum to 1 .* child first.*check_sums"):
        read(tmp_path, text)
    (path := tmp_path / "child_first.uai").write_text(text)
    graph = FactorGraph.from_uai(path, check_sums=False)
    assert_allclose(graph.log_partition().exp(), 0.8 * 1.1 + 0.2 * 0.9)


def test_rounded_probabilities_are_taken(tmp_path):
    graph = read(tmp_path, "BAYES 1 3 1 1 0 3 0.333 0.333 0.333")
    assert_allclose(graph.log_partition().exp(), 0.999)


@pytest.mark.parametrize("name", ["a.uai", "a.LG"])
@pytest.mark.parametrize("energy", [-9e29, -1e19, -701.5, 701.5, 1e19, 9e29])
def test_huge_energies_survive_writing(tmp_path, name, energy):
    pair = Factors([[0, 1]], energies=np.array([[0, energy], [0, 0]]))
    graph = FactorGraph(energies=np.array([[0, 0], [energy, 0]]), factors=[pair])
    graph.to_uai(tmp_path / name)
    restored = FactorGraph.from_uai(tmp_path / name)
    assert restored.energy([[0, 1], [1, 0], [1, 1]]).tolist() == [energy, energy, 0]


def test_a_wrong_name_for_the_evidence_leaves_the_model_alone(tmp_path):
    graph = read(tmp_path, NETWORK)
    path = tmp_path / "model.uai"
    for evidence in (path, f"{tmp_path}/../{tmp_path.name}/model.uai"):
        with pytest.raises(ValueError, match="the same file"):
            graph.to_uai(path, evidence)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        graph.to_uai(path, tmp_path / "missing" / "a.evid")
    assert path.read_text() == NETWORK


CAPPED = """
import resource, sys, psutil
from pyro_disco import FactorGraph
cap = psutil.Process().memory_info().vms + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        print(FactorGraph.from_uai(path).num_labels)
    except MemoryError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_under_a_cap_a_graph_takes_its_own_size_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "fits").write_text("MARKOV 1 16777216 0")
    (tmp_path / "huge").write_text("MARKOV 1 134217728 0")
    command = [sys.executable, "-c", CAPPED, tmp_path / "fits", tmp_path / "huge"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines[0] == "16777216"
    assert "134,217,728 labels, would take 1.2 GB" in lines[1]


def published(data_folder, name):
    path = data_folder / "uai" / f"{name}.uai"
    graph = FactorGraph.from_uai(path, f"{path}.evid")
    words = path.with_suffix(".uai.MAR").read_text().split()
    marginals = np.array(words[2:], float).reshape(-1, 1 + graph.num_labels)
    log10_partition = path.with_suffix(".uai.PR").read_text().split()[1]
    return graph, marginals[:, 1:], log10_partition


@pytest.mark.parametrize(
    "name",
    ["Grids_11", "Segmentation_11", pytest.param("ObjectDetection_11", marks=pytest.mark.slow)],
)
def test_exact_inference_gives_the_published_answers(data_folder, name):
    graph, marginals, log10_partition = published(data_folder, name)
    assert_allclose(graph.marginals("exact"), marginals, atol=1e-5)
    assert f"{graph.log_partition() / np.log(10):.6g}" == log10_partition
    assert graph.map().energy.item() == pytest.approx(MINIMA[name], abs=1e-5)
    best = graph.map("trws")
    assert best.lower_bound - 1e-3 <= MINIMA[name] <= best.energy + 1e-3


def test_importance_sampling_on_the_frustrated_grid(data_folder):
    graph = published(data_folder, "Grids_11")[0]
    assert abs(graph.estimate_log_partition().value - graph.log_partition()) < 0.1


def test_tempering_on_the_frustrated_grid(data_folder):
    graph, marginals, _ = published(data_folder, "Grids_11")
    options = {"num_samples": 10_000, "warmup_steps": 1000, "num_chains": 16, "thinning": 2}
    mcmc = run_mcmc(ParallelTempering(field_model), graph, runner=VectorizedMCMC, **options)
    assert_allclose(
        mcmc.get_samples()["y"].mean(0, dtype=torch.float32), marginals[:, 1], atol=0.02
    )
