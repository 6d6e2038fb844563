import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from pyro_disco.experiments.capsules import Camera, render
from pyro_disco.experiments.digits import load_split
from pyro_disco.experiments.hands.frames import place_in_crop
from pyro_disco.experiments.hands.nyu import read_nyu
from pyro_disco.experiments.hands.rendered import render_random_poses, split_by_time
from pyro_disco.experiments.images.bodies import PARTS, render_bodies
from pyro_disco.experiments.images.character_data import find_characters
from pyro_disco.experiments.images.scene_data import find_scenes
from pyro_disco.experiments.images.snake_data import generate_snakes, read_snakes
from pyro_disco.experiments.sources import DataError
from tests.experiments.files import write_nyu, write_stanford


def test_the_renderer_agrees_with_marching_along_each_ray():
    rng = np.random.default_rng(0)
    camera = Camera(20, 24, 40.0, 45.0)
    ends = rng.normal([0, 0, 500], 60, (5, 2, 3))
    radii = rng.uniform(20, 40, 5)
    ends[0, 1] = ends[0, 0]
    depth, owners = render(camera, ends, radii)
    rows, columns = np.indices((20, 24))
    steps = np.arange(250, 750, 0.5)
    points = (
        np.dstack([(columns - 12) / 40, (10 - rows) / 45, rows * 0 + 1])[:, :, None]
        * steps[:, None]
    )
    hits = []
    for (start, end), radius in zip(ends, radii, strict=True):
        along = ((points - start) @ (end - start) / (np.square(end - start).sum() or 1)).clip(0, 1)
        inside = np.linalg.norm(points - start - along[..., None] * (end - start), axis=-1) < radius
        hits.append(np.where(inside, steps, np.inf).min(2))
    assert_allclose(depth, np.nan_to_num(np.min(hits, 0), posinf=0), atol=0.5)
    assert (owners == np.argmin(hits, 0))[depth > 0].mean() > 0.98


def test_rendered_joints_lie_just_behind_the_surface_of_their_crop():
    frames = render_random_poses((10, 1, 1), np.random.default_rng(0)).train
    for crop, pose, centre in zip(
        frames.crops.numpy(), frames.poses.numpy(), frames.centres.numpy(), strict=True
    ):
        columns, rows = place_in_crop(pose, centre).round().astype(int).clip(0, 127).T
        assert 5 < np.median(150 * (pose[:, 2] - crop[rows, columns])) < 30


def test_the_split_by_time_keeps_neighbouring_frames_apart():
    train, validation, test = split_by_time(8252)
    for first, second in ((train, validation), (train, test), (validation, test)):
        assert abs(first[:, None] - second).min() > 40
    assert all(part.min() < 2440 < part.max() for part in (train, validation, test))


def test_nyus_files_give_back_the_poses_and_depths_that_were_written(tmp_path):
    depths, poses = write_nyu(tmp_path)
    split = read_nyu(tmp_path, (None, None, None))
    assert [len(part) for part in split[:3]] == [10, 2, 4]
    assert_allclose(150 * split.test.poses + split.test.centres[:, None], poses, atol=1e-3)
    nearest = 150 * split.test.crops.amin((1, 2)) + split.test.centres[:, 2]
    assert_allclose(nearest, [depth[depth > 0].min() for depth in depths], atol=1.1)
    (tmp_path / "test/depth_1_0000004.png").unlink()
    with pytest.raises(DataError, match="depth_1_0000004"):
        read_nyu(tmp_path, (None, None, None))


def test_bodies_show_all_31_parts_the_right_way_up():
    bodies = render_bodies(10, np.random.default_rng(0))
    labels = np.stack(bodies.labels)
    assert_array_equal(np.stack(bodies.images) > 0, labels >= 0)
    heights = [np.nonzero(labels == part)[1].mean() for part in range(31)]
    assert (PARTS[np.argmin(heights)][-10:], PARTS[np.argmax(heights)][-4:]) == (
        "upper head",
        "foot",
    )


def assert_keeps_the_rules(snakes):
    moves = {1: (-1, 0), 2: (1, 0), 3: (0, 1), 4: (0, -1)}
    for image, labels in zip(snakes.images, snakes.labels, strict=True):
        cells = np.concatenate([np.argwhere(labels == label) for label in range(1, 11)])
        pointed = cells + [moves[image[*cell]] for cell in cells]
        assert_array_equal(pointed[:9], cells[1:])
        assert (pointed[9] != cells[8]).any()
        assert (*cells.min(0), *cells.max(0) + 2, (image > 0).sum()) == (1, 1, *image.shape, 10)


def test_generated_snakes_keep_the_rules():
    assert_keeps_the_rules(generate_snakes(50, np.random.default_rng(0)))


def test_the_original_snakes_keep_the_same_rules(data_folder):
    assert_keeps_the_rules(read_snakes(data_folder / "images/snakes.npz", "test"))


@pytest.mark.parametrize(
    ("suffix", "dress"),
    [
        ("PNG", lambda ink: Image.fromarray(255 - 255 * ink)),
        ("bmp", lambda ink: Image.fromarray(ink == 1)),
        ("gif", lambda ink: Image.fromarray(np.dstack([200 - 150 * ink] * 3)).convert("P")),
        ("png", lambda ink: Image.fromarray(np.dstack([0 * ink] * 3 + [255 * ink]))),
        ("tif", lambda ink: Image.fromarray(60000 - 50000 * ink.astype(np.uint16))),
        ("jpg", lambda ink: Image.fromarray(255 - 255 * ink.repeat(4, 0).repeat(4, 1))),
    ],
)
def test_a_folder_of_characters_reads_the_same_in_any_dress(suffix, dress, tmp_path):
    ink = np.pad(load_split()[0][:1].ink[0].numpy(), 2).astype(np.uint8)
    (tmp_path / "writer").mkdir()
    for name in ("notes.txt", f"._0.{suffix}"):
        (tmp_path / "writer" / name).write_text("no image")
    for number in range(8):
        dress(ink).save(tmp_path / "writer" / f"{number}.{suffix}")
    characters = find_characters(tmp_path)
    step = 4 if suffix == "jpg" else 1
    assert (len(characters.train), len(characters.test)) == (6, 2)
    assert_array_equal(characters.test[0][::step, ::step], ink)


def test_stanfords_five_folds_test_every_image_once(tmp_path):
    labels = write_stanford(tmp_path)
    folds = find_scenes(tmp_path, 1).folds
    assert [(len(train), len(test)) for train, test in folds] == [(8, 2)] * 5
    tested = [truth[:, :100].tobytes() for _, test in folds for truth in test.labels]
    assert sorted(tested) == sorted(truth[:, :100].astype(np.int16).tobytes() for truth in labels)
