"""From folders of images and masks to a table."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from pyro_disco import load, save
from pyro_disco.cli import labelling
from pyro_disco.cli.folders import pair_up
from pyro_disco.cli.main import main
from tests.distributed.launch import torchrun
from tests.trees.toys import blocks, cubes, quick_field, volume_field

IMAGES, LABELS = blocks(6, channels=1, noise=20)
MASKS = np.array([0, 200], np.uint8)[LABELS]


def run(command):
    try:
        main(command.split())
    except SystemExit as stop:
        return stop.code
    return 0


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, image in files.items():
        Image.fromarray(image).save(folder / name)


def read_table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def field():
    return quick_field().fit(IMAGES, MASKS)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(field, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(field, "model")
    write(Path("images"), {f"Cell{n}.tif": image for n, image in enumerate(IMAGES)})
    write(Path("masks"), {f"cell{n}_Mask.PNG": mask for n, mask in enumerate(MASKS)})


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("a.ome.tif", "A.png"),
        ("001_image.png", "001_annotation.png"),
        ("img_7.jpg", "mask_7.png"),
        ("é.png", "e\u0301-seg.png"),
        ("a.ome.tif", "a.ome_cp_masks.tif"),
        ("b.tif", "b.tif.png"),
        ("c.tif", "c_Simple Segmentation.tif"),
        ("a_mask.png", "a_mask_mask.png"),
    ],
)
def test_files_pair_by_name(image, mask):
    image, lone_image, mask, lone_mask = map(Path, [image, "x.png", mask, "y.png"])
    found = pair_up([image, lone_image], [lone_mask, mask])
    assert found == ([(image, mask)], [lone_image, lone_mask])


def test_one_folder_may_hold_both_and_a_tie_is_refused():
    files = list(map(Path, ["a.png", "a_mask.png", "b.png", "b_mask.png"]))
    assert pair_up(files, files).pairs == [tuple(files[:2]), tuple(files[2:])]
    with pytest.raises(ValueError, match="not clear which"):
        pair_up([Path("a.png"), Path("a.tif")], files[1:2])


@pytest.mark.parametrize("method", ["disco-field", "trees"])
def test_fit_lists_the_unpaired_and_ends_with_its_report(method, capsys):
    write(Path("images"), {"lone.png": IMAGES[0]})
    Path("images/._Cell0.tif").write_bytes(b"hidden")
    assert run(f"fit images masks -o new --method {method} --encoder none") == 0
    out, err = capsys.readouterr()
    assert "Brier score" in out
    assert "lone.png" in err
    assert "._" not in err
    assert (load("new").predict(IMAGES) == MASKS).mean() > 0.98


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit images nowhere -o new", "nowhere does not exist"),
        ("fit images masks -o images/Cell0.tif", "one of the inputs"),
        ("fit images masks -o notes.txt", "is no model"),
        ("fit images masks -o new --encoder ./gone", "but there is no gone"),
        ("fit images masks -o new --method trees --encoder images", "takes no encoder"),
        ("fit masks images -o new", "give the images first"),
        ("fit images masks -o new --classes 0 7", "holds 200"),
        ("predict model images -o out --channels a b", "takes 1 channels"),
        ("fit images masks -o no/new", "does not exist"),
        ("predict model images -o images/../images", "holds the images"),
        ("predict model images -o out --table model", "one of the inputs"),
        ("predict model images -o out --table masks/cell0_Mask.PNG", "not from this command"),
        ("predict images/Cell0.tif images -o out", "no pyro_disco model"),
    ],
)
def test_mistakes_get_a_message(arguments, message, capsys):
    Path("notes.txt").write_text("mine")
    assert run(arguments) == 2
    assert Path("notes.txt").read_text() == "mine"
    assert message in capsys.readouterr().err


def test_fit_names_the_file_that_is_wrong(capsys):
    write(Path("masks"), {"cell3_Mask.PNG": MASKS[3, :8]})
    assert run("fit images masks -o new") == 2
    assert "Cell3.tif has shape" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:No image was held out")
def test_predict_writes_what_python_gives_and_goes_on_past_a_damaged_file(capsys):
    Path("images/Cell2.tif").write_bytes(Path("images/Cell2.tif").read_bytes()[:60])
    shutil.copy("images/Cell0.tif", "images/=1+1,é.tif")
    assert run("predict model images -o out --probabilities --table areas.csv") == 1
    assert "Cell2.tif" in capsys.readouterr().err

    model = load("model")
    assert_array_equal(Image.open("out/Cell5_mask.png"), model.predict(IMAGES[5]))
    probabilities = np.moveaxis(tifffile.imread("out/Cell5_probabilities.tif"), 0, -1)
    assert_allclose(probabilities, model.predict_proba(IMAGES[5]))
    rows = read_table("areas.csv")
    assert [row["file"] for row in rows[:4]] == ["'=1+1,é.tif"] * 2 + ["Cell0.tif"] * 2
    assert (len(rows), rows[-1]["class"]) == (12, "200")
    assert "unchecked" in rows[-1]["warning"]
    for quantity in ("area", "count"):
        measured = model.measure(IMAGES[5], quantity, label=200)
        found = [float(rows[-1][quantity + end]) for end in ("", "_low", "_high")]
        assert_allclose(found, [measured.mean, measured.low, measured.high], atol=1)


def test_finished_images_are_not_redone_but_changed_ones_are(monkeypatch):
    analyse = labelling.predict_each
    done = []

    def interrupted_once(model, path, *arguments):
        done.append(path.name)
        if len(done) == 3:
            raise KeyboardInterrupt
        return analyse(model, path, *arguments)

    monkeypatch.setattr(labelling, "predict_each", interrupted_once)
    command = "predict model images -o out --table areas.csv"
    assert run(command) == 130
    assert run(command) == 0
    assert (len(done), len(read_table("areas.csv"))) == (7, 12)
    write(Path("images"), {"Cell0.tif": IMAGES[1, :12]})
    Path("out/Cell4_mask.png").unlink()
    run(command)
    assert done[7:] == ["Cell0.tif", "Cell4.tif"]
    save(quick_field(random_state=1).fit(IMAGES, MASKS), "model")
    run(command)
    assert len(done) == 15


def test_a_strangers_file_is_not_overwritten(capsys):
    write(Path("out"), {"Cell1_mask.png": 0 * MASKS[0]})
    assert run("predict model images -o out") == 1
    assert "not from this command" in capsys.readouterr().err
    assert not np.any(Image.open("out/Cell1_mask.png"))


def test_edited_results_and_those_of_another_folder_stay(capsys):
    run("predict model images -o out")
    write(Path("out"), {"Cell1_mask.png": 0 * MASKS[0]})
    assert run("predict model images -o out --probabilities") == 1
    assert not np.any(Image.open("out/Cell1_mask.png"))
    write(Path("later"), {"Cell0.tif": IMAGES[3], "new.png": IMAGES[0], "new_mask.png": MASKS[0]})
    assert run("predict model later -o out") == 1
    out, err = capsys.readouterr()
    assert "results for another Cell0.tif" in err
    assert "1 of 2 files" in out


def test_a_table_loses_neither_a_note_nor_another_folders_rows(capsys):
    write(Path("later"), {"new.png": IMAGES[0]})
    for images in ("images", "later", "images/Cell2.tif"):
        assert run(f"predict model {images} -o out --table t.csv") == 0
    assert len(read_table("t.csv")) == 14
    table = Path("t.csv").read_bytes()
    assert run("predict model later -o elsewhere --table t.csv") == 2
    save(quick_field(random_state=1).fit(IMAGES, MASKS), "other")
    assert run("predict other later -o out --table t.csv") == 2
    assert "another model's rows" in capsys.readouterr().err
    write(Path("later"), {"Cell0.tif": IMAGES[3]})
    assert run("predict model later -o out --table t.csv") == 1
    assert sorted(Path("t.csv").read_bytes().splitlines()) == sorted(table.splitlines())
    Path("t.csv").write_bytes(table + b"Cell2.tif is out of focus")
    assert run("predict model images -o out --table t.csv") == 2
    assert Path("t.csv").read_bytes().endswith(b"out of focus")


def test_a_table_counts_each_image_once_through_renaming_and_failure():
    command = "predict model {} -o out --table t.csv"
    run(command.format("images"))
    Path("images/Cell0.tif").rename("images/first.tif")
    Path("images").rename("moved")
    assert run(command.format("moved")) == 0
    write(Path("moved"), {"Cell2.tif": IMAGES[0]})
    assert run(command.format("moved")) == 0
    rows = read_table("t.csv")
    assert len(rows) == 12
    write(Path("out"), {"Cell1_mask.png": 0 * MASKS[0]})
    assert run(command.format("moved --probabilities")) == 1
    assert read_table("t.csv") == rows


def test_a_file_is_known_by_its_content_and_not_by_its_size_and_time():
    run("predict model images/Cell0.tif -o out")
    before = Path("images/Cell0.tif").stat()
    for folder in ("plate2", "images"):
        write(Path(folder), {"Cell0.tif": IMAGES[1]})
        os.utime(f"{folder}/Cell0.tif", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run("predict model plate2 -o out") == 1
    assert run("predict model images/Cell0.tif -o out") == 0
    assert_array_equal(Image.open("out/Cell0_mask.png"), load("model").predict(IMAGES[1]))


def test_what_is_left_out_is_named_and_sub_folders_can_be_labelled(capsys):
    write(Path("images/day2"), {"Cell0.tif": IMAGES[1]})
    write(Path("images"), {"Cell1_manual.png": IMAGES[1]})
    Path("images/scan.czi").touch()
    assert run("predict model images -o images/out") == 0
    err = capsys.readouterr().err
    assert all(name in err for name in ("day2", "--recursive", "Cell1_manual.png", "scan.czi"))
    assert run("predict model images -o images/out --recursive --table t.csv") == 0
    assert [row["file"] for row in read_table("t.csv")[10::2]] == ["Cell5.tif", "day2/Cell0.tif"]
    expected = load("model").predict(IMAGES[1])
    assert_array_equal(Image.open("images/out/day2/Cell0_mask.png"), expected)


def test_a_second_run_on_a_folder_is_refused_while_the_first_lasts(capsys):
    Path("out/.pyro-disco").mkdir(parents=True)
    holder = (
        "import filelock; x = filelock.FileLock('out/.pyro-disco/lock').acquire(); input('\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder], **pipes) as first:
        first.stdout.readline()
        assert run("predict model images -o out") == 2
        first.kill()
    assert "Another run" in capsys.readouterr().err
    assert run("predict model images -o out") == 0


def test_pairing_looks_at_each_file_a_few_times():
    class Counted(type(Path())):
        looks = 0

        def __hash__(self):
            Counted.looks += 1
            return super().__hash__()

    files = [Counted(f"{n}{end}.png") for n in range(200) for end in ("", "_mask")]
    assert len(pair_up(files, files).pairs) == 200
    assert Counted.looks < 20 * len(files)


def test_a_written_mask_overlays_its_image_and_keeps_its_holes():
    image = IMAGES[0, :, :12].copy()
    image[:3] = 0
    tifffile.imwrite("a.tif", image, extratags=[(274, "H", 1, 6), (42113, "s", 0, "0")])
    assert run("predict model a.tif -o out --probabilities") == 0
    stored = tifffile.imread("out/a_mask.tif")
    assert (stored == np.where(image, MASKS[0, :, :12].astype(int), -1)).mean() > 0.97
    assert tifffile.imread("out/a_probabilities.tif").shape == (2, 16, 12)
    assert load("model").evaluate("a.tif", "out/a_mask.tif").accuracy == 1


def test_classes_and_channels_can_be_named():
    for n, (image, mask) in enumerate(zip(IMAGES, MASKS, strict=True)):
        Path(f"masks/cell{n}_Mask.PNG").unlink()
        Image.fromarray(np.dstack([mask, 0 * mask, 0 * mask])).save(
            f"masks/cell{n}.jpg", subsampling=0
        )
        metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}}
        tifffile.imwrite(f"images/Cell{n}.tif", [image, ~image], ome=True, metadata=metadata)
    assert run("fit images masks -o model --method trees") == 2
    assert run("fit images masks -o model --method trees --classes #000000 #c80000") == 0
    metadata = {"axes": "CYX", "Channel": {"Name": ["FITC", "Hoechst"]}}
    tifffile.imwrite("a.tif", [~IMAGES[0], IMAGES[0]], ome=True, metadata=metadata)
    assert run("predict model a.tif -o out") == 1
    assert run("predict model a.tif -o out --channels Hoechst FITC") == 0
    assert (np.array(Image.open("out/a_mask.png"))[..., 0] == MASKS[0]).mean() > 0.97


def test_objects_are_numbered_and_unknown_pixels_stay_unknown():
    numbered = (LABELS * (1 + np.arange(16) // 8)).astype(np.uint8)
    numbered[:, :4] = 255
    write(Path("masks"), {f"cell{n}_Mask.PNG": mask for n, mask in enumerate(numbered)})
    assert run("fit images masks -o new --method trees --objects --ignore-label 0xFF") == 0
    predicted = load("new").predict(IMAGES)
    assert ((predicted > 0) == LABELS).mean() > 0.97
    assert 1 < predicted.max() < 255


def test_stacks_volumes_and_colours_are_written_whole():
    colours = np.array([[0, 0, 90], [255, 0, 0]], np.uint8)
    save(quick_field().fit(IMAGES, colours[LABELS]), "model")
    tifffile.imwrite("stack.tif", IMAGES)
    assert run("predict model stack.tif -o out --table areas.csv") == 0
    assert_array_equal(tifffile.imread("out/stack_mask.tif"), load("model").predict(IMAGES))
    assert [read_table("areas.csv")[-1][key] for key in ("page", "class")] == ["6", "#ff0000"]

    volumes, labels = cubes(2)
    save(volume_field().fit(volumes, labels), "model")
    tifffile.imwrite("volume.tif", volumes[0])
    assert run("predict model volume.tif -o out --probabilities") == 0
    assert_array_equal(tifffile.imread("out/volume_mask.tif"), load("model").predict(volumes[0]))


@pytest.mark.long
def test_ranks_share_the_images_out_and_write_one_table(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    command = "predict model images -o two --table two.csv"
    torchrun(2, "pyro_disco", "--", *command.split())
    run("predict model images -o one --table one.csv")
    assert read_table("two.csv") == read_table("one.csv")
