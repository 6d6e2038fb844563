import pytest
from matplotlib.image import imread

from pyro_disco.__main__ import main
from pyro_disco.experiments.demo import run_demo


@pytest.mark.filterwarnings("ignore:The 90% intervals of areas")  # it checks on very few digits
def test_the_quick_demo_prints_its_table_and_saves_its_figure(tmp_path, capsys):
    main(["demo", "--quick", "--output", str(tmp_path / "figure.png")])
    printed = capsys.readouterr().out
    assert all(
        part in printed for part in ("Random forest", "DISCO Net", "Decision Tree Field", "Usable")
    )
    assert imread(tmp_path / "figure.png").std() > 0.1


@pytest.mark.slow
def test_both_methods_beat_the_forest(tmp_path):
    forest, net, field = run_demo(tmp_path / "figure.png", seed=0, quick=False).values()
    assert max(net.energy, field.energy) < forest.energy
    assert field.brier < forest.brier
