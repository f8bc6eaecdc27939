"""Equations whose best fit is hard to find: aliases, jumps, huge columns, and terms that the data do not need."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import bayes_wreg as bw

WAVE = "y = a*sin(w*x) + b*cos(w*x)"
pytestmark = pytest.mark.filterwarnings("ignore:.*separate solutions")


def chi2_at(columns, y):
    """The least sum of squares for each of the tables (B, N, D)."""
    basis = np.linalg.qr(columns)[0]
    return y @ y - np.sum((y @ basis) ** 2, axis=-1)


def wave_columns(angles):
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1)


def assert_matches_grid(distribution, grid, weights, cdf_within):
    """Under Jeffreys' prior on the coefficients, the weights are exp(−χ²/2) times the parameter's prior."""
    cdf = np.cumsum(weights) - weights / 2
    compared = np.searchsorted(cdf, np.linspace(0.005, 0.995, 100))
    assert_allclose(distribution.cdf(grid[compared]), cdf[compared], atol=cdf_within)


def two_runs():
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(0, 6, 10), 400 + rng.uniform(0, 6, 10)]
    return {"x": x, "y": np.sin(1.3 * x) + rng.normal(0, 0.4, 20)}


def test_a_frequency_from_two_runs_is_a_comb_of_aliases():
    table = two_runs()
    with pytest.warns(bw.FitWarning, match="separate solutions"):
        post = bw.Model(WAVE, parameters={"w": bw.Uniform(0.1, 15)}).fit(table, noise_sd=0.4)
    assert_allclose([post["w"].mean, post["w"].sd], [1.297, 0.060], atol=5e-4)

    grid = np.linspace(0.7, 1.9, 24_001)
    weights = special.softmax(-chi2_at(wave_columns(np.outer(grid, table["x"])), table["y"]) / 2 / 0.4**2)
    assert_matches_grid(post["w"], grid, weights, cdf_within=0.002)


@pytest.mark.filterwarnings("ignore:.*presses against")
def test_a_wave_in_pure_noise_keeps_its_thousand_modes():
    table = two_runs() | {"y": np.random.default_rng(1).normal(0, 0.4, 20)}
    post = bw.Model(WAVE, parameters={"w": bw.Uniform(0.1, 15)}).fit(table, noise_sd=0.4, rng=0)

    grid = np.linspace(0.1, 15, 30_001)
    weights = special.softmax(-chi2_at(wave_columns(np.outer(grid, table["x"])), table["y"]) / 2 / 0.4**2)
    assert_matches_grid(post["w"], grid, weights, cdf_within=0.05)


@pytest.mark.slow
def test_gibbs_chains_cross_between_aliases():
    """With so many degrees of freedom, Student's t is the normal to well within the tolerance."""
    model = bw.Model(WAVE, parameters={"w": bw.Uniform(0.1, 15)}, noise=bw.Noise(dof=1000))
    frequency = model.fit(two_runs(), noise_sd=0.4, rng=0)["w"]
    assert_allclose([frequency.mean, frequency.sd], [1.297, 0.060], atol=0.008)


def test_two_frequencies_take_their_aliases_in_every_combination():
    rng = np.random.default_rng(2)
    x = np.r_[rng.uniform(0, 6, 15), 60 + rng.uniform(0, 6, 15)]
    y = np.sin(1.3 * x) + np.sin(4.1 * x) + rng.normal(0, 0.4, 30)
    ranges = {"w": bw.Uniform(0.7, 1.9), "v": bw.Uniform(3.5, 4.7)}
    post = bw.Model(f"{WAVE} + c*sin(v*x) + d*cos(v*x)", parameters=ranges).fit({"x": x, "y": y}, noise_sd=0.4, rng=0)

    w = np.linspace(0.7, 1.9, 401)
    v = np.linspace(3.5, 4.7, 401)
    second = wave_columns(np.outer(v, x))
    tables = (np.dstack([np.broadcast_to(first, second.shape), second]) for first in wave_columns(np.outer(w, x)))
    weights = special.softmax([-chi2_at(table, y) / 2 / 0.4**2 for table in tables])
    assert_matches_grid(post["w"], w, weights.sum(axis=1), cdf_within=0.05)
    assert_matches_grid(post["v"], v, weights.sum(axis=0), cdf_within=0.05)


