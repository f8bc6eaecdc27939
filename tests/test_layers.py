"""Imports run one way through the layers of the architecture, and the public names are those of the API reference."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import bayes_wreg as bw

PACKAGE = Path(bw.__file__).parent
REFERENCE = Path(__file__).parents[1] / "docs" / "reference" / "api"
LAYERS = [
    "_version _errors _common _numbers _nutpie _progress _threads _types",
    "_linalg",
    "_data",
    "_priors _means _terms _likelihoods _problem kernels basis",
    "_gaussian",
    "_structures",
    "_solvers",
    "_inference",
    "pymc",
    "_infer",
    "_results",
    "_storage _dask",
    "_stats _fitting _posterior _many _model _view",
    "__init__ __main__ datasets testing plots sklearn _demo _cli",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
EDGES = [*LAYERS[-1].split(), "_dask"]
SOLVERS = ("bayes_wreg._gaussian", "bayes_wreg._structures", "bayes_wreg._solvers")
FORBIDDEN = {
    "_linalg": ("pandas",),
    **dict.fromkeys(["_gaussian", "_structures", "_solvers"], ("pandas", "bayes_wreg._priors.families", "pymc")),
    "_inference": ("pymc", "xarray", "matplotlib", "bayes_wreg._linalg"),
    "pymc": (*SOLVERS, "bayes_wreg._inference"),
    **dict.fromkeys(["_model", "_posterior", *EDGES], (*SOLVERS, "bayes_wreg._linalg")),
}
FILES = {".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")}


def nodes(module):
    return ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8")))


def imports(module):
    """Every module that it imports, also inside functions and for type checkers."""
    for node in nodes(module):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            names = [name if name in FILES or f"{name}.__init__" in FILES else node.module for name in inner]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (f"{name}.__init__" if f"{name}.__init__" in FILES else name for name in names)


def part(module):
    return module.split(".")[1]


def test_each_folder_imports_only_from_those_above_it():
    faults = [
        f"{module} imports {used}"
        for module in FILES
        for used in imports(module)
        if (used in FILES and LEVEL[part(used)] > LEVEL[part(module)])
        or used.startswith(FORBIDDEN.get(part(module), ()))
    ]
    assert not faults


def test_there_is_no_import_circle():
    order = list(graphlib.TopologicalSorter({module: set(imports(module)) for module in FILES}).static_order())
    assert order.index("bayes_wreg._posterior") < order.index("bayes_wreg._model")


def test_only_a_part_and_the_plan_ask_what_kind_of_part_there_is():
    asks = re.compile(
        r"\b(kernel|dof) is (not )?None|is_full\b|isinstance\(.*\b(Process|StudentT|Dense|Full|Diagonal)\b"
    )
    own = (
        "_linalg.",
        "_problem.bind",
        "_problem.description",
        "_likelihoods.noise",
        "_structures.",
        "_solvers.plan",
    )
    others = [module for module in FILES if not module.removeprefix("bayes_wreg.").startswith(own)]
    assert not [module for module in others if asks.search(FILES[module].read_text(encoding="utf-8"))]


def test_no_edge_reads_a_private_member_of_a_posterior():
    private = {name for name in (*vars(bw.Posterior), *bw.Posterior.__annotations__) if re.match("_[a-z]", name)}
    assert "_fit" in private
    for module in (module for module in FILES if part(module) in EDGES):
        assert not private & {node.attr for node in nodes(module) if isinstance(node, ast.Attribute)}, module


def public_members(thing):
    if inspect.ismodule(thing):
        return set(thing.__all__)
    if inspect.isclass(thing) and not issubclass(thing, Exception):
        return {name for name in (*dir(thing), *inspect.get_annotations(thing)) if not name.startswith("_")}
    return set()


def test_the_reference_lists_exactly_the_public_names():
    directive = r"^\.\. auto\w+:: bayes_wreg\.(\w+).*\n(?: +:members: (.*))?"
    pages = "".join(page.read_text(encoding="utf-8") for page in REFERENCE.glob("*.rst"))
    found = re.findall(directive, pages, re.MULTILINE)
    listed = {name: set(re.findall(r"\w+", members)) for name, members in found}
    assert listed == {name: public_members(getattr(bw, name)) for name in dir(bw) if name != "__version__"}
