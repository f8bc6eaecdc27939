"""The sizes of `Auto()`, and the noise of a fit that states no errors."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import bayes_wreg as bw

FIVE = pd.DataFrame({"x": [0, 1, 2, 3, 4.0], "y": [1, 3, 2, 6, 7.0]})
AUTO = bw.Auto()


@pytest.fixture(scope="module")
def labs():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": np.repeat(["a", "b", "c"], 6), "x": rng.normal(size=18), "t": rng.uniform(0, 5, 18)})
    table["y"] = np.repeat(rng.normal(size=3), 6) + np.sin(table["t"]) + rng.normal(0, 0.3, 18)
    return table


@pytest.mark.parametrize(
    ("model", "noise_sd"),
    [
        (bw.Model("y ~ x + (1 | g)"), None),
        (bw.Model("y ~ x + (1 | g)", prior_sd=1e9), None),
        (bw.Model("y ~ x", noise=bw.Noise(extra_sd=AUTO)), 0.3),
        (bw.Model("y ~ x", noise=bw.Noise(scale=AUTO)), 0.3),
        (bw.Model("y ~ x + g", prior_sd={"g": AUTO}), None),
        (bw.Model("y ~ x", kernel=bw.kernels.RBF(1, AUTO, columns="t")), None),
    ],
)
def test_a_trend_that_the_model_explains_changes_no_sd(labs, model, noise_sd):
    plain = model.fit(labs, noise_sd=noise_sd).summary()
    steep = model.fit(labs.assign(y=labs["y"] + 1000 * labs["x"]), noise_sd=noise_sd).summary()
    np.testing.assert_allclose(steep["sd"], plain["sd"], rtol=2e-3)


@pytest.mark.parametrize("n_rows", [4, 5, 8, 30])
@pytest.mark.parametrize(("noise", "noise_sd"), [(None, None), (bw.Noise(extra_sd=AUTO), 1e-3)])
def test_the_interval_of_a_slope_covers_as_students_t_does(n_rows, noise, noise_sd):
    x = np.arange(float(n_rows))
    y = x + np.random.default_rng(n_rows).normal(size=n_rows)
    line = stats.linregress(x, y)
    low, high = bw.Model("y ~ x", noise=noise).fit({"x": x, "y": y}, noise_sd=noise_sd)["x"].interval()
    coverage = np.diff(stats.t.cdf([low, high], n_rows - 2, line.slope, line.stderr))[0]
    assert 0.945 < coverage < 0.955


def test_no_prior_is_narrower_than_the_stated_errors(labs):
    agreeing = labs.assign(y=1e-3 * labs["y"])
    noise = bw.Noise(extra_sd=AUTO)
    model = bw.Model("y ~ 1 + (1 | g)", noise=noise).fit(agreeing, noise_sd=2).model
    assert model.noise.extra_sd.sigma >= 2
    assert model.group_sd["g"][0].sigma >= 2
    assert bw.Model("y ~ 1", noise=bw.Noise(scale=AUTO)).fit(agreeing, noise_sd=2).model.noise.scale.sigma >= 1


def test_a_coefficient_that_its_prior_pins_explains_nothing(labs):
    steep = labs.assign(y=labs["y"] + 1000 * labs["x"])
    with pytest.warns(bw.FitWarning, match="conflict on 'x'"):
        post = bw.Model("y ~ x", prior_sd={"x": 1e-6}).fit(steep)
    assert post["scale"].quantile(0.5) == pytest.approx(steep["y"].std(), rel=0.05)


def test_a_useless_row_does_not_size_a_prior(labs):
    model = bw.Model("y ~ x", noise=bw.Noise(extra_sd=AUTO))
    wild = pd.concat([labs.assign(sd=0.3), pd.DataFrame({"x": [0.0], "y": [1e6], "sd": [1e7]})])
    assert model.fit(wild, noise_sd="sd").model.noise.extra_sd == model.fit(labs, noise_sd=0.3).model.noise.extra_sd


def test_a_small_noisy_group_is_not_held_down_by_the_quiet_ones():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(0, 0.01, 500), rng.normal(0, 10, 10)]
    post = bw.Model("y ~ 1").fit({"y": y}, noise_group=["quiet"] * 500 + ["noisy"] * 10)
    classical = np.sqrt(np.sum(y[500:] ** 2) / stats.chi2.median(10))
    assert post["scale[noisy]"].quantile(0.5) == pytest.approx(classical, rel=0.03)


def test_a_linear_kernel_on_small_inputs_gives_what_it_gives_on_unit_ones():
    rng = np.random.default_rng(0)
    x = rng.normal(size=30)
    x /= np.sqrt(np.mean(x**2))
    y = 2 * x + rng.normal(0, 0.5, 30)
    model = bw.Model(kernel=bw.kernels.Linear(AUTO))
    unit, small = (model.fit(size * x, y, noise_sd=0.5).predict([size]).to_frame() for size in (1, 1e-4))
    np.testing.assert_allclose(small, unit, rtol=1e-4)


def test_noise_covariates_far_from_zero_are_refused_under_auto(labs):
    model = bw.Model("y ~ x", noise=bw.Noise(scale_slope=AUTO))
    with pytest.raises(bw.InputError, match=r"noise_covariates 'year' lie far from zero.*Subtract"):
        model.fit(labs.assign(year=2000 + labs["t"]), noise_covariates="year")
    assert model.fit(labs.assign(year=labs["t"] - 2), noise_covariates="year").warnings == []


@pytest.mark.parametrize(
    ("noise", "noise_sd", "name"), [(None, None, "scale"), (bw.Noise(extra_sd=AUTO), 0.01, "extra_sd")]
)
def test_limits_are_not_taken_for_values(noise, noise_sd, name):
    table = {"y": [3.6] * 54 + [3.78, 4.22, 4.8, 5.65, 7.1, 10.96], "low": [True] * 54 + [False] * 6}
    log_y = np.log(table["y"])

    def cost(unknowns):
        normal = stats.norm(*unknowns)
        return -54 * normal.logcdf(log_y[0]) - normal.logpdf(log_y[54:]).sum()

    mean, sd = optimize.minimize(cost, [0, 1], method="Nelder-Mead").x
    np.testing.assert_allclose([mean, sd], [0.079, 0.94], atol=0.005)
    post = bw.Model("log(y) ~ 1", noise=noise).fit(table, noise_sd=noise_sd, below="low", rng=0)
    (low, high), (least, most) = post[["Intercept", name]].interval()
    assert low < mean < high
    assert least < sd < most


def test_limits_alone_size_no_prior():
    table = {"y": [1, 2, 3, 4.0], "low": [True, False] * 2, "high": [False, True] * 2}
    with pytest.raises(bw.InputError, match=r"Auto\(\) for scale.*measured y.*State a prior"):
        bw.Model("y ~ 1").fit(table, below="low", above="high")


def test_with_no_stated_error_the_scale_is_learned():
    expected = bw.Model("y ~ x", noise=bw.Noise(scale=AUTO)).fit(FIVE).summary()
    model = bw.Model("y ~ x")
    pd.testing.assert_frame_equal(model.fit(FIVE).summary(), expected)
    in_pieces = model.fit(model.summarize(FIVE[:2]) + model.summarize(FIVE[2:]))
    np.testing.assert_allclose(in_pieces.summary(), expected, rtol=1e-5)
    assert list(bw.Model("y ~ x", noise=bw.Noise(dof=4)).fit(FIVE, rng=0).hyper) == ["scale"]
    assert {variable.name for variable in model.to_pymc(FIVE).free_RVs} == {"w", "scale"}


@pytest.mark.parametrize(
    ("noise", "sd"),
    [(bw.Noise(scale=1), 1), (bw.Noise(scale=2), 2), (bw.Noise(extra_sd=3), 3), (bw.Noise(scale=4, extra_sd=3), 5)],
)
def test_with_no_stated_error_only_the_given_parts_count(noise, sd, tmp_path):
    bw.Model("y ~ x", noise=noise).fit(FIVE[:3]).save(tmp_path / "fit.nc")
    post = bw.load(tmp_path / "fit.nc").update(FIVE[3:])
    assert post["x"].sd == pytest.approx(sd / np.sqrt(10))
    assert post.predict_observed({"x": [2]}).sd == pytest.approx(sd * np.sqrt(1.2))


def test_a_learned_extra_sd_alone_is_the_whole_noise():
    post = bw.Model("y ~ x", noise=bw.Noise(extra_sd=AUTO)).fit(FIVE)
    np.testing.assert_allclose(post.summary(), bw.Model("y ~ x").fit(FIVE).summary(), rtol=1e-3)
    with_error = post.predict_observed({"x": [2]}, noise_sd=2).sd
    assert with_error**2 == pytest.approx(post.predict_observed({"x": [2]}).sd ** 2 + 4)


def test_a_scale_in_the_units_of_y_does_not_multiply_a_new_rows_error():
    with pytest.raises(bw.InputError, match=r"stated no errors.*cannot multiply noise_sd"):
        bw.Model("y ~ x").fit(FIVE).predict_observed({"x": [2]}, noise_sd=0.3)
