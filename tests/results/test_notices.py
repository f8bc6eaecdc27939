"""What a fit tells its user: `FitError`, `post.warnings`, and the verdicts on the model."""

import contextlib
import io
import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, signal, stats

import bayes_wreg as bw
from bayes_wreg._cli import main

pytestmark = pytest.mark.filterwarnings("error::bayes_wreg.FitWarning")

LABS = pd.DataFrame(
    {
        "lab": range(11),
        "x": [1.62, 2.893, 2.936, 2.94, 2.96, 2.98, 3, 3.001, 3.07, 3.13, 7.71],
        "sd": [0.044, 0.0207, 0.0125, 0.0165, 0.0333, 0.1005, 0.05, 0.068, 0.085, 0.06, 0.99],
    }
)


def serial_noise(rng, size, correlation):
    return np.linalg.cholesky(correlation ** np.abs(np.subtract.outer(*[np.arange(size)] * 2))) @ rng.normal(size=size)


def test_warnings_are_kept_printed_and_saved(tmp_path):
    with pytest.warns(bw.FitWarning, match="scatter more than their errors allow") as caught:
        post = bw.Model("y ~ ablat").fit(bw.datasets.bcg(), noise_sd="sd")
    assert post.warnings == [str(warning.message) for warning in caught]
    post.save(tmp_path / "fit.nc")
    loaded = bw.load(tmp_path / "fit.nc")
    assert loaded.warnings == post.warnings
    assert repr(loaded).count("χ² = 30.73") == loaded._repr_html_().count("χ² = 30.73") == 1

    with warnings.catch_warnings(action="ignore"):
        assert bw.Model("y ~ ablat").fit(bw.datasets.bcg(), noise_sd="sd").warnings == post.warnings
    assert bw.Model("y ~ ablat").fit(bw.datasets.bcg()).warnings == []


def test_warnings_are_in_the_json(tmp_path, capsys):
    bw.datasets.bcg().to_csv(tmp_path / "bcg.csv", index=False)
    assert main(["fit", str(tmp_path / "bcg.csv"), "y ~ ablat", "--sd", "sd", "--json"]) == 0
    (message,) = json.loads(capsys.readouterr().out)["warnings"]
    assert message.startswith("χ² = 30.73 on 11")


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("true_sd", [1.0, 1.05])
def test_a_long_table_is_judged_as_a_short_one_is(offset, true_sd):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(20_000), rng.normal(size=(20_000, 2))])
    y = offset + X @ [1, 2, 3] + rng.normal(0, true_sd, 20_000)
    with pytest.warns(bw.FitWarning, match="scatter more") if true_sd > 1 else contextlib.nullcontext():
        bw.Model().fit(X, y, noise_sd=1)


def nearly_singular_fit():
    covariance = np.full((3, 3), 1 - 1e-14) + 1e-14 * np.eye(3)
    return bw.Model("y ~ x").fit({"x": [0, 1, 2], "y": [0, 1, 2]}, noise_cov=covariance)


def test_a_fit_error_holds_a_posterior_that_stays_unsound(tmp_path):
    with pytest.raises(bw.FitError, match="condition number") as raised:
        nearly_singular_fit()
    assert not isinstance(raised.value, bw.InputError)
    error = pickle.loads(pickle.dumps(raised.value))
    error.posterior.save(tmp_path / "fit.nc")
    for post in (raised.value.posterior, error.posterior, bw.load(tmp_path / "fit.nc")):
        assert repr(post).startswith("UNSOUND")
        assert "UNSOUND" in post._repr_html_()


def test_a_fit_error_is_exit_status_3_and_prints_no_numbers(tmp_path, capsys):
    year = np.arange(2010, 2021.0)
    y = 1 + 5 * np.exp(-(year - 2010) / 2) + np.random.default_rng(0).normal(0, 0.05, 11)
    pd.DataFrame({"year": year, "y": y}).to_csv(tmp_path / "decay.csv", index=False)
    arguments = ["y = b + a*exp(-year/tau)", "--sd", "0.05", "--range", "tau=1:100", "--save", str(tmp_path / "fit.nc")]
    assert main(["fit", str(tmp_path / "decay.csv"), *arguments]) == 3
    printed = capsys.readouterr()
    assert not printed.out
    assert "error: The best values of 'tau' lie at the edge" in printed.err
    assert not (tmp_path / "fit.nc").exists()


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_results_print_to_a_stream_without_greek(encoding):
    trials = bw.datasets.bcg().rename(columns={"ablat": "λ"})
    with pytest.warns(bw.FitWarning):
        post = bw.Model("y ~ λ").fit(trials, noise_sd="sd")
    meta = bw.Model("y ~ 1", noise=bw.Noise(extra_sd=bw.Auto())).fit(trials, noise_sd="sd")
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    with contextlib.redirect_stdout(stream):
        print(post, post.goodness_of_fit(), meta.heterogeneity(), flush=True)
    assert stream.buffer.getvalue().count(b"chi-squared = 30.73") == 2


