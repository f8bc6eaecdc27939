"""No warning, log line or other output of a library reaches the user, whose own filters stay as they were."""

import logging
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import bayes_wreg as bw
from bayes_wreg._errors import ignoring

N = 9
TABLE = pd.DataFrame({"x": np.linspace(0.5, 3, N), "sd": 0.3, "lab": ["日本", "$a_", "c"] * 3, "low": np.arange(N) < 1})
TABLE["y"] = 2 * np.exp(-TABLE["x"]) + np.random.default_rng(0).normal(0, 0.3, N)
DECAY = {"formula": "y = a * exp(-x / tau)", "parameters": {"tau": bw.LogUniform(0.1, 10)}}

KINDS = {
    "line": ({"formula": "y ~ x"}, {}),
    "noise groups": (
        {"formula": "y ~ x", "noise": bw.Noise(scale=bw.Auto())},
        {"noise_group": "lab", "method": "optimize"},
    ),
    "groups and kernel": (
        {"formula": "y ~ x + (1 | lab)", "group_sd": 1, "kernel": bw.kernels.RBF(1, 1, columns="x")},
        {},
    ),
    "equation": (DECAY, {"method": "optimize"}),
    "limits and Student-t": ({"formula": "y ~ 1", "noise": bw.Noise(dof=4)}, {"below": "low"}),
    "errors in x": ({"formula": "y ~ x"}, {"input_sd": {"x": 0.05}}),
}
"""The arguments of `Model` and of `fit`."""


@pytest.fixture
def silence(caplog, capfd):
    """A context in which nothing but a FitWarning may be warned of, logged or written."""

    @contextmanager
    def silence():
        with warnings.catch_warnings(record=True, action="always") as caught, caplog.at_level(logging.WARNING):
            yield
        assert [str(warning) for warning in caught if warning.category is not bw.FitWarning] == []
        assert (caplog.messages, *capfd.readouterr()) == ([], "", "")

    yield silence
    plt.close("all")


@pytest.mark.parametrize("kind", KINDS)
def test_a_fit_and_its_questions(kind, silence, tmp_path):
    model_arguments, fit_arguments = KINDS[kind]
    model = bw.Model(**model_arguments)
    row_arguments = {name: value for name, value in fit_arguments.items() if name != "method"}
    with silence():
        post = model.fit(TABLE, noise_sd="sd", **fit_arguments, draws=200, rng=0)
        repr(post)
        post.diagnostics()
        post.to_datatree(draws=3, chains=4, predictions=TABLE[:2])  # More chains than draws, which ArviZ distrusts.
        post.save(tmp_path / "fit.nc")
        bw.load(tmp_path / "fit.nc")
        bw.plots.fit(post)
        bw.plots.residuals(post)
        model.to_pymc(TABLE, noise_sd="sd", **row_arguments)


def test_a_comparison(silence):
    with silence():
        bw.compare({formula: bw.Model(formula).fit(TABLE, noise_sd="sd") for formula in ("y ~ 1", "y ~ x")})


@pytest.mark.parametrize(
    ("model", "x"), [({"formula": "y ~ lab * x"}, -1e200), (DECAY, -50.0)], ids=["linear", "equation"]
)
def test_a_prediction_whose_variance_overflows(model, x, silence):
    with silence():
        predicted = bw.Model(**model).fit(TABLE, noise_sd="sd").predict(TABLE[:1].assign(x=x))
        predicted.to_frame()
        predicted.sample(2, rng=0)
        assert not np.isfinite(predicted.cov).any()


@pytest.mark.parametrize(
    "formula", ["log(y - 2) ~ x", "y ~ I(1 / (x - 0.5))", "y ~ I(exp(900 * x))", "y = a * log(x - 1)"]
)
def test_a_formula_that_is_not_finite(formula, silence):
    with silence(), suppress(bw.InputError):
        bw.Model(formula).fit(TABLE, noise_sd="sd")


def test_only_the_named_warning_is_ignored_and_only_meanwhile():
    with warnings.catch_warnings(action="error"):
        before = list(warnings.filters)
        with ignoring("Loop fusion"):
            warnings.warn("Loop fusion failed", stacklevel=1)
            with pytest.raises(UserWarning):
                warnings.warn("Something else", stacklevel=1)
            warnings.filterwarnings("ignore", "Set meanwhile, as by another thread")
        assert warnings.filters[1:] == before and warnings.filters[0][1].match("Set meanwhile, as by another thread")


def test_a_loop_that_is_too_wide_to_fuse(silence, monkeypatch):
    """An equation of twelve parameters has such a loop too. The test ends before Numba compiles, which is slow."""
    import numba
    import pymc as pm

    from bayes_wreg.pymc._sampling import compiled

    def stop(*_, **__):
        raise InterruptedError

    with pm.Model() as wide:
        total = pm.Flat("x")
        for index in range(33):
            total = total + pm.Data(f"shift{index}", 1.0)
        pm.Potential("density", total**2)

    monkeypatch.setattr(numba, "cfunc", stop)
    with silence(), pytest.raises(InterruptedError):
        compiled(wide)


@pytest.mark.slow
def test_pymc_in_a_new_process_without_a_compiler(tmp_path):
    """PyTensor logs that g++ is missing as it is imported."""
    code = "import bayes_wreg as bw; bw.Model().to_pymc([1, 2], [2, 4], noise_sd=1)"
    done = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        cwd=Path(bw.__file__).parents[1],
        env=os.environ | {"PATH": str(tmp_path)},
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
