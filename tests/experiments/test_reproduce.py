import json

import numpy as np
import pytest
from matplotlib.image import imread

from pyro_disco import FactorGraph
from pyro_disco.cli.main import EXPERIMENTS, main
from pyro_disco.experiments.estimates import Estimate
from pyro_disco.experiments.report import Report
from tests.experiments.files import write_nyu, write_stanford


@pytest.fixture
def reproduce(tmp_path, monkeypatch):
    monkeypatch.delenv("PYRO_DISCO_DATA", raising=False)

    def run(name, *options):
        main(["reproduce", name, "--quick", "--output", str(tmp_path / "out"), *map(str, options)])
        figures = list(tmp_path.glob("out/*.png"))
        assert figures
        assert all(imread(path).std() > 0.02 for path in figures)
        results = json.loads((tmp_path / "out/results.json").read_text())
        assert not any(table["comparable"] for table in results["tables"])
        return results, [table["rows"] for table in results["tables"]]

    return run


def test_toy_finds_the_grid_point_nearest_to_the_mixtures_mean(reproduce):
    _, tables = reproduce("toy")
    assert all(
        row["μ₁, μ₂, σ₁, σ₂"].startswith("1, 1, ") for rows in tables for row in rows.values()
    )


def test_hand_pose_runs_every_model_on_files_in_nyus_format(reproduce, tmp_path):
    write_nyu(tmp_path / "nyu")
    results, (settings, meu, mean, _, modes) = reproduce("hand-pose", "--data", tmp_path / "nyu")
    assert results["data"] == "NYU Hand Pose"
    assert (len(settings), len(meu), len(modes)) == (8, 10, 3)
    assert mean["BASE σ=1"]["MeJEE"] == mean["BASE σ=10"]["MeJEE"]
    assert meu["BASE σ=10"]["ProbLoss"]["value"] < meu["BASE σ=1"]["ProbLoss"]["value"]


def test_only_the_dtf_numbers_the_snakes(reproduce, capsys):
    _, (rows,) = reproduce("snakes")
    accuracies = {name: cell["value"] for name, cell in rows["Without the background"].items()}
    assert accuracies.pop("DTF") > 15 + max(accuracies.values())
    assert "Data: generated snakes" in capsys.readouterr().out


def test_characters_exports_the_problems_that_it_solved(reproduce, tmp_path):
    results, _ = reproduce("characters")
    energies = results["details"]["energies, DTF, paper's settings, small"][0]
    least = FactorGraph.from_uai(tmp_path / "out/uai/small_000.uai.gz").map("anneal").energy
    assert float(least) == pytest.approx(min(energies.values()), abs=0.05)


def test_body_parts_marks_the_papers_figures_as_not_comparable(reproduce, capsys):
    _, (rows, _) = reproduce("body-parts")
    assert all(row["Per part, %"]["value"] > 100 / 31 for row in rows.values())
    gaps = {name: row["Gap per 100 pixels"]["value"] for name, row in rows.items()}
    assert gaps["Forest unary"] == gaps["DTF unary"] == 0  # without pairs, the bound is the minimum
    assert 0 < gaps["DTF +1,5,20"] < 2  # three iterations leave a small part open
    printed = capsys.readouterr().out
    assert "[27.35]" in printed
    assert "from other data, and not comparable" in printed


@pytest.mark.filterwarnings("ignore:The 90% intervals of areas")  # it learns from four tiny images
def test_scenes_runs_on_files_in_stanfords_format(reproduce, tmp_path):
    write_stanford(tmp_path / "iccv09Data")
    results, (rows,) = reproduce("scenes", "--data", tmp_path)
    assert "Stanford" in results["data"]
    assert "folds 1 (in full: 5)" in results["reductions"]
    assert all(row["Per pixel"]["value"] > 80 for row in rows.values())


@pytest.mark.parametrize("name", EXPERIMENTS)
@pytest.mark.parametrize("place", ["missing", ".", "text.npz"])
def test_wrong_data_gets_a_message_and_writes_nothing(name, place, reproduce, tmp_path, capsys):
    (tmp_path / "text.npz").write_text("no arrays")
    with pytest.raises(SystemExit, match="2"):
        reproduce(name, "--data", tmp_path / place)
    assert ("Leave out --data" if name == "toy" else "Expected") in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("margins", "verdict"),
    [([1, 2, 1], "holds"), ([-1, -2, -1], "does not reproduce"), ([-1, 3, 1], "does not show")],
)
def test_a_finding_is_judged_by_its_standard_error(margins, verdict, tmp_path):
    report = Report("name", "default", 0, tmp_path)
    report.finding("claim", Estimate.mean(margins))
    assert json.loads((tmp_path / "results.json").read_text())["findings"][0]["verdict"].startswith(
        verdict
    )


def test_the_standard_error_over_runs_counts_both_test_units_and_seeds():
    rng = np.random.default_rng(0)
    margins = []
    for _ in range(1000):
        scores = rng.normal(0, 4, 20) + rng.normal(0, 1.5, (3, 1))
        mean = Estimate.over_runs([Estimate.mean(run) for run in scores])
        margins.append(mean - Estimate.mean(np.zeros(20)))
    variance = np.mean([margin.stderr**2 for margin in margins])
    assert variance == pytest.approx(4**2 / 20 + 1.5**2 / 3, 0.06)


def test_only_hand_pose_has_a_long_run(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["reproduce", "snakes", "--long"])
    assert "use --paper" in capsys.readouterr().err


def test_the_standard_error_of_a_ratio_agrees_with_the_bootstrap():
    rng = np.random.default_rng(0)
    counts = rng.integers(10, 400, 200)
    hits = rng.binomial(counts, rng.beta(4, 2, 200))
    draws = rng.integers(200, size=(4000, 200))
    assert Estimate.ratio(hits, counts).stderr == pytest.approx(
        (hits[draws].sum(1) / counts[draws].sum(1)).std(), 0.05
    )
