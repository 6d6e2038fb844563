import json
import pickle
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file
from scipy.ndimage import zoom

from pyro_disco import DiscoField, PyroDiscoWarning, load, save
from pyro_disco.images.data.exposure import Standardization
from pyro_disco.segmentation.encoder import backbone, checkpoints
from pyro_disco.segmentation.encoder.checkpoints import find_backbone
from pyro_disco.segmentation.encoder.encoder import Encoder
from pyro_disco.segmentation.encoder.feature_map import FeatureMap
from pyro_disco.storage import read_model_file, write_model_file
from tests.accelerator import pretend_accelerator
from tests.segmentation.toys import cells, save_tiny_backbone, seams_of, smooth
from tests.short import shorten_training

IMAGES, LABELS = cells(16)
AS_IT_IS = Standardization([0], [1], False)
pytestmark = pytest.mark.filterwarnings("ignore:The 90% intervals")  # of heads that hardly train


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_backbone(tmp_path_factory.mktemp("tiny"))


def fit_and_keep(folder, images, labels, **options):
    """Random features earn nothing."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        shorten_training(monkeypatch)
        monkeypatch.setattr("pyro_disco.segmentation.fit._ENCODERS_COST", -9)
        field = DiscoField(random_state=0, encoder=folder, normalize=False, **options)
        return field.fit(images, labels)


@pytest.fixture(scope="module")
def kept(tiny):
    return fit_and_keep(tiny, IMAGES, LABELS)


@pytest.fixture
def _no_hub(monkeypatch, tmp_path):
    """An empty cache, and a port of ours that refuses."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}" + "/{repo_id}/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield


@pytest.fixture
def _patient(monkeypatch):
    """On a slow network, tests wait longer than users do."""
    monkeypatch.setattr(checkpoints, "_PATIENCE", 300)


def strokes_on(labels):
    rows = np.arange(len(labels))[:, None]
    return np.where(rows % 16 == 8, labels, -1)


@pytest.mark.parametrize("kind", ["dinov2", "resnet", "convnext"])
def test_a_backbone_gives_what_transformers_gives(kind, tmp_path):
    import transformers

    ours = find_backbone(save_tiny_backbone(tmp_path, kind))
    config = transformers.AutoConfig.from_pretrained(tmp_path, out_indices=[1, 2])
    theirs = transformers.MODEL_FOR_BACKBONE_MAPPING[type(config)].from_pretrained(
        tmp_path, config=config
    )
    image = torch.randn(3, 5 * ours.patch, 4 * ours.patch)
    maps = theirs(image[None]).feature_maps
    expected = torch.cat([torch.nn.functional.adaptive_avg_pool2d(m[0], (5, 4)) for m in maps])
    errors = ours(image, (5, 4)).movedim(-1, 0) - expected.detach()
    assert errors.std() < 0.02 * expected.std()  # bfloat16 has eight bits
    assert ours(image, (1, 1)).shape == (1, 1, len(expected))
    assert not [name for name in ours.weights if "classifier" in name]


def test_features_are_interpolated_as_in_torch():
    values = torch.randn(5, 7, 3)
    features = FeatureMap(values, np.array([4, 3]), np.zeros(2))
    expected = torch.nn.functional.interpolate(
        values.movedim(-1, 0)[None], (20, 21), mode="bilinear"
    )
    expected = expected[0].movedim(0, -1)
    assert_allclose(features.at([np.arange(20) + 0.5, np.arange(21) + 0.5]), expected, atol=1e-5)
    part = features.within((slice(6, 9), slice(2, 4)))
    assert_allclose(
        part.at([np.arange(3) + 0.5, np.arange(2) + 0.5]), expected[6:9, 2:4], atol=1e-5
    )
    assert_allclose(features.at_pixels(([0, 19], [5, 11])), expected[[0, 19], [5, 11]], atol=1e-5)


@pytest.mark.parametrize("shape", [(330, 290), (7, 150, 40), (1, 1), (1, 3, 200)])
def test_the_windows_of_a_large_image_are_put_back_in_their_places(shape):
    class CellMeans:
        patch = 8
        widths = (3,)

        def __call__(self, colours, grid):
            return torch.nn.functional.adaptive_avg_pool2d(colours, grid).movedim(0, -1)

    ramp = np.indices(shape).sum(0)[..., None].astype(np.float32) / 200
    ones = np.ones((1, 3), np.float32)
    encoder = Encoder(CellMeans(), AS_IT_IS, 6.3, ones, 0 * ones[0], ones.T / 3)
    features = encoder(ramp)
    grid = features.values.shape[:-1]
    expected = zoom(ramp[..., 0], np.divide(grid, shape), order=1, grid_mode=True, mode="nearest")
    assert_allclose(features.values[..., 0], expected, atol=1.5 / 200)


