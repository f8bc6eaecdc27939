"""A fit that combines features answers each question, and its answers agree with each other and with an oracle."""

import pickle
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import bayes_wreg as bw
from bayes_wreg._cli import main
from tests import test_feature_pairs as pairs

N = 24
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"t": np.linspace(0, 10, N), "lab": list("abcd") * (N // 4), "sd": RNG.uniform(0.15, 0.3, N)})
NOISE = RNG.normal(0, TABLE["sd"])
NEW = TABLE.iloc[[0, 5, 22]]
DRAWS = 200

GAUSSIAN = ["groups+equation", "groups+kernel", "kernel+equation", "groups+kernel+equation"]
SAMPLED = ["groups+limits", "equation+limits+student", "xerrors+student"]
SLOWLY_SAMPLED = ["groups+equation+student", "groups+kernel+limits"]
COMBINATIONS = [*GAUSSIAN, *SAMPLED, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOWLY_SAMPLED)]


def model_of(name):
    """With `Auto()` for all that can be learned."""
    formula = "y = base + a * exp(-t / tau)" if "equation" in name else "y ~ t"
    return bw.Model(
        formula + (" + (1 | lab)" if "groups" in name else ""),
        parameters={"tau": bw.LogUniform(0.2, 20)} if "equation" in name else None,
        kernel=bw.kernels.Matern32(1, bw.Auto(), columns="t") if "kernel" in name else None,
        noise=bw.Noise(dof=4 if "student" in name else None),
    )


def options_of(name):
    if name in GAUSSIAN:
        return {"noise_sd": "sd", "method": "reml"}
    return {
        "noise_sd": "sd",
        "below": "low" if "limits" in name else None,
        "input_sd": {"t": 0.1} if "xerrors" in name else None,
        "draws": DRAWS,
        "rng": 1,
    }


@cache
def table_of(name):
    """Rows that have just the parts of the model, so that its errors are right."""
    t = TABLE["t"]
    y = 1 + NOISE + (5 * np.exp(-t / 2) if "equation" in name else -0.1 * t)
    if "groups" in name:
        y += np.tile([-0.6, 0.5, 0.0, 0.3], N // 4)
    if "kernel" in name:
        y += 0.4 * np.sin(1.5 * t)
    limit = y.quantile(0.2) if "limits" in name else -np.inf
    return TABLE.assign(y=y.clip(lower=limit), low=y < limit)


@cache
def fitted(name):
    return model_of(name).fit(table_of(name), **options_of(name))


def assert_draws_match(draws, distribution):
    """To four Monte Carlo errors, if half of the draws are effective."""
    error = 4 / np.sqrt(len(draws) / 2)
    np.testing.assert_array_less(np.abs(draws.mean(axis=0) - distribution.mean), error * distribution.sd)
    np.testing.assert_allclose(draws.std(axis=0), distribution.sd, rtol=error)


def dense_reml(name):
    """The coefficients and their sds. The variances are those of the equation's tangent at its best fit."""
    table = table_of(name)
    t = table["t"].to_numpy()
    y = table["y"].to_numpy()
    labs = pd.get_dummies(table["lab"]).to_numpy(float)
    distance = np.sqrt(3) * np.abs(t[:, None] - t)
    terms = {"groups": labs @ labs.T, "kernel": (1 + distance) * np.exp(-distance)}
    covariances = np.array([matrix for term, matrix in terms.items() if term in name])

    def least_squares(log_sds, X, response):
        precision = np.linalg.inv(np.diag(table["sd"] ** 2) + np.tensordot(np.exp(2 * log_sds), covariances, 1))
        covariance = np.linalg.inv(X.T @ precision @ X)
        w = covariance @ X.T @ precision @ response
        deviance = response @ precision @ (response - X @ w)
        return deviance - np.linalg.slogdet(precision)[1] - np.linalg.slogdet(covariance)[1], w, covariance

    def restricted_fit(X):
        best = optimize.minimize(lambda log_sds: least_squares(log_sds, X, y)[0], -np.ones(len(covariances)))
        _, w, covariance = least_squares(best.x, X, y)
        return w, np.sqrt(covariance.diagonal())

    if "equation" not in name:
        return restricted_fit(np.column_stack([np.ones(N), t]))
    a = 5.0
    tau = 2.0
    for _ in range(12):
        decay = np.exp(-t / tau)
        (base, a, step), sds = restricted_fit(np.column_stack([np.ones(N), decay, a * decay * t / tau**2]))
        tau += step
    return np.array([base, a, tau]), sds


@pytest.mark.parametrize("name", GAUSSIAN)
def test_reml_is_that_of_dense_matrices(name):
    unknowns = fitted(name)[["base", "a", "tau"] if "equation" in name else ["Intercept", "t"]]
    mean, sd = dense_reml(name)
    np.testing.assert_array_less(np.abs(unknowns.mean - mean), 0.01 * sd)
    np.testing.assert_allclose(unknowns.sd, sd, rtol=0.01)


@pytest.mark.parametrize("name", COMBINATIONS)
@pytest.mark.slow
def test_the_export_draws_what_the_fit_reports(name):
    post = fitted(name)
    tree = post.to_datatree(draws=DRAWS, rng=1, predictions=NEW, names="formula")

    def draws_of(group, variable):
        values = tree[group][variable].values
        return values.reshape(-1, *values.shape[2:])

    assert_draws_match(draws_of("predictions", "mu"), post.predict(NEW))
    assert_draws_match(draws_of("posterior", "mu"), post.predict(TABLE))
    assert np.isfinite(draws_of("log_likelihood", "y")).all()
    if "equation" in name:
        assert_draws_match(draws_of("posterior", "tau"), post["tau"])
    if "groups" in name:
        assert_draws_match(draws_of("posterior", "effects.lab"), post.effects["lab"])


@pytest.mark.parametrize(
    "name", [*GAUSSIAN, *(pytest.param(name, marks=pytest.mark.slow) for name in SAMPLED + SLOWLY_SAMPLED)]
)
def test_a_saved_or_pickled_fit_answers_alike(name, tmp_path):
    post = fitted(name)
    predicted = post.predict(NEW)
    post.save(tmp_path / "fit.nc")
    for other in (bw.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(post))):
        assert repr(other) == repr(post)
        np.testing.assert_allclose(other.predict(NEW).sd, predicted.sd, rtol=1e-9)


