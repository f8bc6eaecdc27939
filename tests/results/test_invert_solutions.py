"""Readings that no x explains, that several do, and that press on a bound, against dense grids."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw

DOSE = np.arange(11.0)
SD = 0.02


def quadratic(y):
    return bw.Model("y ~ dose + I(dose**2)").fit({"dose": DOSE, "y": y}, noise_sd=SD)


PARABOLA = quadratic(DOSE * (12 - DOSE) / 10)


def on_grid(reading, bounds):
    """A grid of doses, and their probabilities under the parabola, by least squares."""
    grid = np.linspace(*bounds, 200_001)
    rows = np.vander(grid, 3)
    cov = SD**2 * np.linalg.inv(np.vander(DOSE, 3).T @ np.vander(DOSE, 3))
    density = stats.norm.pdf(reading, grid * (12 - grid) / 10, np.sqrt(SD**2 + np.sum(rows @ cov * rows, axis=1)))
    return grid, density / density.sum()


def assert_moments_match_grid(x, reading, bounds):
    grid, probability = on_grid(reading, bounds)
    mean = probability @ grid
    assert_allclose([x.mean, x.sd], [mean, np.sqrt(probability @ (grid - mean) ** 2)], rtol=2e-3)


def test_a_reading_with_two_solutions_has_no_mean_and_names_both():
    with pytest.warns(bw.FitWarning, match="several x explain the reading: 3.55 or 8.45"):
        x = PARABOLA.invert(3, bounds=(0, 10), noise_sd=SD)
    assert np.isnan([x.mean, x.sd, x.cov]).all()

    grid, probability = on_grid(3, (0, 10))
    levels = [0.025, 0.25, 0.75, 0.975]
    assert_allclose(x.quantile(levels), np.interp(levels, probability.cumsum(), grid), atol=1e-4)
    assert_allclose(x.cdf(6), probability[grid < 6].sum(), atol=1e-5)
    assert np.isnan(x.quantile(x.cdf(6)))
    assert np.abs(np.abs(x.sample(1000, rng=0) - 6) - 6**0.5).max() < 0.3

    for bounds in ((0, 6), (6, 10)):
        assert_moments_match_grid(PARABOLA.invert(3, bounds=bounds, noise_sd=SD), 3, bounds)


def test_solutions_that_merge_at_the_vertex_are_one():
    assert_moments_match_grid(PARABOLA.invert(3.58, bounds=(0, 10), noise_sd=SD), 3.58, (0, 10))


def test_a_second_solution_counts_only_if_it_moves_the_answer():
    # The second solution of these readings lies just beyond the upper bound.
    with pytest.warns(bw.FitWarning, match="several x"):
        assert np.isnan(PARABOLA.invert(1.94, bounds=(0, 10), noise_sd=SD).mean)
    assert_moments_match_grid(PARABOLA.invert(1.87, bounds=(0, 10), noise_sd=SD), 1.87, (0, 10))


@pytest.mark.parametrize("reading", [3.6, 5.0, 1e6, -0.2])
def test_a_reading_beyond_the_standards_has_no_answer(reading):
    with pytest.warns(bw.FitWarning, match="no x within the bounds explains the reading"):
        x = PARABOLA.invert(reading, bounds=(0, 4), noise_sd=SD)
    assert np.isnan([x.mean, x.sd, x.cdf(2), *x.interval(), *x.interval(kind="hdi"), *x.sample(2)]).all()


def test_a_reading_above_a_plateau_has_no_answer():
    dose = np.array([0, 0.4, 0.8, 1.6, 3.1, 6.25, 12.5])
    model = bw.Model("y = top * dose / (half + dose)", parameters={"half": bw.Uniform(0.1, 10)})
    post = model.fit({"dose": dose, "y": 2 * dose / (1 + dose)}, noise_sd=SD)
    with pytest.warns(bw.FitWarning, match="row 1 .*no x within the bounds"):
        x = post.invert([1.0, 2.1], bounds=(0, 12.5), noise_sd=SD)
    assert_allclose(x.mean, [1, np.nan], atol=0.01)
    assert np.isnan(x[1].interval()).all()
    assert_allclose(x[0].interval(), x.interval()[0])


@pytest.mark.parametrize("reading", [0.0, -0.07])
def test_a_blank_keeps_its_numbers(reading):
    with pytest.warns(bw.FitWarning, match="piles up at a bound"):
        x = PARABOLA.invert(reading, bounds=(0, 4), noise_sd=SD)
    assert_moments_match_grid(x, reading, (0, 4))


def test_with_learned_noise_the_limit_is_that_of_students_t():
    dose = np.arange(6.0)
    y = dose + np.array([0.1, -0.1, 0.05, -0.12, 0.02, 0.06])
    post = bw.Model("y ~ dose", noise=bw.Noise(scale=bw.LogFlat())).fit({"dose": dose, "y": y})
    line, cov = np.polyfit(dose, y, 1, cov=True)
    scale = np.sqrt(np.sum((y - np.polyval(line, dose)) ** 2) / 4 + cov[1, 1])
    readings = stats.t(4, line[1], scale).ppf([1e-4, 1e-5])
    with pytest.warns(bw.FitWarning):
        assert np.isnan(post.invert(readings, bounds=(0, 5)).mean).tolist() == [False, True]


@pytest.mark.filterwarnings("ignore:.*piles up")
def test_sound_readings_keep_their_numbers():
    rng = np.random.default_rng(0)
    lost = 0
    for _ in range(20):
        post = quadratic(rng.normal(DOSE * (30 - DOSE) / 100, SD))
        truth = np.r_[np.zeros(25), rng.uniform(0, 10, 50), np.full(25, 10)]
        readings = rng.normal(truth * (30 - truth) / 100, SD)
        lost += np.isnan(post.invert(readings, bounds=(0, 10), noise_sd=SD).mean).sum()
    assert lost == 0


def test_a_ragged_density_has_no_answer():
    t = np.linspace(0, 6, 30)
    post = bw.Model("y ~ 0 + sin(t)").fit({"t": t, "y": np.sin(t)}, noise_sd=1e-3)
    with pytest.warns(bw.FitWarning, match="too ragged to follow, so the answer is NaN"):
        x = post.invert(0.5, bounds=(0, 1e5), noise_sd=1e-3)
    assert np.isnan([x.mean, *x.interval()]).all()
    with pytest.warns(bw.FitWarning, match=r"0\.524 or 2\.618 or 6\.807\."):
        post.invert(0.5, bounds=(0, 8), noise_sd=1e-3)
    assert post.invert(0.5, bounds=(0, 1), noise_sd=1e-3).mean == pytest.approx(np.pi / 6, abs=1e-5)


def test_a_narrow_peak_in_wide_bounds_is_found():
    x = np.arange(990.0, 1010, 0.1)
    rows = {"x": x, "y": 50 * np.exp(-2 * (x - 1000) ** 2)}
    post = bw.Model("y ~ 0 + exp(-2 * (x - 1000)**2)").fit(rows, noise_sd=0.1)
    with pytest.warns(bw.FitWarning, match=r"999\.411 or 1000\.589"):
        post.invert(25, bounds=(0, 100_000), noise_sd=0.1)