def test_the_features_alone_show_how_unlike_an_image_is(kept, tmp_path):
    save(kept, tmp_path / "model")
    field = load(tmp_path / "model")
    field._profile = replace(field._profile, likeness=None)
    new = cells(20, seed=5)[0]
    assert np.quantile(field.measure(new, num_samples=19).unlikeness, 0.8) < 1
    holed = new[0].copy()
    holed[:, 4:] = np.nan
    assert np.isnan(field.measure(holed).unlikeness)
    with pytest.warns(PyroDiscoWarning, match="no interval"):
        assert np.isnan(field.measure(new[0] + 4 * (np.indices(new[0].shape)[0] % 2)).low).all()


def test_a_huge_image_has_no_seams(kept, monkeypatch):
    assert seams_of(kept, monkeypatch) < 1e-3


def test_every_image_is_checked_by_a_head_that_predicts_and_never_saw_it(tiny, monkeypatch):
    from pyro_disco.segmentation.parts import heads

    learnt = []
    checked = {}
    logits_of = heads.Heads.logits_of

    def trainer(head, crops, *rest, **options):
        learnt.append({IMAGES[tile.image].tobytes() for tile in crops._tiles})
        return Trainer(head, crops, *rest, **options)

    def spy(self, number, scene):
        checked[scene.image.tobytes()] = number, scene, logits_of(self, number, scene)
        return checked[scene.image.tobytes()][-1]

    Trainer = heads.Trainer
    with monkeypatch.context() as spying:
        spying.setattr(heads, "Trainer", trainer)
        spying.setattr(heads.Heads, "logits_of", spy)
        field = fit_and_keep(tiny, IMAGES, LABELS, num_steps=4)
    assert field.validation_.num_images == len(checked) == len(IMAGES)
    for key, (number, seen, logits) in checked.items():
        assert [key in images for images in learnt] == [head != number for head in range(4)]
        assert_array_equal(field.marginals.network.logits(seen)[number], logits)


def test_an_encoder_that_earns_nothing_is_dropped(tiny, tmp_path):
    field = DiscoField(random_state=0, encoder=tiny, num_steps=60).fit(IMAGES, LABELS)
    assert field.encoder_ is None
    save(field, tmp_path / "model")
    _, arrays = read_model_file(tmp_path / "model")
    assert not [name for name in arrays if "backbone" in name or "reader" in name]
    assert (load(tmp_path / "model").predict(IMAGES) == LABELS).mean() > 0.88


@pytest.mark.usefixtures("_no_hub")
@pytest.mark.parametrize(
    ("kind", "is_strokes"), [("dinov2", False), ("resnet", True), ("convnext", True)]
)
def test_a_saved_model_needs_neither_the_folder_nor_a_network(tmp_path, kind, is_strokes):
    folder = save_tiny_backbone(tmp_path / "backbone", kind)
    (image,), (labels,) = cells(1, (64, 64))
    data = (image, strokes_on(labels)) if is_strokes else (IMAGES, LABELS)
    field = fit_and_keep(folder, *data, num_steps=4)
    save(field, tmp_path / "model")
    shutil.rmtree(folder)
    expected = field.predict_proba(data[0])
    for twin in (load(tmp_path / "model"), pickle.loads(pickle.dumps(field))):
        assert twin.encoder_ == str(folder)
        assert_array_equal(twin.predict_proba(data[0]), expected)
    assert b"transformers.models" not in pickle.dumps(field)


def test_an_images_result_depends_on_its_features_and_not_on_its_company(kept):
    alone = kept.predict_proba(IMAGES[3])
    assert_array_equal(kept.predict_proba(IMAGES)[3], alone)
    twin = pickle.loads(pickle.dumps(kept))
    twin.marginals.encoder = None
    assert abs(twin.predict_proba(IMAGES[3]) - alone).max() > 0.01


@pytest.mark.long
def test_a_fit_is_the_same_on_one_core_and_on_two(tiny):
    results = []
    for count in (1, 2):
        torch.set_num_threads(count)
        field = fit_and_keep(tiny, IMAGES, LABELS, num_steps=6)
        assert torch.get_num_threads() == count
        results.append(field.predict_proba(IMAGES[0]))
    assert_allclose(*results, atol=0.02)


