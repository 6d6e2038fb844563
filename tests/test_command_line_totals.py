"""Plates, wells, totals, overlays and new batches on the command line."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from scipy.ndimage import binary_erosion, gaussian_filter
from scipy.special import expit

from pyro_disco import DiscoField, load, save
from tests.segmentation.toys import wells
from tests.test_command_line import read_table, run

pytestmark = pytest.mark.filterwarnings("ignore:The (90% )?intervals")

PLATES = np.repeat(["p1", "p2", "p3", "p4"], 6)
WELLS = np.tile(np.repeat(["A1", "=B2"], 3), 4)
NAMES = [f"{plate}/{well}/{n}" for n, (plate, well) in enumerate(zip(PLATES, WELLS, strict=True))]
IMAGES, MASKS = wells(24, lean=np.repeat([-0.2, 0, 0.1, 0.2], 6), shape=(24, 24))
PREDICT = "predict model images -o out --totals totals.csv"


def write(folder, names, arrays):
    for name, array in zip(names, arrays, strict=True):
        path = Path(folder, f"{name}.tif")
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, array)


@pytest.fixture(scope="module")
def field():
    return DiscoField(random_state=0).fit(IMAGES, MASKS, groups=PLATES)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(field, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(field, "model")
    write("images", NAMES, IMAGES)
    write("masks", NAMES, MASKS.astype(np.uint8))


@pytest.mark.parametrize("source", ["folders", "layout.csv"])
def test_totals_by_well_are_those_of_python(field, source):
    rows = [
        f"{n}.TIF,{well},{plate}" for n, (plate, well) in enumerate(zip(PLATES, WELLS, strict=True))
    ]
    Path("layout.csv").write_text("\n".join(["File,Well,Group", *rows]), "utf-8-sig")
    assert run("predict model images -o out --recursive --table areas.csv") == 0
    assert run(f"{PREDICT} --recursive --groups {source} --wells {source}") == 0
    table = [row for row in read_table("totals.csv") if row["class"] == "1"]
    assert [row["images"] for row in table] == ["3"] * 8 + ["24"]
    assert table[0]["well"] == ("p1/=B2" if source == "folders" else "'=B2")
    for quantity in ("area", "count"):
        measured = field.measure(IMAGES, quantity, label=1, groups=PLATES)
        totals = measured.total(by=list(zip(PLATES, WELLS, strict=True))), measured.total()
        for end, slack in (("mean", 0.1), ("low", 1.1), ("high", 1.1)):
            found = [float(row[f"{quantity}_{end}".removesuffix("_mean")]) for row in table]
            expected = np.hstack([getattr(total, end) for total in totals])
            assert found == pytest.approx(expected, abs=slack)


def test_a_well_with_a_damaged_file_gets_no_total():
    Path("images", f"{NAMES[0]}.tif").write_bytes(b"cut")
    assert run(f"{PREDICT} --wells folders") == 1
    blank = {row["well"] for row in read_table("totals.csv") if not row["area"]}
    assert blank == {"p1/A1", ""}


def test_no_table_of_totals_is_lost(capsys):
    assert run("predict model images/p1/A1 -o out --totals totals.csv") == 0
    assert run("predict model images/p1/A1 -o out --totals totals.csv") == 0
    before = Path("totals.csv").read_bytes()
    assert run("predict model images/p2/A1 -o out --totals totals.csv") == 2
    assert "sums other images" in capsys.readouterr().err
    assert Path("totals.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("file,well\n0,a", "23 files, such as"),
        ("file;well\n0;a", "with commas"),
        ("file,well\n0,a\n0.tif,b", "the wells ['a', 'b']"),
    ],
)
def test_a_layout_must_give_each_file_one_well(layout, message, capsys):
    Path("layout.csv").write_text(layout)
    assert run(f"{PREDICT} --recursive --wells layout.csv") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("cell", ["{}_0.5uM", "new/{}_0.5uM.tif", "C:\\data\\new\\{}_0.5uM.TIF"])
def test_a_layout_may_name_files_as_people_do(cell):
    write("new", ["a_0.5uM", "b_0.5uM"], IMAGES[:2])
    Path("layout.csv").write_text(f"file,well\n{cell.format('a')},A1\n{cell.format('b')},B2")
    assert run("predict model new -o out --totals totals.csv --wells layout.csv") == 0
    assert [row["well"] for row in read_table("totals.csv")[::2]] == ["A1", "B2", ""]


def test_fit_holds_out_the_folders_as_groups():
    assert run("fit images masks -o fitted --groups folders") == 0
    assert load("fitted")._errors.has_groups
    assert load("fitted").validation_.num_images == 24


def test_an_overlay_shows_the_outline_and_the_doubtful_band(field):
    assert run("predict model images/p1/A1/0.tif -o out --overlays") == 0
    red, green, blue = np.moveaxis(np.asarray(Image.open("out/0_overlay.png"), int), -1, 0)
    inside = field.predict(IMAGES[0]) == 1
    outline = inside & ~binary_erosion(inside, border_value=1)
    assert_array_equal(red > blue, outline)
    assert_array_equal(blue > green, (field.predict_proba(IMAGES[0]).max(-1) < 0.95) & ~outline)


def test_a_new_batch_is_noticed_and_adapted_to(capsys):
    images, masks = wells(12, 1, shape=(24, 24))
    names = [f"new{n}" for n in range(12)]
    write("new", names, gaussian_filter(images, (0, 2, 2)))
    assert run("predict model new -o out --table areas.csv") == 0
    assert np.median([float(row["unlikeness"]) for row in read_table("areas.csv")]) > 1.5
    printed = capsys.readouterr().out
    chosen = [n for n, name in enumerate(names) if f" {name}.tif," in printed]
    write("labelled", [names[n] for n in chosen], masks[chosen].astype(np.uint8))
    assert run("adapt model new labelled -o model") == 2
    assert run("adapt model new labelled -o adapted") == 0
    assert load("adapted").validation_.num_images == 5
    assert run("predict adapted new -o again --table again.csv") == 0
    assert np.median([float(row["unlikeness"]) for row in read_table("again.csv")]) < 1


def test_another_tools_maps_can_be_the_images():
    write("maps", [f"{name}_Probabilities" for name in NAMES], expit(8 * IMAGES))
    assert run("fit maps masks -o fitted --recursive --method probabilities") == 0
    assert run("predict fitted maps -o out --recursive --totals totals.csv") == 0
    total = read_table("totals.csv")[-1]
    assert float(total["area_low"]) < MASKS.sum() < float(total["area_high"])
