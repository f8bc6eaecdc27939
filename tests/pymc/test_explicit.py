"""The joint model is the model of the docs, written without a solver."""

import ast
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_wreg as bw
import bayes_wreg.pymc
from bayes_wreg.pymc._explicit import joint_model

RNG = np.random.default_rng(0)
X, Y, SD, W = RNG.normal(size=(7, 3)), RNG.normal(size=7), RNG.uniform(0.5, 2, 7), RNG.normal(size=3)
BLOCK = np.array([[2.0, 0.5], [0.5, 1.0]])


def test_no_solver_is_imported():
    for path in Path(bayes_wreg.pymc.__file__).parent.glob("*.py"):
        modules = [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        assert not [
            name
            for name in modules
            if any(part in name for part in ("_gaussian", "_structures", "_linalg", "_inference"))
        ]


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        ({}, 0.0),
        ({"prior_sd": 0.3}, stats.norm(0.1, 0.3).logpdf(W).sum()),
        ({"prior_sd": [np.inf, 0.3, 2]}, stats.norm(0.1, [0.3, 2]).logpdf(W[1:]).sum()),
        ({"prior_cov": 0.5 + np.eye(3)}, stats.multivariate_normal([0.1] * 3, 0.5 + np.eye(3)).logpdf(W)),
        (
            {"prior_precision": np.pad(BLOCK, (1, 0))},
            stats.multivariate_normal([0.1] * 2, np.linalg.inv(BLOCK)).logpdf(W[1:]),
        ),
    ],
)
def test_density_under_each_prior(prior, expected):
    model = bw.Model(**prior, prior_mean=0.1 if prior else 0.0).to_pymc(X, Y, noise_sd=SD)
    per_row = dict.fromkeys(["y", "y_data", "noise_sd"], ("obs",))
    assert model.named_vars_to_dims == {"w": ("coef",), "X": ("obs", "coef"), **per_row}
    assert model.compile_logp()({"w": W}) == pytest.approx(expected + stats.norm(X @ W, SD).logpdf(Y).sum(), rel=1e-12)


def test_density_with_groups_covariates_and_student_t():
    group, z = np.array([1, 0, 1, 1, 0, 0, 1]), X[:, :2] ** 2
    noise = bw.Noise(
        scale=bw.Gamma(2.1, 0.7), extra_sd=0.3, scale_slope=[0.1, bw.Normal(0.2, 0.9)], dof=bw.LogNormal(1, 1)
    )
    model = bw.Model(noise=noise).to_pymc(X, Y, noise_sd=SD, noise_group=group, noise_covariates=z)
    scale = np.array([0.7, 1.9])
    sd = np.hypot(scale[group] * np.exp(z @ [0.1, -0.4]) * SD, 0.3)
    expected = stats.t(3.3, X @ W, sd).logpdf(Y).sum() + stats.gamma(2.1, scale=1 / 0.7).logpdf(scale).sum()
    expected += stats.norm(0.2, 0.9).logpdf(-0.4) + stats.lognorm(1, scale=np.e).logpdf(3.3)
    point = {"w": W, "scale_log__": np.log(scale), "scale_slope": [-0.4], "dof_log__": np.log(3.3)}
    assert model.compile_logp(jacobian=False)(point) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("spread", "free"), [(0.0, "w_raw"), (10.0, "w")])
def test_a_learned_prior_is_centred_only_where_the_data_fix_it(spread, free):
    table = pd.DataFrame({"lab": list("aabbccd"), "y": Y + spread * np.array([0, 0, 1, 1, 2, 2, 3])})
    model = bw.Model("y ~ lab", prior_sd={"lab": bw.HalfNormal(1)}).to_pymc(table, noise_sd=1)
    assert [variable.name for variable in model.free_RVs] == ["prior_sd.lab", free]


@pytest.mark.parametrize(("spelling", "value"), [("prior_sd", 0.0), ("prior_precision", np.inf)])
def test_a_prior_held_at_zero_width_fixes_w(spelling, value):
    problem = (
        bw.Model(**{spelling: bw.Gamma(2, 1)}, prior_mean=W).fit(X, Y, noise_sd=SD, method="optimize")._fit.problem
    )
    model = joint_model(problem, {spelling: np.array(value)})
    np.testing.assert_array_equal(model["w"].eval(), W)


def test_a_learned_kernel_has_covariance_k_and_a_true_gradient_although_k_is_singular():
    x = np.array([0.0, 0.0, 0.4, 0.9, 0.9, 1.5, 3.0])
    model = bw.Model(kernel=bw.kernels.Matern52(bw.LogNormal(0, 1), 1.3)).to_pymc(x, Y, noise_sd=SD)
    assert "w" not in model.named_vars

    def at(log_length, z):
        return {"kernel.lengthscale_log__": log_length, "f_raw": z}

    curve = model.compile_fn(model.replace_rvs_by_values([model["f"]])[0])
    root = np.array([curve(at(0.2, z)) for z in np.eye(7)])
    np.testing.assert_allclose(root.T @ root, bw.kernels.Matern52(np.exp(0.2), 1.3)(x), atol=1e-13)
    logp, step = model.compile_logp(), 1e-5
    differences = [logp(at(0.2 + h[0], SD + h[1:])) - logp(at(0.2 - h[0], SD - h[1:])) for h in step * np.eye(8)]
    np.testing.assert_allclose(model.compile_dlogp()(at(0.2, SD)), np.array(differences) / (2 * step), atol=1e-6)
