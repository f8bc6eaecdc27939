"""Sphinx's settings for the manual, which `make docs` builds in site/. Every example in it is run during the build."""

import hashlib
import os
import sys
from pathlib import Path

import matplotlib.font_manager  # noqa: F401  On a new machine it builds a cache, and would say so in the first cell.
from docutils import nodes
from jupyter_client import KernelManager
from sphinx.application import Sphinx

import bayes_wreg
from bayes_wreg.sklearn import BayesianWeightedRegressor as Regressor

DOCS = Path(__file__).parent

project = "bayes-wreg"
release = bayes_wreg.__version__
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinx-mathjax-offline",  # The formulas then need no network.
]
exclude_patterns = ["**/.ipynb_checkpoints"]

myst_enable_extensions = ["colon_fence", "dollarmath"]
myst_heading_anchors = 4
smartquotes = False  # Quoted values can then be copied into code.


# Running the examples


def package_digest() -> str:
    """A digest of the package's source. Outputs are cached under it, so that a change of the code runs them again."""
    sources = sorted(Path(bayes_wreg.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]


def pages_not_to_run() -> list[str]:
    """With `make docs PAGES="docs/how-to/groups.md …"`, all the other pages."""
    wanted = {(DOCS.parent / name).resolve() for name in os.environ.get("PAGES", "").split()}
    pages = {page.resolve() for page in DOCS.rglob("*") if page.suffix in (".md", ".ipynb")}
    if unknown := wanted - pages:
        raise ValueError(f"PAGES names what is no page of the manual: {sorted(map(str, unknown))}")
    return sorted(page.as_posix() for page in pages - wanted) if wanted else []


nb_execution_mode = "cache"
nb_execution_cache_path = str(DOCS.parent / "build" / "outputs" / f"{Path(sys.prefix).name}-{package_digest()}")
nb_execution_excludepatterns = pages_not_to_run()
if nb_execution_excludepatterns:
    suppress_warnings = ["myst-nb.lexer"]  # Only a kernel tells the language of a page's cells.
nb_execution_in_temp = True
nb_execution_timeout = 900
nb_execution_show_tb = True
nb_merge_streams = True
nb_code_prompt_show = "Show the code"
nb_code_prompt_hide = "Hide the code"
# Python prints a warning with the path of the file that caused it, which means nothing to a reader.
nb_output_stderr = "error"

# The notebooks' kernels inherit this. Jupyter's own backend is the one that puts figures on the page.
os.environ.pop("MPLBACKEND", None)
# Each kernel would otherwise complain that its connection is not encrypted.
KernelManager.transport_encryption.default_value = "auto"


# The API reference

default_role = "code"
# A link to a name of ours must lead somewhere. Types of other libraries, and our private aliases, stay plain text.
nitpicky = True
nitpick_ignore_regex = [("py:.*", r"(?!bayes_wreg\.[A-Za-z]).*")]
autodoc_member_order = "bysource"
# The docstrings say in words what each argument takes. NumPy's ArrayLike, spelt out, would fill five lines.
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_attr_annotations = False
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"
# scikit-learn writes these methods itself, with links into its own manual.
autodoc_default_options = {"exclude-members": ",".join(name for name in dir(Regressor) if name.endswith("_request"))}


# The pages' look

html_theme = "pydata_sphinx_theme"
html_title = f"bayes-wreg {release}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_search_scorer = str(DOCS / "search_scorer.js")
html_show_copyright = False
html_sourcelink_suffix = ""
html_theme_options = {
    "navbar_align": "left",
    "header_links_before_dropdown": 6,
    "show_toc_level": 2,
    "secondary_sidebar_items": ["page-toc", "download-notebook"],
    "footer_start": [],
    "footer_end": [],
}
html_sidebars = {"index": [], "changelog": [], "contributing": []}
templates_path = ["_templates"]
html_context = {"default_mode": "light"}
copybutton_exclude = ".linenos, .gp, .go"
copybutton_selector = "div:not(.output) > div.highlight pre"


# Small repairs to the pages


def drop_empty_outputs(app: Sphinx, page: nodes.document, name: str) -> None:
    """A long call shows a line of progress and then erases it, which would leave an empty box on the page."""
    for block in list(page.findall(nodes.literal_block)):
        if "output" in block["classes"] and not block.astext().strip():
            block.parent.remove(block)


def link_to_included_pages(app: Sphinx, path: Path, parent: str, text: list[str]) -> None:
    """The README links to two files beside it, which are pages of their own here."""
    for name in ("CHANGELOG.md", "CONTRIBUTING.md"):
        text[0] = text[0].replace(f"]({name})", f"]({name.lower()})")


def keep_colons(app: Sphinx, kind: str, name: str, member: object, options: object, lines: list[str]) -> None:
    """Napoleon takes all before the first colon of an attribute's docstring for its type. Give it an empty one."""
    if kind in ("attribute", "property") and lines:
        lines[0] = f": {lines[0]}"


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", keep_colons, priority=0)
    app.connect("include-read", link_to_included_pages)
    app.connect("doctree-resolved", drop_empty_outputs)