def julian_dates():
    rng = np.random.default_rng(0)
    t = 2_459_000 + rng.uniform(0, 1000, 40)
    return {"t": t, "y": 12 + 0.3 * np.sin(2 * np.pi * t / 0.5673 + 1) + rng.normal(0, 0.05, 40)}


def test_a_phase_on_julian_dates_is_refused_with_the_sine_and_cosine_form():
    ranges = {"P": bw.LogUniform(0.2, 100), "phi": bw.Uniform(0, 2 * np.pi)}
    with pytest.raises(bw.FitError, match=r"so quickly with 'P'.*sine and cosine form, a\*sin\(z\) \+ b\*cos\(z\)"):
        bw.Model("y = m + a*sin(2*np.pi*t/P + phi)", parameters=ranges).fit(julian_dates(), noise_sd=0.05)


@pytest.mark.parametrize("prior", [bw.LogUniform(0.2, 100), bw.Uniform(0.2, 100)])
def test_the_sine_and_cosine_form_finds_a_short_period_on_julian_dates(prior):
    table = julian_dates()
    model = bw.Model("y = m + a*sin(2*np.pi*t/P) + b*cos(2*np.pi*t/P)", parameters={"P": prior})
    post = model.fit(table, noise_sd=0.05, rng=0)

    grid = np.linspace(0.5672, 0.5674, 2001)
    columns = np.dstack([np.ones((len(grid), 40)), wave_columns(2 * np.pi * (table["t"] - 2_459_500) / grid[:, None])])
    weights = special.softmax(-chi2_at(columns, table["y"]) / 2 / 0.05**2)
    assert_matches_grid(post["P"], grid, weights, cdf_within=0.002)
    # The phase at t = 0 goes round hundreds of times within the posterior, so each coefficient averages to nothing.
    assert_allclose(post[["a", "b"]].mean, 0, atol=1e-4)


def test_the_range_that_a_refusal_names_would_do():
    x = np.random.default_rng(0).uniform(0, 1e4, 12)
    with pytest.raises(bw.FitError, match="a scan of its range would take") as raised:
        bw.Model(WAVE, parameters={"w": bw.Uniform(0, 1e3)}).fit({"x": x, "y": np.sin(3 * x)}, noise_sd=0.01)
    assert raised.value.posterior is None

    low, high = map(float, re.search(r"(\S+) to (\S+) would do", str(raised.value)).groups())
    truth = (low + high) / 2
    model = bw.Model(WAVE, parameters={"w": bw.Uniform(low, high)})
    assert model.fit({"x": x, "y": np.sin(truth * x)}, noise_sd=0.01, method="reml")["w"].mean == pytest.approx(truth)


BOX = "y = m - d*(abs((t - t0 + P/2) % P - P/2) < 0.12)"


def transits():
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 30, 300)
    return {"t": t, "y": 1 - 0.01 * in_transit(t, 3.3, 1.1) + rng.normal(0, 0.002, 300)}


def in_transit(t, period, first):
    return np.abs((t - first + period / 2) % period - period / 2) < 0.12


def chi2_of_two_levels(is_inside, y):
    """The least sum of squares, where the rows inside have one mean and the rest another."""
    y = y - y.mean()
    count = is_inside.sum(axis=-1)
    return y @ y - (is_inside @ y) ** 2 * len(y) / (count * (len(y) - count))


@pytest.mark.slow
def test_a_periodic_box_has_the_posterior_of_a_grid():
    table = transits()
    ranges = {"P": bw.Uniform(1, 10), "t0": bw.Uniform(0, 3)}
    post = bw.Model(BOX, parameters=ranges).fit(table, noise_sd=0.002, rng=0)

    periods = np.linspace(3.28, 3.32, 401)
    firsts = np.linspace(1.0, 1.2, 301)
    chi2 = [chi2_of_two_levels(in_transit(table["t"], period, firsts[:, None]), table["y"]) for period in periods]
    weights = special.softmax(-np.array(chi2) / 2 / 0.002**2)
    assert_matches_grid(post["P"], periods, weights.sum(axis=1), cdf_within=0.05)
    assert_matches_grid(post["t0"], firsts, weights.sum(axis=0), cdf_within=0.05)


