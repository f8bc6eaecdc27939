"""Imports run one way through the layers of docs/architecture.md, and the public names are those of the reference."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import bayes_wreg as bw

PACKAGE = Path(bw.__file__).parent
LAYERS = [
    "_errors _common _numbers _progress",
    "_linalg",
    "_data _parts kernels basis",
    "_solvers",
    "_inference",
    "pymc",
    "_stats _fitting _results _posterior _model",
    "__init__ __main__ datasets testing plots _storage sklearn _dask _demo _cli",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
# `post.save` and `fit` on a Dask collection hand over to an edge, which they import only then.
HANDOVERS = {("_posterior", "_storage"), ("_model", "_dask")}
FORBIDDEN = {
    "_linalg": {"_data", "_parts", "kernels", "pandas"},
    "_solvers": {"pandas", "pymc (library)"},
    "_inference": {"pymc (library)", "xarray", "matplotlib"},
    "pymc": {"_linalg", "_solvers", "_inference"},
    "_model": {"_linalg"},
    "_posterior": {"_linalg", "_solvers"},
    **{edge: {"_solvers", "_linalg"} for edge in LAYERS[-1].split()},
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = [f"bayes_wreg.{a.name}" for a in node.names] if node.module == "bayes_wreg" else [node.module]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        # Every layer shares the one limit on BLAS's threads.
        for top, *rest in (name.split(".") for name in names if name != "bayes_wreg._linalg.threads"):
            if top == "bayes_wreg":
                yield rest[0] if rest and rest[0] in LEVEL else "__init__"
            else:
                yield f"{top} (library)" if top in LEVEL else top


def test_imports_run_one_way():
    faults = []
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for used in imports(file):
            upward = LEVEL.get(used, 0) > LEVEL[part] and (part, used) not in HANDOVERS
            if upward or used in FORBIDDEN.get(part, ()):
                faults.append(f"{file.relative_to(PACKAGE)} imports {used}")
    assert not faults


def public_names():
    for name in dir(bw):
        thing = getattr(bw, name)
        yield name
        if inspect.ismodule(thing):
            yield from thing.__all__
        elif inspect.isclass(thing) and not issubclass(thing, Exception):
            yield from (member for member in vars(thing) if not member.startswith("_"))


def words(file):
    return set(re.findall(r"\w+", file.read_text(encoding="utf-8")))


def test_every_public_name_is_in_the_reference():
    assert set(public_names()) <= words(Path(__file__).parents[1] / "docs" / "reference.md")


@pytest.mark.parametrize("pattern", [r"\bbw\.([\w.]*\w)", r"^\| `(\w+)(?:\(.*?\))?`.*\|$"])
def test_every_promised_name_exists(shared, pattern):
    text = (shared / "api.md").read_text(encoding="utf-8")
    on_posterior = pattern.startswith("^")
    names = re.findall(pattern, text[text.index("## Posterior") :] if on_posterior else text, re.MULTILINE)
    assert len(names) > 10
    for name in names:
        thing = bw.Posterior if on_posterior else bw
        for part in name.split("."):
            thing = getattr(thing, part)
