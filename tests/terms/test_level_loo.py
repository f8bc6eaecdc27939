"""Leaving out levels whose effects are large beside the noise, or that sway the learned sds."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import bayes_wreg as bw


def levels(ratio, sizes=(4,) * 6):
    rng = np.random.default_rng(0)
    g = np.repeat(range(len(sizes)), sizes)
    y = ratio * rng.normal(size=len(sizes))[g] + rng.normal(size=len(g))
    return pd.DataFrame({"g": g, "y": y, "x": rng.normal(size=len(g)), "c": np.arange(len(g)) % 3})


def log_marginal(rows, group_sd, scale):
    """Of `y ~ 1 + (1 | g)` with a flat intercept, from the levels' means and the scatter within them."""
    by_level = rows.groupby("g")["y"]
    n = by_level.size().to_numpy()
    means = by_level.mean().to_numpy()
    within = np.sum((rows["y"] - by_level.transform("mean")) ** 2)
    weights = 1 / (group_sd[..., None] ** 2 + scale[..., None] ** 2 / n)
    pooled = weights @ means / weights.sum(axis=-1)
    chi2 = within / scale**2 + np.sum(weights * (means - pooled[..., None]) ** 2, axis=-1)
    logdet = 2 * np.sum(n - 1) * np.log(scale) + np.log(n / weights).sum(axis=-1) + np.log(weights.sum(axis=-1))
    return -0.5 * (chi2 + logdet + (len(rows) - 1) * np.log(2 * np.pi))


def scores_on_a_grid(post, rows, parts):
    """log p(all rows) − log p(the rows outside each part), under the fit's half-normal priors."""
    group_sd, scale = np.meshgrid(np.geomspace(1e-4, 1e6, 300), np.geomspace(0.2, 8, 80))
    log_prior = np.log(group_sd * scale)
    log_prior += stats.halfnorm.logpdf(group_sd, scale=post.model.group_sd.sigma)
    log_prior += stats.halfnorm.logpdf(scale, scale=post.model.noise.scale.sigma)
    whole, *rest = (
        logsumexp(log_prior + log_marginal(some, group_sd, scale)) for some in [rows, *(rows[~p] for p in parts)]
    )
    return whole - np.array(rest)


def integrated(rows, group_sd):
    return bw.Model("y ~ 1 + (1 | g)", noise=bw.Noise(scale=bw.HalfNormal(3)), group_sd=bw.HalfNormal(group_sd)).fit(
        rows
    )


def exact_scores(V, X, y, parts):
    """For a covariance and flat columns of mpmath's, by dense algebra."""

    def log_density(kept):
        kept = np.flatnonzero(kept)
        V_kept, X_kept, y_kept = (mpmath.matrix(each.tolist()) for each in (V[np.ix_(kept, kept)], X[kept], y[kept]))
        precision = V_kept**-1
        normal = X_kept.T * precision * X_kept
        cross = X_kept.T * precision * y_kept
        chi2 = (y_kept.T * precision * y_kept - cross.T * normal**-1 * cross)[0]
        return -(chi2 + mpmath.log(mpmath.det(V_kept) * mpmath.det(normal) * (2 * mpmath.pi) ** len(kept))) / 2

    with mpmath.workdps(50):
        whole = log_density(np.ones(len(y)))
        return [float(whole - log_density(~part)) for part in parts]


@pytest.mark.parametrize("ratio", [100, 1e4])
def test_large_effects_with_learned_sds(ratio):
    rows = levels(ratio)
    post = integrated(rows, 2 * ratio)
    expected = scores_on_a_grid(post, rows, [rows["g"] == level for level in range(6)])
    assert_allclose(post.loo(by="g").elpd_i, expected, atol=5e-3)

    # Automatic priors are other priors, which move a score only a little.
    automatic = bw.Model("y ~ 1 + (1 | g)", noise=bw.Noise(scale=bw.Auto())).fit(rows)
    assert_allclose(automatic.loo(by="g").elpd_i, expected, atol=0.3)


