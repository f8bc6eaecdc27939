# Each target makes the environment that it needs. Choose the interpreter with PYTHON, and its folder with VENV.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The workers already fill the cores, so further threads of BLAS would only wait for each other.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal
# A notebook's kernel is the first `python` on the path.
JUPYTER_ENV := PATH="$(abspath $(BIN)):$$PATH" OPENBLAS_NUM_THREADS=1
SITE := site
BENCHMARKS ?= accuracy audit calibration auto_priors sound_fits limits_coverage fixed_noise learned_noise groups curves by_level errors_in_x kernel series smooths many marginal_pymc pieces answers

# Without bytecode, each of the many subprocesses would compile its libraries anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint docs figures bench

demo: $(VENV)/.plain
	$(BIN)/bayes-wreg demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(TESTS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds the manual in site/, and runs its examples. A failing cell, a stray warning or a broken link fails it.
# Outputs are cached in build/. PAGES="docs/how-to/groups.md ..." runs the examples of those pages alone.
docs: $(VENV)/.dev
	rm -rf $(SITE)
	$(JUPYTER_ENV) PAGES="$(PAGES)" $(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs $(SITE)

# Stores fresh outputs in the tutorials, for those who read them outside the site, and draws the README's figure.
figures: $(VENV)/.dev
	$(JUPYTER_ENV) jupyter execute --inplace --timeout 900 docs/tutorials/*.ipynb
	$(BIN)/python docs/readme_figure.py

# The two variables pin OpenBLAS to an older, slower kernel where they are set.
bench: $(VENV)/.bench
	for name in $(BENCHMARKS); do \
		echo "## $$name"; env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/$$name.py || exit 1; \
	done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"

$(VENV)/.plain: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[sklearn,dask]" --group dev
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-compile --group bench
	touch $@