def test_a_box_that_no_grid_could_find_is_refused():
    ranges = {"P": bw.LogUniform(0.5, 100), "t0": bw.Uniform(0, 100)}
    table = transits()
    with pytest.raises(bw.FitError, match=r"jumps as 'P', 't0' change.*Narrow the ranges"):
        bw.Model(BOX, parameters=ranges).fit(table | {"t": 100 * table["t"]}, noise_sd=0.002)


@pytest.mark.filterwarnings("ignore:.*presses against")
@pytest.mark.parametrize("height", [0, 0.5, 5])
def test_the_time_of_a_step(height):
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 30, 60)
    y = height * (t > 12) + rng.normal(0, 0.5, 60)
    model = bw.Model("y = m + d*(t > t0)", parameters={"t0": bw.Uniform(2, 28)}, noise=bw.Noise(scale=bw.LogFlat()))
    post = model.fit({"t": t, "y": y}, rng=0)

    grid = np.linspace(2, 28, 26_001)
    weights = special.softmax(-58 / 2 * np.log(chi2_of_two_levels(t > grid[:, None], y)))
    assert_matches_grid(post["t0"], grid, weights, cdf_within=0.05)


@pytest.mark.slow
def test_the_onset_of_a_decay():
    rng = np.random.default_rng(0)
    t = np.linspace(0, 20, 41)
    y = 3 * (t > 6.2) * np.exp(-t / 5) + rng.normal(0, 0.2, 41)
    ranges = {"t0": bw.Uniform(1, 15), "tau": bw.Uniform(1, 20)}
    post = bw.Model("y = a*(t > t0)*exp(-t/tau)", parameters=ranges).fit({"t": t, "y": y}, noise_sd=0.2, rng=0)

    onsets = np.arange(1.005, 15, 0.01)
    lifetimes = np.linspace(1, 20, 400)
    tables = ((t > onsets[:, None]) * np.exp(-t / lifetime) for lifetime in lifetimes)
    weights = special.softmax([(table @ y) ** 2 / np.sum(table**2, axis=1) / 2 / 0.2**2 for table in tables])
    assert_matches_grid(post["t0"], onsets, weights.sum(axis=0), cdf_within=0.05)
    assert_matches_grid(post["tau"], lifetimes, weights.sum(axis=1), cdf_within=0.05)


def test_a_hinge_has_no_jump_and_is_integrated_as_its_other_spelling_is():
    t = np.linspace(0, 10, 30)
    table = {"t": t, "y": np.maximum(t - 4, 0) + np.random.default_rng(0).normal(0, 0.3, 30)}
    spellings = ["y = m + a*(t > t0)*(t - t0)", "y = m + a*maximum(t - t0, 0)"]
    fits = [bw.Model(text, parameters={"t0": bw.Uniform(1, 9)}).fit(table, noise_sd=0.3, rng=0) for text in spellings]
    assert_allclose(*(fit.summary() for fit in fits), rtol=1e-6)


def on_years(equation, prior, y, **options):
    """The fits on calendar years, and on the years since 2015."""
    year = np.linspace(2010, 2020, len(y))
    model = bw.Model(equation, parameters={"k": prior})
    return [model.fit({"year": year - origin, "y": y}, rng=0, **options) for origin in (0, 2015)]


GROWTH = 100 * 1.22 ** np.arange(11) * (1 + np.random.default_rng(0).normal(0, 0.01, 11))
DECAY = 1 + 5 * np.exp(-np.linspace(0, 10, 30) / 4) + np.random.default_rng(0).normal(0, 0.05, 30)
ON_YEARS = pytest.mark.parametrize(
    ("equation", "prior", "y", "truth"),
    [
        ("y = a*exp(k*year)", bw.Uniform(0, 1), GROWTH, 0.198),
        ("y = b + a*exp(-year/k)", bw.LogUniform(0.1, 100), DECAY, 4),
    ],
    ids=["growth", "decay"],
)


@ON_YEARS
@pytest.mark.parametrize("method", ["auto", "reml"])
def test_an_exponential_of_the_year_is_as_with_the_years_centred(equation, prior, y, truth, method):
    raw, centred = on_years(equation, prior, y, method=method)
    assert abs(raw["k"].mean - truth) < 3 * raw["k"].sd
    assert_allclose(raw["k"].to_frame(), centred["k"].to_frame(), rtol=1e-3)
    assert_allclose(raw.predict({"year": [2021]}).to_frame(), centred.predict({"year": [6]}).to_frame(), rtol=1e-3)
    assert_allclose(raw.loo().elpd, centred.loo().elpd, atol=0.01)