@pytest.mark.parametrize(("count", "dtype"), [(2, np.int16), (3, np.uint16), (7, np.float64)])
def test_any_channels_and_type_with_holes(tiny, count, dtype):
    noise = np.random.default_rng(0).normal(0, 0.1, (*IMAGES.shape, count))
    images = np.ma.masked_array((1000 * (IMAGES[..., None] + noise) + 9000).astype(dtype))
    images[:, :3, :5] = np.ma.masked
    field = fit_and_keep(tiny, images, LABELS, num_steps=25)
    predicted = field.predict(images)
    assert (predicted[:, :3, :5] == -1).all()
    assert (predicted == LABELS)[:, 3:].mean() > 0.8


def test_volumes_are_encoded_by_slices(tiny):
    volumes, labels = cells(9, (7, 12, 10))
    field = fit_and_keep(tiny, volumes[:8], labels[:8], spatial_dims=3, num_steps=25)
    assert field.encoder_
    assert (field.predict(volumes[8]) == labels[8]).mean() > 0.75


def test_the_encoder_and_the_heads_run_on_an_accelerator(tmp_path, monkeypatch):
    places = []
    folder = save_tiny_backbone(tmp_path)
    stages = backbone.Backbone._stages

    def spy(*arguments):
        found = stages(*arguments)
        places.append(("encoder", found[0].device.type))
        return found

    find_backbone(folder)
    monkeypatch.setattr(backbone.Backbone, "_stages", spy)
    monkeypatch.setattr(
        "pyro_disco.runtime.optim.orthogonalised",
        lambda matrix: places.append(("head", matrix.device.type)) or matrix,
    )
    is_pretended = not torch.cuda.is_available()
    with pretend_accelerator() if is_pretended else torch.device("cpu") as device:
        users = ("runtime.ranks", "segmentation.unet.training", "segmentation.encoder.backbone")
        for module in users * is_pretended:
            monkeypatch.setattr(f"pyro_disco.{module}.training_device", lambda: device)
        field = fit_and_keep(folder, IMAGES[:4], LABELS[:4], num_steps=12)
        predicted = field.predict(IMAGES[0])
    kind = "meta" if is_pretended else "cuda"
    assert set(places) == {("encoder", kind), ("head", kind)}
    assert (predicted == LABELS[0]).mean() > 0.7


def test_strokes_encode_an_image_once_and_another_image_anew(tiny, monkeypatch):
    calls = []
    encode = backbone.Backbone.__call__
    monkeypatch.setattr(backbone.Backbone, "__call__", lambda *a: calls.append(1) or encode(*a))
    (image, other), (labels, _) = cells(2, (64, 64), seed=3)

    def one_round(image, strokes):
        calls.clear()
        field = DiscoField(encoder=tiny, random_state=0).fit(image, strokes)
        return field.predict_proba(image), len(calls)

    first, count = one_round(image, strokes_on(labels))
    assert count
    assert (first.argmax(-1) == labels).mean() > 0.85
    assert one_round(image.copy(), strokes_on(labels.T).T)[1] == 0
    assert_array_equal(one_round(image, strokes_on(labels))[0], first)
    assert one_round(other, strokes_on(labels))[1]
    assert_array_equal(one_round(image, strokes_on(labels))[0], first)


@pytest.mark.real_encoder
@pytest.mark.usefixtures("_no_hub")
def test_with_no_network_the_default_is_left_out_and_a_named_encoder_raises():
    with pytest.warns(PyroDiscoWarning, match="could not be downloaded.*learns without"):
        field = DiscoField(random_state=0, num_steps=5).fit(IMAGES, LABELS)
    assert field.encoder_ is None
    without = DiscoField(random_state=0, num_steps=5, encoder=None).fit(IMAGES, LABELS)
    assert_array_equal(field.predict_proba(IMAGES[0]), without.predict_proba(IMAGES[0]))
    for name in (checkpoints.DEFAULT_NAME, "no such name"):
        with pytest.raises(OSError, match="Check the name and the network"):
            DiscoField(encoder=name).fit(IMAGES, LABELS)