@pytest.mark.parametrize("name", ["groups+equation", "groups+kernel", "groups+kernel+equation", "groups+limits"])
def test_a_level_is_the_population_plus_its_effect(name):
    post = fitted(name)
    rows = {"t": [3.0] * 4, "lab": post.levels["lab"]}
    population = post.predict({"t": [3.0]}, effects=False)
    np.testing.assert_allclose(post.predict(rows).mean, population.mean + post.effects["lab"].mean[:, 0], atol=1e-8)

    unseen = post.predict({"t": [3.0], "lab": ["new"]}, new_levels=True)
    group_sd = post.hyper["group_sd.lab"]
    added_variance = group_sd.mean**2 + np.nan_to_num(group_sd.sd) ** 2
    np.testing.assert_allclose(unseen.sd**2, population.sd**2 + added_variance, rtol=0.01)


@pytest.mark.parametrize("name", GAUSSIAN)
def test_an_update_is_the_fit_to_all_rows(name):
    table = table_of(name)
    is_old = (table["lab"] != "d") & (table["t"] < 9)
    updated = model_of(name).fit(table[is_old], **options_of(name)).update(table[~is_old], **options_of(name))
    np.testing.assert_allclose(updated.predict(NEW).mean, fitted(name).predict(NEW).mean, atol=1e-3)


@pytest.mark.parametrize("name", ["groups+equation", "equation+limits+student"])
def test_a_reading_on_the_curve_is_inverted_to_its_time(name):
    post = fitted(name)
    reading = post.predict({"t": [1.0], "lab": ["b"]}).mean[0]
    time = post.invert(reading, bounds=(0, 4), x="t", given={"lab": "b"} if "groups" in name else None, noise_sd=0.1)
    assert abs(time.quantile(0.5) - 1) < 0.2 * time.sd


@pytest.mark.parametrize("name", ["groups+equation", "groups+limits"])
def test_the_plot_has_each_levels_curve(name):
    post = fitted(name)
    curves = [line.get_xydata() for line in bw.plots.fit(post).lines if len(line.get_xydata()) > N]
    plt.close("all")
    for level, curve in zip(post.levels["lab"], curves, strict=True):
        t, height = curve[::50].T
        np.testing.assert_allclose(height, post.predict({"t": t, "lab": [level] * len(t)}).mean, atol=1e-8)


@pytest.mark.parametrize(
    "features",
    [
        ("group terms", "limits"),
        pytest.param(("kernel", "Student-t"), marks=pytest.mark.slow),
        pytest.param(("kernel", "limits"), marks=pytest.mark.slow),
        pytest.param(("group terms", "equation", "Student-t"), marks=pytest.mark.slow),
    ],
    ids="+".join,
)
def test_leave_one_out_is_the_oracles_without_a_refit(features, monkeypatch):
    monkeypatch.setattr("bayes_wreg._results.loo_draws.MOST_REFITS", 0)
    fit = pairs.fit_with(*features)
    result = fit.post.loo()
    np.testing.assert_allclose(result.elpd_i.values, fit.oracle.loo(), atol=fit.tolerance)

    densities = np.exp(fit.regression.row_log_likelihoods(fit.oracle.values))
    log_fitted = np.log(fit.oracle.weights @ densities).sum()
    assert result.elpd + result.p == pytest.approx(log_fitted, abs=np.sqrt(pairs.N) * fit.tolerance)


def test_a_sampled_fit_says_that_it_leaves_out_only_rows():
    with pytest.raises(bw.InputError, match=r"whole level.*Use loo\(\) without by"):
        fitted("groups+limits").loo(by="lab")


def test_the_command_line_fits_groups_with_an_equation(tmp_path):
    name = "groups+equation"
    table_of(name).to_csv(tmp_path / "rows.csv", index=False)
    options = ["--sd", "sd", "--range", "tau=0.2:20", "--reml", "--save", str(tmp_path / "fit.nc")]
    assert main(["fit", str(tmp_path / "rows.csv"), model_of(name).formula, *options]) == 0
    pd.testing.assert_frame_equal(bw.load(tmp_path / "fit.nc").summary(), fitted(name).summary(), rtol=1e-4)
