import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def code_blocks(page):
    return re.findall(
        r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def run(code):
    names = {}
    exec(code, names)
    return names


def test_the_readmes_interval_is_narrow_and_holds():
    (example,) = code_blocks(ROOT / "README.md")
    names = run(example)
    area = names["area"]
    assert area.low <= names["masks"][40].sum() <= area.high < area.low + 200
    assert code_blocks(ROOT / "docs/quick-start.md")[0].startswith(example)


@pytest.mark.long
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.real_encoder] * (page.stem == "strokes"))
        for page in sorted(ROOT.glob("docs/*.md"))
        if code_blocks(page)
    ],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run_and_pass_their_own_checks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pyro_disco.segmentation.encoder.checkpoints._PATIENCE", 300)
    code = "\n".join(code_blocks(page))
    assert "assert " in code
    run(code)


def test_the_map_of_the_papers_names_code_and_tests_that_exist():
    places = re.findall(
        r"`([\w/]+\.py)(?:::(\w+))?`", (ROOT / "docs/papers.md").read_text(encoding="utf-8")
    )
    assert len(places) > 40
    for path, name in places:
        source = (ROOT / ("tests" if "test_" in path else "pyro_disco") / path).read_text(
            encoding="utf-8"
        )
        assert re.search(rf"(def|class) {name}\b", source) or not name, (path, name)