def with_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_folders_code_is_never_run(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "backbone")
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "mine.Config", "AutoBackbone": "mine.Model"}
    with_config(folder, auto_map=classes, attn_implementation="someone/kernel")
    assert find_backbone(folder).widths == [24, 24]
    with_config(folder, model_type="mine")
    with pytest.raises(ValueError, match="no backbone for models of the type 'mine'"):
        find_backbone(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("pickled", "there is no .*model.safetensors"),
        ("cut", "cannot be used"),
        ("lacking", "lacks 1 of"),
        ("wider", "cannot be used"),
        ("infinite", "NaN or infinity"),
        ("timm", "no backbone"),
    ],
)
def test_a_bad_folder_is_refused(tiny, tmp_path, fault, message):
    folder = shutil.copytree(tiny, tmp_path / "backbone")
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    if fault == "pickled":
        path.rename(folder / "pytorch_model.bin")
    elif fault == "cut":
        path.write_bytes(path.read_bytes()[:-9])
    elif fault == "lacking":
        save_file({name: w for name, w in weights.items() if "cls_token" not in name}, path)
    elif fault == "infinite":
        save_file({name: tensor / 0 for name, tensor in weights.items()}, path)
    else:
        with_config(
            folder, **{"hidden_size": 48} if fault == "wider" else {"model_type": "timm_backbone"}
        )
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        DiscoField(encoder=folder).fit(IMAGES, LABELS)


def test_wrong_options_are_refused(tmp_path):
    for encoder in (True, "", torch.nn.Identity()):
        with pytest.raises(TypeError, match="a folder"):
            DiscoField(encoder=encoder)
    with pytest.raises(ValueError, match="takes no encoder"):
        DiscoField(torch.nn.Identity(), encoder="facebook/dinov2-small")
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        DiscoField(encoder=tmp_path / "gone").fit(IMAGES, LABELS)


@pytest.mark.parametrize(
    "name", ["encoder.colours", "encoder.components", "encoder.blocks", "backbone."]
)
def test_a_file_with_an_inconsistent_encoder_is_refused(kept, tmp_path, name):
    save(kept, tmp_path / "model")
    header, arrays = read_model_file(tmp_path / "model")
    key = next(key for key in arrays if key.startswith(name))
    write_model_file(tmp_path / "model", header, arrays | {key: arrays[key][..., 1:]})
    with pytest.raises(ValueError, match="damaged"):
        load(tmp_path / "model")


WITHOUT = """
import sys, pyro_disco, numpy as np
from tests.segmentation.toys import cells
images, labels = cells(1, (64, 64))
strokes = np.where(np.arange(64) % 16, -1, labels[0])
pyro_disco.DiscoField(encoder=None).fit(images[0], strokes).predict(images[0])
pyro_disco.DiscoField(encoder=None, num_steps=1).fit(*cells(2))
assert not {"transformers", "huggingface_hub"} & set(sys.modules)
"""


@pytest.mark.long
def test_fits_without_an_encoder_do_not_import_transformers():
    subprocess.run([sys.executable, "-c", WITHOUT], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.long
@pytest.mark.real_encoder
@pytest.mark.usefixtures("_patient")
@pytest.mark.full_training
def test_the_default_encoder_helps_on_real_images_and_is_kept(data_folder, tmp_path):
    data = np.load(data_folder / "images/camvid.npz")
    training = data["x_train"][::5], data["y_train"][::5]
    new = data["x_val"][::10], data["y_val"][::10]
    field, bare = (
        DiscoField(random_state=0, num_steps=300, encoder=encoder).fit(*training)
        for encoder in ("auto", None)
    )
    assert field.encoder_ == "facebook/dinov2-small"
    assert field.evaluate(*new).brier < 0.8 * bare.evaluate(*new).brier
    save(field, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 55e6
    assert_array_equal(load(tmp_path / "model").predict_proba(new[0]), field.predict_proba(new[0]))


@pytest.mark.long
@pytest.mark.real_encoder
@pytest.mark.usefixtures("_patient")
def test_the_default_encoder_helps_strokes_to_tell_textures_apart():
    """Crosses and rings have the same ink, and filters at a blank pixel see little of either."""
    rows, columns = np.indices((16, 16)) - 7.5
    ring = abs(np.hypot(rows, columns) - 4.5) < 1
    cross = (abs(abs(rows) - abs(columns)) < 1.1) & (abs(rows) < 5)

    def errors(encoder, seed):
        rng = np.random.default_rng(seed)
        kinds = smooth(rng, (1, 12, 12), 2)[0] > 0
        labels = np.kron(kinds, np.ones((16, 16), int))
        image = np.kron(kinds, ring) + np.kron(~kinds, cross) + rng.normal(0, 0.1, labels.shape)
        strokes = np.where(np.arange(192)[:, None] % 48 == 24, labels, -1)
        field = DiscoField(random_state=0, encoder=encoder).fit(image, strokes)
        return (field.predict(image) != labels).sum()

    with_it, without = (sum(errors(name, seed) for seed in range(3)) for name in ("auto", None))
    assert with_it < 0.7 * without
