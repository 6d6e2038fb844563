import matplotlib.pyplot as plt
import numpy as np
import pytest

from pyro_disco.images.measures.measurement import Measurement
from pyro_disco.plots import plot_draws, plot_measurement


@pytest.fixture(autouse=True)
def _no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_each_draw_is_outlined_where_its_boundary_lies():
    draws = np.stack([np.tile(np.arange(8) > edge, (6, 1)) for edge in (2, 5)])
    ax = plot_draws(np.zeros((3, 6, 8), np.uint8), 7 * draws)
    columns = [set(outline.get_paths()[0].vertices[:, 0]) for outline in ax.collections]
    assert columns == [{2.5}, {5.5}]
    with pytest.raises(ValueError, match="Pass its image"):
        plot_draws(np.zeros((5, 8)), draws)


def test_a_withheld_interval_neither_holds_nor_misses():
    measured = Measurement.of(np.arange(19) + np.array([[0], [np.nan], [200]]), 1, 0.9)
    ax = plot_measurement(measured, [5, 90, 210])
    assert ax.get_title() == "2 of 2 90% intervals hold the truth"
    assert not ax.collections[1].get_segments()


def test_intervals_that_miss_the_truth_stand_out():
    measured = Measurement.of(np.arange(19) + np.array([[0], [100], [200]]), 1, 0.9)
    ax = plot_measurement(measured, [5, 90, 210])
    assert ax.get_title() == "2 of 3 90% intervals hold the truth"
    assert ax.collections[1].get_segments()[0].tolist() == [[90, 100], [90, 118]]
    with pytest.raises(ValueError, match="label="):
        plot_measurement(measured, [5, 90])