def test_the_printed_fit_says_whose_errors_a_transformed_response_has():
    table = {"x": [0, 1, 2, 3, 4], "y": np.exp([1, 3, 2, 6, 7]), "my y": [1, 3, 2, 6, 7]}
    assert "errors are those of log(y), not of y." in repr(bw.Model("log(y) ~ x").fit(table, noise_sd=1))
    assert "errors are those" not in repr(bw.Model("log(y) ~ x").fit(table))
    assert "errors are those" not in repr(bw.Model("`my y` ~ x").fit(table, noise_sd=1))


@pytest.mark.parametrize("method", ["auto", "reml"])
@pytest.mark.parametrize(
    "model",
    [bw.Model("x ~ 1 + (1 | lab)"), bw.Model("x ~ C(lab)", prior_sd={"C(lab)": bw.Auto()})],
    ids=["group", "prior"],
)
def test_an_effect_for_each_row_leaves_no_p_value(model, method):
    goodness = model.fit(LABS, noise_sd="sd", method=method).goodness_of_fit()
    assert np.isnan(goodness.p_value)
    assert "no p-value" in repr(goodness)


@pytest.mark.parametrize(
    "model", [bw.Model("x ~ 1", noise=bw.Noise(extra_sd=bw.Auto())), bw.Model("x ~ (1 | lab)")], ids=["extra", "group"]
)
def test_an_outlier_does_not_hide_in_the_scatter_that_it_causes(model):
    x, variance = LABS["x"].to_numpy(), LABS["sd"].to_numpy() ** 2

    def deviance(tau):
        weights = 1 / (variance[1:] + tau**2)
        residuals = x[1:] - np.average(x[1:], weights=weights)
        return weights @ residuals**2 - np.log(weights).sum() + np.log(weights.sum())

    tau = optimize.minimize_scalar(deviance, bounds=(0, 0.3), options={"xatol": 1e-10}).x
    weights = 1 / (variance[1:] + tau**2)
    expected = (x[0] - np.average(x[1:], weights=weights)) / np.sqrt(variance[0] + tau**2 + 1 / weights.sum())
    assert expected == pytest.approx(-18.7, abs=0.05)  # As metafor's rstudent gives.
    assert model.fit(LABS, noise_sd="sd", method="reml").goodness_of_fit().z[0] == pytest.approx(expected, rel=1e-4)


def test_errors_in_x_are_checked_by_yorks_chi2():
    table = {"x": np.arange(1, 7.0), "y": [2, 7, 3, 12, 6, 15]}
    with pytest.warns(bw.FitWarning, match="scatter more"):
        goodness = bw.Model("y ~ x").fit(table, noise_sd=0.1, input_sd={"x": 0.1}, rng=0).goodness_of_fit()
    assert goodness.chi2 == pytest.approx(720, rel=0.02)
    assert goodness.dof == 4


def test_stated_errors_are_checked_beside_limits():
    table = {"x": np.arange(6.0), "y": [0.5, 4, 0.7, 7, 2.1, 9], "low": [True] + [False] * 5}
    with pytest.warns(bw.FitWarning, match="scatter more"):
        post = bw.Model("y ~ x").fit(table, noise_sd=0.1, below="low", rng=0)
    assert post.goodness_of_fit().p_value < 1e-10


def test_student_noise_excuses_a_few_outliers_but_not_errors_that_are_all_too_small():
    model = bw.Model("y ~ x", noise=bw.Noise(dof=4))
    with pytest.warns(bw.FitWarning, match="scatter more"):
        model.fit({"x": np.arange(1, 7.0), "y": [2, 7, 3, 12, 6, 15]}, noise_sd=0.1, rng=0)

    table = {"x": np.arange(20.0), "y": np.random.default_rng(0).normal(size=20) + 1000 * (np.arange(20) % 10 == 3)}
    post = model.fit(table, noise_sd=1, rng=0)
    assert post.warnings == []
    assert "further out than even these tails allow" in repr(post.goodness_of_fit())


def test_limits_that_say_nothing_do_not_excuse_errors_that_are_all_too_small():
    y = np.r_[np.random.default_rng(0).normal(0, 5, 20), np.full(60, 1e6)]
    with pytest.warns(bw.FitWarning, match="scatter more"):
        bw.Model("y ~ 1", noise=bw.Noise(dof=4)).fit({"y": y}, noise_sd=1, below=y > 1e5, rng=0, draws=200)