def test_a_coefficient_whose_square_is_beyond_float64():
    raw, centred = on_years("y = a*exp(k*year)", bw.Uniform(0, 1), GROWTH, method="reml")
    factor = np.exp(-2015 * centred["k"].mean)
    gradient = np.array([1, -2015 * centred["a"].mean])
    assert raw["a"].mean / factor == pytest.approx(centred["a"].mean, rel=1e-5)
    assert raw["a"].sd / factor == pytest.approx(np.sqrt(gradient @ centred[["a", "k"]].cov @ gradient), rel=1e-4)


def test_a_coefficient_that_spans_decades_has_quantiles_but_no_mean():
    raw, centred = on_years("y = a*exp(k*year)", bw.Uniform(0, 1), GROWTH)
    with pytest.warns(bw.FitWarning, match="its mean does not exist"):
        assert np.isnan(raw["a"].mean)
    assert_allclose(np.log(raw["a"].interval()), centred.derive("log(a) - 2015*k", rng=0).interval(), atol=0.3)


@pytest.mark.filterwarnings("ignore:.*does not exist")
def test_a_huge_coefficient_is_exported_without_overflow():
    raw, _ = on_years("y = b + a*exp(-year/k)", bw.LogUniform(0.1, 100), DECAY)
    with np.errstate(over="raise"):
        assert (raw.to_datatree(rng=0, names="formula")["posterior"]["a"] > 1e160).all()
        assert raw[["a", "k"]].cov[1, 1] == pytest.approx(raw["k"].sd ** 2)


@pytest.mark.filterwarnings("ignore:.*does not exist")
@pytest.mark.parametrize("start", [370, 500, 670])
def test_the_interval_of_a_coefficient_whose_far_tail_cannot_be_squared(start):
    since = np.linspace(0, 15, 16)
    y = 1 + 4 * np.exp(-since / 6) + np.random.default_rng(4).normal(0, 0.5, 16)
    model = bw.Model("y = b + a*exp(-t/tau)", parameters={"tau": bw.LogUniform(1, 100)})
    post = model.fit({"t": start + since, "y": y}, noise_sd=0.5, rng=0)

    tau = np.geomspace(1, 100, 20_001)
    decay = np.exp(-since / tau[:, None])
    decay -= decay.mean(axis=1, keepdims=True)
    length = np.linalg.norm(decay, axis=1)
    score = decay @ y / length / 0.5
    at_start = post["a"].interval().reshape(2, 1) * np.exp(-start / tau)
    levels = special.ndtr(at_start * length / 0.5 - score) @ special.softmax(score**2 / 2)
    assert_allclose(levels, [0.025, 0.975], atol=0.002)
    assert np.isnan([post["a"].mean, post["a"].sd]).all()
    assert "inf" not in str(post)


@pytest.mark.parametrize("burst", [pytest.param(1e-7, marks=pytest.mark.slow), 1e-5])
def test_a_step_within_a_burst_of_readings(burst):
    rng = np.random.default_rng(3)
    t = np.sort(np.r_[0, 10, rng.uniform(0, 10, 12), 5 + rng.uniform(0, burst, 10)])
    y = 2 * (t > 5 + burst / 2) + rng.normal(0, 0.4, 24)
    model = bw.Model("y = m + d*(t > t0)", parameters={"t0": bw.Uniform(0.5, 9)})
    post = model.fit({"t": t, "y": y}, noise_sd=0.4, rng=0)

    edges = np.r_[0.5, t[(t > 0.5) & (t < 9)], 9]
    is_after = t > edges[:-1, None]
    chi2 = chi2_at(np.stack([np.ones(is_after.shape), is_after], axis=-1), y) / 0.4**2
    cdf = np.cumsum(special.softmax(np.log(np.diff(edges)) - chi2 / 2))
    assert_allclose(np.ravel(post["t0"].cdf(edges[1:, None])), cdf, atol=0.03)


