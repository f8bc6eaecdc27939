"""Peaks, the error function, `pi`, and functions of the user's own."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from scipy.optimize import curve_fit

import bayes_wreg as bw

PEAK = {"centre": bw.Uniform(-3, 3), "sd": bw.LogUniform(0.05, 5), "hwhm": bw.LogUniform(0.05, 5)}


def voigt(x, centre, sd, hwhm):
    return special.voigt_profile(x - centre, sd, hwhm)


def with_shape(shape):
    return bw.Model("y = base + area * shape(x, centre, sd, hwhm)", parameters=PEAK, functions={"shape": shape})


BUILT_IN = bw.Model("y = base + area * voigt(x, centre, sd, hwhm)", parameters=PEAK)


@pytest.fixture(scope="module")
def spectrum():
    x = np.linspace(-5, 5, 40)
    return pd.DataFrame({"x": x, "y": np.random.default_rng(0).normal(0.1 + 3 * voigt(x, 0.3, 0.6, 0.4), 0.02)})


@pytest.mark.parametrize("model", [BUILT_IN, with_shape(voigt)], ids=["built in", "own"])
def test_a_voigt_peak_agrees_with_curve_fit(spectrum, model):
    def curve(x, base, area, *shape):
        return base + area * voigt(x, *shape)

    estimate, covariance = curve_fit(curve, spectrum["x"], spectrum["y"], [0.1, 3, 0.3, 0.6, 0.4], ftol=1e-14)
    found = model.fit(spectrum, method="reml")[["base", "area", *PEAK]]
    assert_allclose(found.mean, estimate, rtol=1e-4)
    assert_allclose(found.sd, np.sqrt(covariance.diagonal()), rtol=1e-4)


def values_of(formula, x):
    """Those of the one column of a formula."""
    post = bw.Model(formula).fit({"x": [0.3, 0.4], "y": [1.0, 1.0]}, noise_sd=10)
    return post.predict({"x": x}).mean / post.coef.mean


@pytest.mark.parametrize("call", ["gaussian(x, 1, 0.7)", "lorentzian(x, 1, 0.7)", "voigt(x, 1, 0.7, 0.3)"])
def test_a_peak_has_unit_area(call):
    angles = np.pi * ((np.arange(400) + 0.5) / 400 - 0.5)
    heights = values_of(f"y = area * {call}", np.tan(angles))
    assert_allclose(np.pi * np.mean(heights / np.cos(angles) ** 2), 1, rtol=1e-8)


@pytest.mark.parametrize("form", ["y ~ 0 + {}", "y = a * {}"])
@pytest.mark.parametrize(
    ("call", "function"),
    [
        ("erf(x)", special.erf),
        ("erfc(x)", special.erfc),
        ("erfcx(x)", special.erfcx),
        ("sin(pi * x)", lambda x: np.sin(np.pi * x)),
        ("gaussian(x, 1, 0.7)", stats.norm(1, 0.7).pdf),
        ("lorentzian(x, 1, 0.7)", stats.cauchy(1, 0.7).pdf),
    ],
)
def test_functions_are_those_of_scipy(form, call, function):
    x = np.array([-2.5, 0.1, 1.7, 9.3])
    assert_allclose(values_of(form.format(call), x), function(x), rtol=1e-12)


@pytest.mark.parametrize("formula", ["y ~ 0 + I(pi * x)", "y = a * pi * x"])
def test_pi_keeps_the_meaning_that_it_had_in_the_fit(formula):
    table = {"x": [1.0, 2.0], "y": [6.0, 12.0]}
    constant = bw.Model(formula).fit(table, noise_sd=1)
    assert_allclose(constant.coef.mean, 6 / np.pi)
    assert_allclose(constant.predict({"x": [1.0], "pi": [5.0]}).mean, 6)

    column = bw.Model(formula).fit(table | {"pi": [2.0, 2.0]}, noise_sd=1)
    assert_allclose(column.predict({"x": [1.0], "pi": [5.0]}).mean, 15)
    with pytest.raises(bw.InputError, match="needs the column 'pi'"):
        column.predict({"x": [1.0]})


def test_a_parameter_called_pi_comes_first():
    x = np.linspace(1, 3, 6)
    model = bw.Model("y = a * x**pi", parameters={"pi": bw.Uniform(0, 5)})
    assert_allclose(model.fit({"x": x, "y": 2 * x**1.5}, noise_sd=0.1, method="reml")["pi"].mean, 1.5)


def test_a_function_gets_a_float_for_each_level_of_a_parameter():
    def decay(t, tau):
        assert isinstance(t, np.ndarray)
        assert isinstance(tau, float)
        return np.exp(-t / tau)

    t, run = np.repeat([0.0, 1.0, 2.0, 4.0], 2), np.tile([1, 0], 4)
    table = {"t": t, "run": run, "y": 3 * np.exp(-t / np.array([1.0, 2.5])[run])}
    model = bw.Model("y = a * f(t, tau[run])", parameters={"tau": bw.LogUniform(0.1, 10)}, functions={"f": decay})
    assert_allclose(model.fit(table, noise_sd=0.1, method="reml")[["a", "tau[0]", "tau[1]"]].mean, [3, 1, 2.5])


def test_one_name_may_stand_for_two_functions(spectrum):
    for function in (np.sin, np.cos):
        post = bw.Model("y ~ f(x)", functions={"f": function}).fit(spectrum, noise_sd=1)
        assert_allclose(post.coef.mean[::-1], np.polyfit(function(spectrum["x"]), spectrum["y"], 1))


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (lambda *arguments: 1 / 0, "raised ZeroDivisionError"),
        (lambda x: x, "raised TypeError"),
        (lambda x, *others: x[1:], r"gave the shape \(39,\), and not \(40,\)"),
        (lambda x, *others: x[:, None], r"gave the shape \(40, 1\)"),
        (lambda x, *others: 1j * x, "gave values of the type complex"),
    ],
)
def test_a_faulty_function_is_named_with_its_arguments(spectrum, shape, words):
    call = r"The call shape\(\[-5, -4\.74359, -4\.48718, … 40 rows\](, [-\d.e]+){3}\) "
    with pytest.raises(bw.InputError, match=call + words):
        with_shape(shape).fit(spectrum)


@pytest.mark.parametrize(
    "shape",
    [
        lambda x, sd: np.convolve(voigt(x, 0.3, sd, 0.4), np.ones(3) / 3)[1:-1],
        lambda x, sd: voigt(x, 0.3, sd, 0.4) / voigt(x, 0.3, sd, 0.4).sum(),
    ],
    ids=["convolved", "normalised"],
)
@pytest.mark.parametrize("formula", ["y = base + area * shape(x, sd)", "y ~ shape(x, 0.6)"])
def test_a_function_whose_rows_depend_on_each_other_is_refused(spectrum, formula, shape):
    model = bw.Model(formula, parameters={"sd": PEAK["sd"]} if "=" in formula else None, functions={"shape": shape})
    with pytest.raises(bw.InputError, match=r"'shape' gives a row depends on the other rows.*a grid of its own"):
        model.fit(spectrum, method="reml")


@pytest.mark.parametrize(("name", "words"), [("voigt", "compute voigt"), ("shape", "your own function 'shape'")])
@pytest.mark.slow
def test_check_refuses_what_pymc_cannot_compute(spectrum, name, words):
    formula = f"y = base + area * {name}(x, 0.3, sd, 0.4)"
    model = bw.Model(formula, parameters={"sd": PEAK["sd"]}, functions={"shape": voigt} if name == "shape" else None)
    with pytest.raises(bw.InputError, match=words):
        model.fit(spectrum, noise_sd=0.02).check()


def test_a_saved_fit_needs_its_function_again(spectrum, tmp_path):
    model = bw.Model("y = base + a * shape(x, 0.3, sd, 0.4)", parameters={"sd": PEAK["sd"]}, functions={"shape": voigt})
    post = model.fit(spectrum, noise_sd=0.02)
    post.save(tmp_path / "fit.nc")
    for functions in (None, {"other": voigt}):
        with pytest.raises(bw.InputError, match=r"your own 'shape'.*functions="):
            bw.load(tmp_path / "fit.nc", functions=functions)
    loaded = bw.load(tmp_path / "fit.nc", functions={"shape": voigt})
    assert_allclose(loaded.predict({"x": [0.77]}).interval(), post.predict({"x": [0.77]}).interval(), rtol=1e-10)


def true_anomaly(t, period, e, phase):
    """Kepler's equation, by Newton's method."""
    mean = 2 * np.pi * t / period - phase
    eccentric = mean + e * np.sin(mean)
    for _ in range(6):
        eccentric -= (eccentric - e * np.sin(eccentric) - mean) / (1 - e * np.cos(eccentric))
    return 2 * np.arctan2(np.sqrt(1 + e) * np.sin(eccentric / 2), np.sqrt(1 - e) * np.cos(eccentric / 2))


@pytest.mark.slow
def test_an_orbit_is_recovered_beside_jitter_and_stellar_activity():
    rng = np.random.default_rng(0)
    t, instrument = np.sort(rng.uniform(-60, 60, 70)), np.arange(70) % 2
    truth = {"period": 11.3, "e": 0.35, "phase": 2.5, "h": 20.0, "k": -12.0, "gamma[0]": 5.0, "gamma[1]": -30.0}
    truth |= {"extra_sd[0]": 1.0, "extra_sd[1]": 4.0, "amplitude": 4.0}
    anomaly = true_anomaly(t, 11.3, 0.35, 2.5)
    activity = 4.0**2 * np.exp(-np.abs(t - t[:, None]) / 30)
    noise = activity + np.diag(0.5**2 + np.array([1.0, 4.0])[instrument] ** 2)
    orbit = 20 * (np.cos(anomaly) + 0.35) - 12 * np.sin(anomaly) + np.array([5.0, -30.0])[instrument]
    table = {"t": t, "instrument": instrument, "rv": orbit + np.linalg.cholesky(noise) @ rng.normal(size=70)}

    model = bw.Model(
        "rv = gamma[instrument] + h * (cos(nu(t, period, e, phase)) + e) + k * sin(nu(t, period, e, phase))",
        parameters={"period": bw.LogUniform(5, 30), "e": bw.Uniform(0, 0.7), "phase": bw.Uniform(0, 2 * np.pi)},
        functions={"nu": true_anomaly},
        noise=bw.Noise(extra_sd=bw.HalfNormal(5)),
        kernel=bw.kernels.Matern12(30.0, bw.HalfNormal(5), columns="t"),
    )
    summary = model.fit(table, noise_sd=0.5, noise_group="instrument", rng=0).summary()
    found = summary.rename(lambda name: name.removeprefix("kernel.")).loc[list(truth)]
    assert (np.abs(found["mean"] - pd.Series(truth)) < 3.5 * found["sd"]).all(), found
    assert (found.loc[["period", "e", "h"], "sd"] < [0.03, 0.04, 1.5]).all(), found
    assert found.loc["extra_sd[0]", "upper"] < found.loc["extra_sd[1]", "lower"]
