"""MarginalRegression and recover_coef against dense Gaussian algebra."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.graph.traversal import ancestors
from scipy import stats

import bayes_wreg as bw
from bayes_wreg.pymc import MarginalRegression, recover_coef

TALL, WIDE = (9, 3), (4, 7)


def problem(n, d):
    rng = np.random.default_rng(n * d)
    A, B = rng.normal(size=(n, n)), rng.normal(size=(d, d))
    return rng.normal(size=(n, d)), rng.normal(size=n), A @ A.T + np.eye(n), B @ B.T + np.eye(d), rng.normal(size=d)


def spelled(spelling, cov):
    """An argument that states `cov` or its diagonal, and the covariance that it means."""
    kind = spelling.partition("_")[2]
    if kind in ("cov", "matrix"):
        return {spelling.replace("matrix", "precision"): cov if kind == "cov" else pt.linalg.inv(cov)}, cov
    return {spelling: pt.diag(cov) ** {"sd": 0.5, "var": 1, "precision": -1}[kind]}, pt.diag(pt.diag(cov))


def log_density(model, **point):
    return model.compile_logp(model.observed_RVs)(point)


def trace_of(draws=4000, **values):
    values = values or {"other": 0.0}
    posterior = xr.Dataset(
        {name: (("chain", "draw"), np.broadcast_to(v, (2, draws // 2))) for name, v in values.items()}
    )
    return xr.DataTree.from_dict({"posterior": posterior})


def assert_gaussian(draws, mean, cov):
    standard = np.linalg.solve(np.linalg.cholesky(cov), (draws.reshape(-1, len(mean)) - mean).T)
    error = standard.shape[1] ** -0.5
    assert np.abs(standard.mean(axis=1)).max() < 4.5 * error
    assert np.abs(np.cov(standard) - np.eye(len(mean))).max() < 4.5 * np.sqrt(2) * error


@pytest.mark.parametrize(
    ("shape", "noise", "prior"),
    [
        (TALL, "noise_sd", "prior_sd"),
        (TALL, "noise_cov", "prior_matrix"),
        (TALL, "noise_precision", "prior_cov"),
        (WIDE, "noise_var", "prior_precision"),
        (WIDE, "noise_matrix", "prior_cov"),
    ],
)
def test_density_and_gradient_equal_the_dense_normal(shape, noise, prior):
    X, y, C, S, mean = problem(*shape)
    with pm.Model() as model:
        t = pm.Flat("t", shape=4)
        design, centre = X + t[0] * X**2, mean * t[1]
        noise_argument, noise_cov = spelled(noise, C + pt.exp(t[2]) * np.eye(len(C)))
        prior_argument, prior_cov = spelled(prior, S + pt.exp(t[3]) * np.eye(len(S)))
        ours = MarginalRegression("y", design, observed=y, prior_mean=centre, **noise_argument, **prior_argument)
        dense = pm.MvNormal("dense", design @ centre, cov=design @ prior_cov @ design.T + noise_cov, observed=y)
    results = []
    for variable in (ours, dense):
        logp = model.logp(variable)
        results.append(model.compile_fn([logp, pytensor.grad(logp, model.value_vars[0])])({"t": [0.3, -1, 0.2, 0.7]}))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.slow
def test_second_derivative_equals_the_dense_normal():
    X, y, *_ = problem(*TALL)
    with pm.Model() as model:
        t = pm.Flat("t")
        ours = MarginalRegression("y", X, observed=y, noise_sd=pt.exp(t), prior_sd=2)
        dense = pm.MvNormal("dense", np.zeros(len(y)), cov=4 * X @ X.T + pt.exp(2 * t) * np.eye(len(y)), observed=y)
    at = model.value_vars[0]
    found, expected = model.compile_fn([pt.grad(pt.grad(model.logp(v), at), at) for v in (ours, dense)])({"t": 0.3})
    assert found == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("shape", "n_flat"), [(TALL, 0), (TALL, 1), (TALL, 3), (WIDE, 0), (WIDE, 2)])
@pytest.mark.parametrize("full", [False, True])
def test_flat_priors_and_recovered_draws(shape, n_flat, full):
    X, y, C, H, mean = problem(*shape)
    H = H if full else np.diag(np.diag(H))
    C = C if full else np.diag(np.diag(C))
    H[:n_flat] = H[:, :n_flat] = 0
    arguments = (
        {"noise_cov": C, "prior_precision": H} if full else {"noise_var": np.diag(C), "prior_precision": np.diag(H)}
    )
    with pm.Model() as model:
        MarginalRegression("y", X, observed=y, prior_mean=mean, **arguments)
    cov = np.linalg.inv(X.T @ np.linalg.solve(C, X) + H)
    w = cov @ (X.T @ np.linalg.solve(C, y) + H @ mean)
    # p(y) = p(y | w) p(w) / p(w | y), at any w.
    expected = stats.multivariate_normal(X @ w, C).logpdf(y) - stats.multivariate_normal(w, cov).logpdf(w)
    if n_flat < len(w):
        expected += stats.multivariate_normal(mean[n_flat:], np.linalg.inv(H[n_flat:, n_flat:])).logpdf(w[n_flat:])
    assert log_density(model) == pytest.approx(expected, rel=1e-10)
    assert_gaussian(recover_coef(trace_of(), model=model, rng=0)["posterior"]["y_coef"].values, w, cov)


def test_timestamps_and_a_large_offset_cost_no_accuracy():
    rng = np.random.default_rng(0)
    t, y = np.arange(20.0), np.round(rng.normal(size=20), 2)
    densities = []
    for shift, offset in ((0, 0), (1.7e9, 1e8)):
        with pm.Model() as model:
            MarginalRegression("y", np.column_stack([np.ones(20), t + shift]), observed=y + offset, noise_sd=1)
        densities.append(log_density(model))
    assert densities[1] == pytest.approx(densities[0], abs=1e-5)


@pytest.mark.parametrize("shape", [(300, 2), (2, 300)])
def test_the_large_square_matrix_is_never_built(shape):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd")
        MarginalRegression("y", rng.normal(size=shape), observed=rng.normal(size=shape[0]), noise_sd=sd, prior_sd=1)
    matrices = [v for v in ancestors([model.logp(), model.dlogp()]) if getattr(v, "ndim", 0) == 2]
    values = model.compile_fn(matrices, on_unused_input="ignore")({"sd_log__": 0.0})
    assert max(value.size for value in values) < 1000


def test_data_can_be_replaced():
    X, y, *_ = problem(9, 4)
    with pm.Model(coords={"term": list("abcd")}) as model:
        design = pm.Data("X", X[:2], dims=("row", "term"))
        MarginalRegression("y", design, observed=pm.Data("data", y[:2]), noise_sd=pm.Data("sd", np.ones(2)), prior_sd=2)
        pm.set_data({"X": X, "data": y, "sd": np.r_[np.full(8, 0.5), np.inf]})
    expected = stats.multivariate_normal(cov=4 * X[:8] @ X[:8].T + 0.25 * np.eye(8)).logpdf(y[:8])
    assert log_density(model) == pytest.approx(expected, rel=1e-10)
    with pytest.raises(bw.InputError, match="does not say which it was drawn with"):
        recover_coef(trace_of(4), model=model)
    pm.set_data({"X": X[:2], "data": y[:2], "sd": np.ones(2)}, model=model)
    assert list(recover_coef(trace_of(4), model=model)["posterior"]["y_coef"]["term"]) == list("abcd")


def test_rows_of_zero_precision_count_for_nothing():
    X, y, *_ = problem(*TALL)
    results = []
    for rows, precision in ((slice(None), np.r_[0, np.ones(8)]), (slice(1, None), np.ones(8))):
        with pm.Model() as model:
            MarginalRegression("y", X[rows], observed=y[rows], noise_precision=pm.HalfNormal("g") * precision)
        results.append(model.compile_fn([model.logp(), model.dlogp().sum()])({"g_log__": 0.4}))
    np.testing.assert_allclose(*results, rtol=1e-12)


def test_values_outside_the_support_are_rejected():
    X, y, *_ = problem(*TALL)
    with pm.Model() as model:
        MarginalRegression("y", X, observed=y, noise_sd=pm.Normal("a"), prior_sd=pm.Normal("b"))
    with np.errstate(all="ignore"):
        assert log_density(model, a=-1.0, b=1.0) == log_density(model, a=1.0, b=-1.0) == -np.inf
    assert log_density(model, a=1.0, b=0.0) == pytest.approx(stats.norm.logpdf(y).sum())


def test_several_in_one_model_follow_each_draw():
    X, y, *_ = problem(*TALL)
    frame = pd.DataFrame(X, columns=["one", "two", "three"])
    with pm.Model() as model:
        sd = pm.HalfNormal("sd")
        MarginalRegression("first", frame, observed=y, noise_sd=sd, prior_sd={"two": 2 * sd, "three": 1})
        MarginalRegression("second", X[:, 0], observed=-y, noise_sd=3 * sd)
    trace = trace_of(4000, sd=np.array([[0.1], [5.0]]))
    posterior = recover_coef(trace, model=model, rng=0)["posterior"]
    assert "first_coef" not in trace["posterior"]
    assert list(posterior["first_column"]) == list(frame)
    for chain, s in enumerate((0.1, 5.0)):
        cov = np.linalg.inv(X.T @ X / s**2 + np.diag([0, (2 * s) ** -2, 1]))
        assert_gaussian(posterior["first_coef"].values[chain], cov @ X.T @ y / s**2, cov)
        size = X[:, 0] @ X[:, 0]
        assert_gaussian(posterior["second_coef"].values[chain], [-X[:, 0] @ y / size], [[9 * s**2 / size]])
    first, again = (recover_coef(trace_of(4, sd=1.0), model=model, rng=5)["posterior"]["first_coef"] for _ in range(2))
    np.testing.assert_array_equal(first, again)
    with pytest.raises(bw.InputError, match="lacks 'sd'"):
        recover_coef(trace_of(4), model=model)


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_recovery_when_every_argument_varies(shape):
    X, y, C, H, mean = problem(*shape)
    with pm.Model() as model:
        t = pm.HalfNormal("t")
        MarginalRegression("y", X * t, observed=y, noise_cov=C / t, prior_precision=H * t, prior_mean=mean * t)
    draws = recover_coef(trace_of(2000, t=np.array([[0.5], [2.0]])), model=model, rng=0)["posterior"]["y_coef"].values
    for chain, t in enumerate((0.5, 2.0)):
        cov = np.linalg.inv(t**3 * X.T @ np.linalg.solve(C, X) + t * H)
        assert_gaussian(draws[chain], t**2 * cov @ (X.T @ np.linalg.solve(C, y) + H @ mean), cov)


@pytest.mark.parametrize("full", [False, True])
def test_predictive_draws_have_the_marginal_distribution(full):
    X, y, C, S, mean = problem(4, 2)
    arguments = {"noise_cov": C, "prior_cov": S} if full else {"noise_var": np.diag(C), "prior_sd": np.diag(S) ** 0.5}
    C, S = (C, S) if full else (np.diag(np.diag(C)), np.diag(np.diag(S)))
    with pm.Model():
        variable = MarginalRegression("y", X, observed=y, prior_mean=mean, **arguments)
        draws = pm.sample_prior_predictive(2000, random_seed=0)["prior_predictive"]["y"].values
    assert_gaussian(draws, X @ mean, X @ S @ X.T + C)
    assert pm.draw(variable).shape == (4,)


def test_pymc_takes_the_recovered_trace():
    X, y, *_ = problem(*TALL)
    with pm.Model(coords={"row": range(9)}) as model:
        MarginalRegression("y", X, observed=y, noise_sd=pm.HalfNormal("sd"), prior_sd=1, dims="row")
        quick = {"progressbar": False, "compute_convergence_checks": False}
        trace = pm.sample(10, tune=10, chains=1, step=pm.Metropolis(), random_seed=0, **quick)
        trace = recover_coef(trace, model=model, rng=0)
        with pytest.raises(bw.InputError, match=r"from their prior.*unmarginalize"):
            pm.sample_posterior_predictive(trace, progressbar=False, random_seed=0)
        with bw.pymc.unmarginalize(model):
            predicted = pm.sample_posterior_predictive(trace, progressbar=False, random_seed=0)
        pm.compute_log_likelihood(trace, progressbar=False)
    assert predicted["posterior_predictive"]["y"].dims == ("chain", "draw", "row")
    assert trace["log_likelihood"]["y"].shape == (1, 10)


def test_a_flat_prior_has_no_predictive():
    with pm.Model():
        variable = MarginalRegression("y", np.ones(3), observed=[1, 2, 4], noise_sd=1)
    with pytest.raises(bw.InputError, match="flat prior"):
        pm.draw(variable)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"noise_sd": None}, "No noise was stated"),
        ({"noise_var": 1}, "noise_sd and noise_var"),
        ({"prior_sd": 1, "prior_precision": 1}, "prior_precision and prior_sd"),
        ({"noise_sd": [1, -1, 1]}, "noise_sd is negative in row 1"),
        ({"noise_sd": pt.constant([1.0, 0, 1])}, "noise_sd is zero in row 1"),
        ({"noise_sd": [1, np.nan, 1]}, "noise_sd has missing values"),
        ({"noise_sd": [1, 1]}, "each of the 3 rows"),
        ({"noise_sd": None, "noise_cov": np.ones((3, 3))}, "not positive definite"),
        ({"observed": [1, np.nan, 3]}, "observed has missing values .* row 1"),
        ({"observed": [1, 2]}, "each of the 3 rows"),
        ({"X": [1, np.inf, 3]}, "X has infinite values in row 1"),
        ({"X": [[1, 1, 2], [0, 1, 2], [0, 1, 2]]}, "columns 'x1', 'x2'"),
        ({"prior_sd": -1}, "prior_sd is zero or negative"),
        ({"prior_sd": [1, 1]}, "is for 2 coefficients"),
        ({"prior_sd": bw.HalfNormal(1)}, "pass a PyMC variable"),
        ({"X": pd.Series([1, 2, 3]), "observed": pd.Series([1, 2, 3], index=[2, 1, 0])}, "different pandas indexes"),
    ],
)
def test_bad_input(changes, message):
    with pm.Model(), pytest.raises(bw.InputError, match=message):
        MarginalRegression("y", **{"X": [1, 2, 3], "observed": [1, 2, 4], "noise_sd": 1, **changes})


def test_shapes_of_random_arguments_are_checked():
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", shape=2)
        with pytest.raises(bw.InputError, match="each of the 3 rows"):
            MarginalRegression("y", [1, 2, 3], observed=[1, 2, 4], noise_sd=sd)
        with pytest.raises(bw.InputError, match="is for 2 coefficients"):
            MarginalRegression("y", [1, 2, 3], observed=[1, 2, 4], noise_sd=1, prior_sd=sd)
        with pytest.raises(bw.InputError, match="must be data"):
            MarginalRegression("y", [1, 2], observed=sd, noise_sd=1)
    with pytest.raises(bw.InputError, match="no MarginalRegression"):
        recover_coef(trace_of(4), model=model)


@pytest.mark.parametrize("n_new", [9, 2, 1])
def test_recovery_uses_the_data_that_the_trace_was_drawn_with(n_new):
    X, y, *_ = problem(*TALL)
    with pm.Model() as model:
        sd = pm.HalfNormal("scale") * pm.Data("sd", np.ones(9)) * pm.Data("factor", 1.0)
        MarginalRegression("y", pm.Data("X", X), observed=pm.Data("data", y), noise_sd=sd)
        quick = {"progressbar": False, "compute_convergence_checks": False}
        trace = pm.sample(5, tune=0, chains=1, step=pm.Metropolis(), random_seed=0, **quick)
        before = recover_coef(trace, model=model, rng=0)["posterior"]["y_coef"]
        pm.set_data({"X": X[:n_new] + 1, "data": np.zeros(n_new), "sd": np.full(n_new, 7.0), "factor": 2.0})
    np.testing.assert_array_equal(recover_coef(trace, model=model, rng=0)["posterior"]["y_coef"], before)
    assert len(model["data"].get_value()) == n_new


def test_observed_data_of_one_column_are_refused():
    with pm.Model(), pytest.raises(bw.InputError, match=r"observed must be a vector.*\(3, 1\).*ravel"):
        MarginalRegression("y", [1, 2, 3], observed=pm.Data("data", np.ones((3, 1))), noise_sd=1)
