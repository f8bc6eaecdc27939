"""Rows that importance sampling cannot leave out are fitted again."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import bayes_wreg as bw
from bayes_wreg._view import view

Y = np.array([0.3, -0.5, 0.9, 0.1, -0.8, 0.6, 1.5])
SD = np.array([1, 1, 1, 1, 1, 1, 0.03])


@pytest.mark.parametrize("kind", ["Student-t", "limits"])
@pytest.mark.slow
def test_a_precise_row_has_the_score_of_a_dense_grid(kind):
    family = stats.t(4) if kind == "Student-t" else stats.norm
    below = (np.arange(7) == 0) & (kind == "limits")
    mean, scale = (axis.reshape(-1, 1) for axis in np.meshgrid(np.linspace(-5, 5, 2001), np.geomspace(0.1, 6, 60)))
    z = (Y - mean) / (scale * SD)
    by_row = np.where(below, family.logcdf(z), family.logpdf(z) - np.log(scale * SD))
    log_joint = by_row.sum(axis=1) + stats.norm.logpdf(np.log(scale[:, 0]), 0, 0.5)
    without = log_joint[:, None] - by_row

    noise = bw.Noise(scale=bw.LogNormal(0, 0.5), dof=4 if kind == "Student-t" else None)
    post = bw.Model("y ~ 1", noise=noise).fit({"y": Y}, noise_sd=SD, below=below, rng=0)
    result = post.loo()
    assert not result.warning
    np.testing.assert_allclose(result.elpd_i, logsumexp(log_joint) - logsumexp(without, axis=0), atol=0.15)

    expected = stats.norm.ppf(softmax(without[:, -1]) @ family.cdf(z[:, -1]))
    assert view(post).residual_scores()[-1] == pytest.approx(expected, abs=0.15)


def test_a_row_that_no_drawn_curve_comes_near_is_scored_from_the_gaussians_of_the_refit():
    table = {"y": np.r_[Y[:-1], 0.2]}
    post = bw.Model("y ~ 1").fit(table, noise_sd=np.r_[SD[:-1], 1e-6], below=np.arange(7) == 0, rng=0)
    mean = np.linspace(-4, 4, 8001)
    others = stats.norm.logcdf(Y[0] - mean) + stats.norm.logpdf(Y[1:6, None] - mean).sum(axis=0)
    expected = np.interp(0.2, mean, others) - logsumexp(others, b=0.001)
    assert post.loo().elpd_i[6] == pytest.approx(expected, abs=0.02)


def test_a_score_that_cannot_be_had_is_nan_and_so_is_the_total():
    table = {"y": np.r_[Y[:-1], -40]}
    post = bw.Model("y ~ 1").fit(table, noise_sd=np.r_[SD[:-1], 1e-6], below=np.arange(7) == 0, rng=0)
    with pytest.warns(bw.FitWarning, match=r"unreliable for row 6 .*NaN"):
        result = post.loo()
    assert np.isnan([result.elpd, result.elpd_i[6]]).all()
    assert np.isfinite(result.elpd_i[:6]).all()


@pytest.mark.slow
def test_a_measured_row_that_pins_an_amplitude_needs_no_refit(monkeypatch):
    monkeypatch.setattr("bayes_wreg._results.loo_draws.MOST_REFITS", 0)
    t = np.array([0.0, 2, 2.5, 3, 3.5, 4, 8])
    y = np.array([5.6, 1.7, 1.6, 1.0, 0.95, 0.6, 0.3])
    model = bw.Model("y = a * exp(-k * t)", parameters={"k": bw.LogNormal(np.log(0.5), 0.04)})
    result = model.fit({"t": t, "y": y}, noise_sd=0.2, below=t == 8, rng=0).loo()

    a, k = (axis.reshape(-1, 1) for axis in np.meshgrid(np.linspace(2, 8, 1201), np.linspace(0.4, 0.6, 101)))
    column = np.exp(-k * t)
    by_row = np.where(t == 8, stats.norm.logcdf(y, a * column, 0.2), stats.norm.logpdf(y, a * column, 0.2))
    log_prior = stats.lognorm.logpdf(k[:, 0], 0.04, scale=0.5) + np.log(np.linalg.norm(column[:, 1:], axis=1))
    without = log_prior + by_row[:, 1:].sum(axis=1)
    assert result.elpd_i[0] == pytest.approx(logsumexp(without + by_row[:, 0]) - logsumexp(without), abs=0.04)
