"""The README's example prints what the README shows. `make docs` runs the examples of the manual itself."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.ipynb"))


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL)


def test_the_readme_shows_what_its_example_prints(capsys):
    (example,) = blocks("python")
    (shown,) = blocks("text")

    plt.close("all")
    exec(compile(example, "README.md", "exec"), {})
    assert len(plt.get_fignums()) == 1
    plt.close("all")

    assert capsys.readouterr().out == shown


def test_the_readme_links_lead_somewhere():
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", README)
    assert targets
    assert not [target for target in targets if not (ROOT / target).exists()]


@pytest.mark.parametrize("notebook", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_is_stored_with_clean_outputs(notebook):
    """Python prints a warning with the path of the file that caused it, which means nothing to a reader."""
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output.get("name") == "stderr" or output["output_type"] == "error"]
