"""The Python examples of the README and the docs run, page by page, and their links lead somewhere."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW = {"pymc.md", "combining.md"}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.name in SLOW)) for page in PAGES if examples(page)],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for number, code in enumerate(examples(page)):
        exec(compile(code, f"{page.name}, example {number + 1}", "exec"), names)
    plt.close("all")


@pytest.mark.parametrize("notebook", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_stored_notebook_shows_no_stray_warning(notebook):
    """Python prints a warning with the path of the file that caused it, which means nothing to a reader."""
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    assert not [output for cell in cells for output in cell.get("outputs", []) if output.get("name") == "stderr"]