@pytest.mark.parametrize("ratio", [100, 1e4])
@pytest.mark.parametrize("terms", ["(1 | g)", "(x || g)", "(1 | g) + (1 | c)", "(1 | g/c)"])
def test_large_effects_with_stated_sds(ratio, terms):
    rows = levels(ratio).assign(x=np.tile([-1.0, 0, 2, 3], 6))
    g, c, x, y = (rows[name].to_numpy() for name in "gcxy")
    same = np.equal.outer(g, g)
    further = {
        "(x || g)": same * np.outer(x, x),
        "(1 | g) + (1 | c)": np.equal.outer(c, c),
        "(1 | g/c)": same * np.equal.outer(c, c),
    }
    V = np.eye(24) + ratio**2 * (1.0 * same + further.get(terms, 0))

    post = bw.Model(f"y ~ x + {terms}", group_sd=ratio).fit(rows, noise_sd=1)
    expected = exact_scores(V, np.c_[np.ones(24), x], y, [g == 0, g == 5])
    assert_allclose(post.loo(by="g").elpd_i[[0, 5]], expected, atol=1e-4)


@pytest.mark.parametrize("ratio", [100, 1e4])
def test_a_row_alone_in_its_level_is_left_out(ratio):
    rows = levels(ratio, (1, 4, 4, 1, 4, 4))
    post = integrated(rows, 2 * ratio)
    expected = scores_on_a_grid(post, rows, [rows.index == row for row in (0, 1, 9)])
    assert_allclose(post.loo().elpd_i[[0, 1, 9]], expected, atol=5e-3)


@pytest.mark.parametrize("ratio", [1, 1e4])
def test_a_level_that_alone_identifies_a_flat_coefficient(ratio):
    rows = levels(ratio).assign(x=lambda table: table["x"] * (table["g"] == 2))
    with pytest.raises(bw.InputError, match=r"Leaving out 2 of 'g'.*not identified"):
        bw.Model("y ~ x + (1 | g)", group_sd=ratio).fit(rows, noise_sd=1).loo(by="g")

    # A prior cures it, however vague.
    g, x, y = (rows[name].to_numpy() for name in "gxy")
    V = np.eye(24) + ratio**2 * np.equal.outer(g, g)
    with mpmath.workdps(50):
        scaled = [mpmath.mpf(1e7) * each for each in x]
        expected = exact_scores(V + np.outer(scaled, scaled), np.ones((24, 1)), y, [g == 2])
    post = bw.Model("y ~ x + (1 | g)", group_sd=ratio, prior_sd={"x": 1e7}).fit(rows, noise_sd=1)
    assert_allclose(post.loo(by="g").elpd_i[2], expected[0], atol=1e-4)


@pytest.mark.parametrize("outlier", [5, 30, 1000])
def test_a_level_that_sways_the_sd_is_refitted(outlier):
    rows = levels(0.5)
    rows["y"] += outlier * (rows["g"] == 0)
    post = integrated(rows, outlier)
    expected = scores_on_a_grid(post, rows, [rows["g"] == level for level in range(6)])
    assert_allclose(post.loo(by="g").elpd_i, expected, atol=5e-3)


def test_a_score_that_does_not_exist_is_nan():
    """Under a flat prior on their sd, three levels give a proper posterior, and two do not."""
    post = bw.Model("y ~ 1 + (1 | g)", group_sd=bw.Flat()).fit(levels(3, (4, 4, 4)), noise_sd=1)
    with pytest.warns(bw.FitWarning, match="0, 1, 2 of 'g' is NaN"):
        assert np.isnan(post.loo(by="g").elpd_i).all()


@pytest.mark.parametrize(("ratio", "n_each"), [(1e5, 4), (3e3, 1000)])
def test_precise_rows_in_very_different_levels_are_a_sound_fit(ratio, n_each):
    rows = levels(ratio, (n_each,) * 6)
    post = bw.Model("y ~ 1 + (1 | g)", group_sd=ratio).fit(rows, noise_sd=1)
    sd = np.sqrt((ratio**2 + 1 / n_each) / 6)
    assert_allclose([post.coef.mean[0], post.coef.sd[0]], [rows["y"].mean(), sd], atol=1e-3 * sd, rtol=0)