def test_a_limit_that_is_easily_met_leaves_the_chi2_of_the_other_rows():
    x = np.arange(12.0)
    y = x + np.random.default_rng(1).normal(size=12)
    is_limit = x % 4 == 0
    limited = bw.Model("y ~ x").fit({"x": x, "y": y + 100 * is_limit}, noise_sd=1, below=is_limit, rng=0)
    least_squares = np.polyfit(x[~is_limit], y[~is_limit], 1, full=True)[1][0]
    assert limited.goodness_of_fit().dof == 7
    assert limited.goodness_of_fit().chi2 == pytest.approx(least_squares, abs=0.15)


@pytest.mark.parametrize("method", ["auto", "reml"])
@pytest.mark.slow
def test_serially_correlated_residuals_are_warned_of_and_the_cure_is_not(method):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"month": np.arange(120.0)})
    table["y"] = 0.05 * table["month"] + serial_noise(rng, 120, 0.72)
    table = table.sample(frac=1, random_state=0)
    with pytest.warns(bw.FitWarning, match=r"residuals along 'month' correlate by 0\.[678].*Matern12"):
        bw.Model("y ~ month").fit(table, method=method)
    with pytest.warns(bw.FitWarning, match="Neighbouring residuals"):
        bw.Model().fit(np.column_stack([np.ones(120), table["month"]]), table["y"].to_numpy(), method=method)

    kernel = bw.kernels.Matern12(bw.Auto(), bw.Auto(), columns="month")
    assert bw.Model("y ~ month", kernel=kernel).fit(table, noise_sd=0.01, method=method).warnings == []


def test_serial_correlation_is_found_in_a_long_table_and_about_an_equation():
    rng = np.random.default_rng(0)
    t = np.arange(40_000.0)
    with pytest.warns(bw.FitWarning, match="Neighbouring residuals"):
        bw.Model("y ~ t").fit({"t": t, "y": np.convolve(rng.normal(size=len(t)), np.ones(4), "same")})
    table = {"t": t[:80], "y": 20 * np.exp(-t[:80] / 20) + serial_noise(rng, 80, 0.8)}
    with pytest.warns(bw.FitWarning, match="Neighbouring residuals"):
        bw.Model("y = a * exp(-t / tau)", parameters={"tau": bw.LogUniform(1, 100)}).fit(table)


@pytest.mark.slow
def test_serial_correlation_is_seldom_missed_and_seldom_imagined():
    rng = np.random.default_rng(0)

    def share_warned(x, noise):
        fits = (bw.Model("y ~ x").fit({"x": x, "y": x + noise()}, noise_sd=10) for _ in range(200))
        with warnings.catch_warnings(action="ignore"):
            return np.mean([bool(post.warnings) for post in fits])

    assert share_warned(np.arange(60.0), lambda: serial_noise(rng, 60, 0.7)) > 0.95
    assert share_warned(np.arange(60.0), lambda: rng.normal(size=60)) <= stats.binom.ppf(0.999, 200, 0.003) / 200
    # Replicates that were entered in rising order follow one another, but not along x.
    in_order = share_warned(np.repeat(np.arange(15.0), 8), lambda: np.sort(rng.normal(size=(15, 8))).ravel())
    assert in_order <= stats.binom.ppf(0.999, 200, 0.003) / 200


@pytest.mark.parametrize("others", ["C(month)", "month", "z0", " + ".join(f"z{k}" for k in range(12))])
@pytest.mark.parametrize("n_rows", [120, 12_000])
def test_other_inputs_do_not_hide_serial_correlation(others, n_rows):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(n_rows, 12))).add_prefix("z").assign(t=np.arange(n_rows))
    table["month"] = table["t"] % 12
    table["y"] = 0.05 * table["t"] + signal.lfilter([1], [1, -0.7], rng.normal(size=n_rows))
    with pytest.warns(bw.FitWarning, match=r"residuals along 't' correlate by 0\.[5-7]"):
        bw.Model(f"y ~ {others} + t").fit(table)


@pytest.mark.parametrize(("n_rows", "n_inputs", "seasons"), [(60, 10, 1), (24, 1, 12), (120, 2, 12)])
def test_many_inputs_and_seasons_raise_few_false_alarms(n_rows, n_inputs, seasons):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(n_rows, n_inputs))).add_prefix("z").assign(z0=np.arange(n_rows))
    model = bw.Model("y ~ " + " + ".join(table) + " + C(month)" * (seasons > 1))
    table["month"] = table["z0"] % seasons
    with warnings.catch_warnings(action="ignore"):
        fits = [model.fit(table.assign(y=rng.normal(size=n_rows)), noise_sd=10) for _ in range(100)]
    assert sum(bool(post.warnings) for post in fits) <= stats.binom.ppf(0.999, 100, 0.01)
