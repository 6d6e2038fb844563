import gzip

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pyro_disco import FactorGraph, ParallelTempering, VectorizedMCMC
from tests.graphs import field_model, ising, random_graph, run_mcmc

# P(rain), and P(traffic | rain) over three levels.
NETWORK = "BAYES\n2\n2 3\n2\n1 0\n2 0 1\n\n2\n0.8 0.2\n\n6\n0.5 0.5 0\n0.1 0.3 0.6\n"
JOINT = np.array([[0.4, 0.4, 0], [0.02, 0.06, 0.12]])
MINIMA = {"Grids_11": -387.894789, "Segmentation_11": 56.036789, "ObjectDetection_11": 241.359037}


def read(folder, model, evidence=None):
    (folder / "model.uai").write_bytes(model if isinstance(model, bytes) else model.encode())
    (folder / "model.evid").write_text(evidence or "")
    return FactorGraph.from_uai(folder / "model.uai", None if evidence is None else folder / "model.evid")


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
        gzip.compress(NETWORK.encode("utf-8-sig")),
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


@given(st.integers(0, 10**6), st.sampled_from([1, 1000]), st.sampled_from(["a.uai", "a.uai.gz"]))
def test_writing_then_reading_keeps_every_energy(tmp_path, seed, scale, name):
    graph, naive = random_graph(seed, 4, 3, (1, 2, 3), forbidden=0.1, clamped=1, scale=scale)
    graph.to_uai(tmp_path / name, evidence=tmp_path / "a.evid")
    for evidence in (None, tmp_path / "a.evid"):
        restored = FactorGraph.from_uai(tmp_path / name, evidence)
        assert_allclose(restored.energy(naive.labellings()), naive.energy(naive.labellings()), atol=1e-9)


def test_label_counts_survive_writing(tmp_path):
    read(tmp_path, NETWORK, "1 0 1").to_uai(tmp_path / "copy.uai", tmp_path / "copy.evid")
    assert (tmp_path / "copy.uai").read_text().splitlines()[:3] == ["MARKOV", "2", "2 3"]
    assert (tmp_path / "copy.evid").read_text() == "1 0 1\n"
    assert_allclose(joint(FactorGraph.from_uai(tmp_path / "copy.uai")), [[0, 0, 0], [0.1, 0.3, 0.6]])


def test_a_batch_cannot_be_written(tmp_path):
    with pytest.raises(ValueError, match="one graph"):
        ising(2, 0.1).expand((2,)).to_uai(tmp_path / "a.uai")


@pytest.mark.parametrize(
    ("model", "evidence", "message"),
    [
        ("", None, "line 1: the file ends in the header"),
        ("1 0 1", None, "line 1: a model starts with MARKOV or BAYES"),
        (NETWORK[:-5], None, "line 13: the file ends in the table of factor 1, which needs 6 values and has 5"),
        (gzip.compress(NETWORK.encode())[:-9], None, "cut-off gzip"),
        (NETWORK + "7", None, "line 14: 1 values are left over"),
        (NETWORK.replace("2 0 1", "2 0 2"), None, "line 6: the scope of factor 1 has '2'"),
        (NETWORK.replace("2 0 1", "2 0 0"), None, "line 6: .* lists a variable twice"),
        (NETWORK.replace("\n6\n", "\n5\n"), None, r"line 11: .* declares 5 entries, .* \(2, 3\) make 6"),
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


def published(data_folder, name):
    path = data_folder / "uai" / f"{name}.uai"
    graph = FactorGraph.from_uai(path, f"{path}.evid")
    marginals = np.array(path.with_suffix(".uai.MAR").read_text().split()[2:], float).reshape(-1, 1 + graph.num_labels)
    return graph, marginals[:, 1:], path.with_suffix(".uai.PR").read_text().split()[1]


@pytest.mark.parametrize("name", MINIMA)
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
    assert_allclose(mcmc.get_samples()["y"].mean(0, dtype=torch.float32), marginals[:, 1], atol=0.02)
