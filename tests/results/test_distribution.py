"""Entries, quantiles and combinations of a `Distribution`, against SciPy and dense algebra."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import bayes_wreg as bw

FIVE = {"x": np.arange(5.0), "y": np.array([1.0, 3, 2, 6, 7])}
NEW = {"x": np.array([-1.0, 2.5, 6])}
LEVELS = np.array([1e-6, 0.025, 0.3, 0.5, 0.9, 1 - 1e-6])
SCATTER = bw.Noise(extra_sd=bw.HalfNormal(1))
FITS = {
    "gaussian": lambda: bw.Model("y ~ x").fit(FIVE, noise_sd=1),
    "dual": lambda: bw.Model("y ~ x + offset(x**2)", prior_sd=[3, 3]).fit(FIVE, noise_sd=5, form="dual"),
    "mixture": lambda: bw.Model("y ~ x", noise=SCATTER).fit(FIVE, noise_sd=1),
    "kernel": lambda: bw.Model("y ~ x", kernel=bw.kernels.RBF(2, bw.HalfNormal(1), columns=["x"])).fit(
        FIVE, noise_sd=1
    ),
    "student": lambda: bw.Model("y ~ x", noise=bw.Noise(dof=8)).fit(FIVE, noise_sd=1, rng=1, draws=500),
}


@pytest.fixture(scope="module", params=FITS)
def post(request):
    return FITS[request.param]()


def kinds(post):
    return [post.coef, post.predict(NEW), post.predict_observed(NEW, noise_sd=[0.5, 1, 2])]


def test_quantile_and_cdf_invert_each_other(post):
    for each in [*kinds(post), *post.hyper.values(), post.true_values, post.coef["x"]]:
        x = each.quantile(LEVELS)
        assert x.shape == (*each.mean.shape, len(LEVELS))
        assert_allclose(each.cdf(x.T).T, np.broadcast_to(LEVELS, x.shape), rtol=0, atol=1e-9)
        assert_allclose(each.quantile(0.3), x[..., 2])


def test_entries_and_combinations_agree_with_the_whole(post):
    for whole in kinds(post):
        part, A = whole[[-1, 0]], np.arange(2.0 * whole.mean.size).reshape(2, -1) - 1
        assert_allclose(part.mean, whole.mean[[-1, 0]])
        assert_allclose(part.cov, whole.cov[np.ix_([-1, 0], [-1, 0])])
        assert_allclose(part.interval(), whole.interval()[[-1, 0]])
        assert whole[1].sample(3, rng=0).shape == (3,)
        combined = whole.linear(A)
        assert_allclose(combined.mean, A @ whole.mean)
        assert_allclose(combined.cov, A @ whole.cov @ A.T)
        assert_allclose(combined.linear([1, 2]).sd, whole.linear([1, 2] @ A).sd)
        assert_allclose(part.linear([1, 0]).sd, whole.sd[-1])
        for draws in (whole.sample(20_000, rng=1) @ A.T, combined.sample(20_000, rng=2)):
            assert_allclose(np.mean(draws < combined.quantile(0.1), axis=0), 0.1, atol=0.01)


def test_a_learned_scale_gives_students_t():
    post = bw.Model("y ~ x", noise=bw.Noise(scale=bw.LogFlat())).fit(FIVE)
    line = stats.linregress(FIVE["x"], FIVE["y"])
    slope = stats.t(3, line.slope, line.stderr)
    assert_allclose(post.coef["x"].cdf([0, 1, 4]), slope.cdf([0, 1, 4]), rtol=1e-3)
    assert_allclose(post.coef["x"].interval(0.9, kind="hdi"), slope.interval(0.9), rtol=1e-3)
    assert_allclose(post.predict(NEW)[:2].linear([-1, 1]).quantile(0.8), 3.5 * slope.ppf(0.8), rtol=1e-3)
    rss = 10 * line.stderr**2 * 3

    def ends(below):
        return np.sqrt(rss / stats.chi2(3).isf([below, below + 0.9]))

    best = optimize.minimize_scalar(lambda below: np.ptp(ends(below)), bounds=(0, 0.1), options={"xatol": 1e-9})
    assert_allclose(post.hyper["scale"].interval(0.9, kind="hdi"), ends(best.x), rtol=5e-3)


def test_student_noise_about_a_known_curve_is_students_t():
    post = bw.Model("y ~ 0 + x", prior_mean=[1.5], prior_sd=[1e-9], noise=bw.Noise(dof=3)).fit(FIVE, noise_sd=1, rng=0)
    levels = [0.005, 0.025, 0.6]
    assert_allclose(post.predict_observed({"x": [0]}, noise_sd=2)[0].quantile(levels), 2 * stats.t(3).ppf(levels), 1e-3)


def test_names():
    post = FITS["mixture"]()
    assert (post.coef.names, post.coef[["x"]].names, post.predict(NEW).names) == (["Intercept", "x"], ["x"], None)
    assert post.coef[post.coef.mean > 1].names == ["x"]
    assert post.coef[[]].interval().shape == (0, 2)
    frames = [post.coef["Intercept"].to_frame(0.8), post.coef[1:].to_frame(0.8), post.hyper["extra_sd"].to_frame(0.8)]
    pd.testing.assert_frame_equal(pd.concat(frames), post.summary(0.8))
    for A in ({"x": 2}, pd.Series({"x": 2, "Intercept": 0}), pd.DataFrame({"x": [2]}, ["twice"])):
        assert_allclose(post.coef.linear(A).mean, 2 * post.coef.mean[1])
    for use in (iter, len, lambda each: "x" in each):
        with pytest.raises(TypeError):
            use(post.coef)


@pytest.mark.parametrize("method", ["auto", "optimize"])
def test_an_integer_is_a_position_also_among_integer_labels(method):
    model = bw.Model("y ~ 1", noise=bw.Noise(scale=bw.LogNormal()))
    scale = model.fit(FIVE, noise_group=[1, 1, 2, 2, 2], method=method).hyper["scale"]
    assert scale.names == [1, 2]
    assert scale[1].mean == scale.mean[1]
    assert_allclose(scale[1].interval(), scale.interval()[1])
    assert_allclose(scale.linear([1, -1]).mean, scale.mean[0] - scale.mean[1])


@pytest.mark.parametrize(
    ("message", "use"),
    [
        ("Did you mean 'Intercept'", lambda coef: coef["intercep"]),
        ("no position 2", lambda coef: coef[2]),
        ("give a list", lambda coef: coef["x", "Intercept"]),
        ("one number", lambda coef: coef[0][0]),
        ("mask has 1", lambda coef: coef[[True]]),
        (r"shape \(2, 3\).*2 columns", lambda coef: coef.linear(np.ones((2, 3)))),
        ("NaN", lambda coef: coef.linear([1, np.nan])),
        ("from 0 to 1", lambda coef: coef.quantile(95)),
        ("does not broadcast", lambda coef: coef.cdf([1, 2, 3])),
        ("'eti', 'hdi'", lambda coef: coef.interval(kind="hpd")),
    ],
)
def test_refusals(message, use):
    with pytest.raises(bw.InputError, match=message):
        use(FITS["gaussian"]().coef)