def test_a_posterior_that_reaches_the_end_of_float64_is_refused():
    y = 1 + 5 * np.exp(-np.linspace(0, 10, 30) / 3.2) + np.random.default_rng(0).normal(0, 0.2, 30)
    with pytest.raises(bw.FitError, match="Measure an input that lies far from zero from near the data"):
        on_years("y = b + a*exp(-year/k)", bw.LogUniform(0.1, 100), y, noise_sd=0.2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*can trade places", "ignore:.*presses against")
def test_a_peak_too_many_is_named_and_the_models_can_be_compared(shared):
    case = json.loads((shared / "curves" / "Gauss3.json").read_text())
    ranges = {name: getattr(bw, kind)(*ends) for name, (kind, *ends) in case["parameters"].items()}
    smaller = bw.Model(case["equation"], parameters=ranges)
    third_peak = {"b10": ranges["b4"], "b11": ranges["b5"]}
    larger = bw.Model(case["equation"] + " + b9*exp(-(x - b10)**2/b11**2)", parameters=ranges | third_peak)

    peak = "'b3', 'b4', 'b5'|'b6', 'b7', 'b8'|'b9', 'b10', 'b11'"
    with pytest.raises(bw.FitError, match=rf"do not need the term with ({peak}).*bw\.compare"):
        larger.fit(case["data"], rng=0)

    fits = {name: model.fit(case["data"], method="reml") for name, model in [("with", larger), ("without", smaller)]}
    table = bw.compare(fits)
    assert table.loc["with", "elpd"] - table.loc["without", "elpd"] < 4


@pytest.mark.filterwarnings("ignore:.*conflict")
def test_aliases_far_in_the_tail_of_a_normal_prior():
    rng = np.random.default_rng(2)
    x = np.r_[rng.uniform(0, 6, 10), 200 + rng.uniform(0, 6, 10)]
    y = np.sin(1.9 * x) + rng.normal(0, 0.3, 20)
    post = bw.Model(WAVE, parameters={"w": bw.Normal(1, 0.2)}).fit({"x": x, "y": y}, noise_sd=0.3, rng=0)

    grid = np.linspace(0.2, 2.6, 24_001)
    weights = special.softmax(-chi2_at(wave_columns(np.outer(grid, x)), y) / 2 / 0.3**2 - (grid - 1) ** 2 / 2 / 0.2**2)
    assert weights @ grid > 1.7
    assert_matches_grid(post["w"], grid, weights, cdf_within=0.05)


@pytest.mark.filterwarnings("ignore:.*conflict")
def test_a_peak_seven_prior_sds_away_is_found():
    x = np.linspace(0, 100, 200)
    y = 5 * np.exp(-0.5 * (x - 85) ** 2) + np.random.default_rng(0).normal(0, 0.3, 200)
    post = bw.Model("y = m + a*exp(-0.5*(x - c)**2)", parameters={"c": bw.Normal(50, 5)}).fit({"x": x, "y": y}, rng=0)
    assert post["c"].mean == pytest.approx(85, abs=0.2)


def test_a_thin_box_has_no_mass_where_it_holds_no_row():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 100, 100)
    y = 1 - 2.0 * (np.abs(x - x[60]) < 0.25) + rng.normal(0, 0.3, 100)
    model = bw.Model("y = m + d*(abs(x - c) < 0.25)", parameters={"c": bw.Uniform(0, 100)})
    post = model.fit({"x": x, "y": y}, noise_sd=0.3, rng=0)

    grid = np.linspace(0, 100, 50_001)
    with np.errstate(invalid="ignore"):
        chi2 = np.nan_to_num(chi2_of_two_levels(np.abs(x - grid[:, None]) < 0.25, y), nan=np.inf)
    assert_matches_grid(post["c"], grid, special.softmax(-chi2 / 2 / 0.3**2), cdf_within=0.05)


def test_the_far_wing_of_a_peak_has_a_mean():
    x = np.linspace(0, 60, 121)
    y = 5 * np.exp(-0.5 * (x - 30) ** 2) + np.random.default_rng(0).normal(0, 0.2, 121)
    ranges = {"c": bw.Uniform(0, 60), "s": bw.LogUniform(0.3, 10)}
    post = bw.Model("y = a*exp(-0.5*((x - c)/s)**2)", parameters=ranges).fit({"x": x, "y": y}, noise_sd=0.2)
    assert_allclose(post.predict({"x": [0, 10, 20]}).to_frame(), 0, atol=1e-9)
