"""What a release offered, and what its users saved, keeps working.

`record.py` made the fixtures.
"""

import ast
import gzip
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from pyro_disco import load, save
from pyro_disco.storage import read_model_file
from tests.released.record import answer, code_of_page, signatures
from tests.trees.toys import BLOCKS_FILL_WINDOWS

FOLDER = Path(__file__).parent
ROOT = FOLDER.parent.parent
BY_PLACE = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def recorded(kind):
    """(the release's folder, name, value) for each entry."""
    return [
        pytest.param(path.parent, name, value, id=f"{path.parent.name}-{name}")
        for path in sorted(FOLDER.glob(f"*/{kind}.json"))
        for name, value in json.loads(path.read_text()).items()
    ]


def unpickle(release, name):
    pickles = pickle.loads(gzip.decompress((release / "pickles.gz").read_bytes()))
    return pickle.loads(pickles[name]) if name in pickles else None


def test_every_call_that_a_release_took_is_still_taken():
    today = signatures()
    for entry in recorded("signatures"):
        _, name, old = entry.values
        owner, _, member = name.rpartition(".")
        if name not in today and member in [entry[0] for entry in today.get(owner, ())]:
            continue  # an argument, which every instance has as an attribute
        assert name in today
        new = today[name]
        by_place = [entry for entry in old if entry[1] in BY_PLACE]
        assert [entry[:2] for entry in new[: len(by_place)]] == [entry[:2] for entry in by_place], (
            name
        )
        missing = [entry[0] for entry in old if entry not in new]
        assert missing == [], name
        added = [entry for entry in new if entry not in old and not entry[1].startswith("VAR")]
        assert [entry for entry in added if "inspect._empty" in entry[2]] == [], name


@pytest.mark.parametrize(("release", "name", "expected"), recorded("answers"))
def test_a_pickle_gives_the_answers_that_it_gave(release, name, expected):
    value = unpickle(release, name)
    found = answer(name, value)
    found = torch.as_tensor(found).detach().double()
    expected = torch.tensor(expected).double()
    is_finite = expected.isfinite()  # format 1 forbade labels on a depth image's background
    assert_allclose(found[is_finite], expected[is_finite], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("release", "name", "expected"), recorded("answers"))
def test_it_is_pickled_again_as_its_stored_form(release, name, expected):
    named = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    value = unpickle(release, name)
    again = Watcher(io.BytesIO(pickle.dumps(value))).load()
    assert_array_equal(*(torch.as_tensor(answer(name, x)).detach() for x in (again, value)))
    ours = [entry for entry in named if entry[0].startswith("pyro_disco")]
    assert len(ours) == 1 or name == "run", ours


def includes(new, old):
    if not isinstance(old, dict):
        return json.dumps(new) == json.dumps(old)  # so that NaN equals itself
    return all(includes(new[key], value) for key, value in old.items())


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.safetensors")), ids=lambda path: path.stem)
def test_a_file_gives_the_answers_that_it_gave_and_is_written_with_the_same_keys(path, tmp_path):
    expected = json.loads(path.with_name("answers.json").read_text())[path.stem]
    assert_allclose(answer(path.stem, load(path)).detach(), expected, rtol=1e-3, atol=1e-5)
    save(unpickle(path.parent, path.stem), tmp_path / "again")
    old_header, old_arrays = read_model_file(path)
    header, arrays = read_model_file(tmp_path / "again")
    old_header["settings"].pop("traits", None)  # format 4 has other keys there
    assert includes(header["settings"], old_header["settings"])
    if path.stem == "regressor" and old_header["version"] < 3:  # loading fills these in
        old_arrays |= {key: 0 for key in arrays if key.startswith(("outcomes.", "trees_share"))}
    assert arrays.keys() == old_arrays.keys()


@pytest.mark.long
@pytest.mark.filterwarnings(f"ignore:{BLOCKS_FILL_WINDOWS}")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("release", "page", "code"), recorded("manual"))
def test_a_released_page_runs_and_passes_its_own_checks(release, page, code, tmp_path, monkeypatch):
    current = ROOT / page if page == "README.md" else ROOT / "docs" / page
    if current.exists() and ast.dump(ast.parse(code_of_page(current))) == ast.dump(ast.parse(code)):
        pytest.skip("today's page has the same code, and test_docs.py runs it")
    monkeypatch.chdir(tmp_path)
    exec(code, {})
