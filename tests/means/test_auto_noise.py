"""`Auto()` on an equation's noise is sized from the scatter about the curve."""

import numpy as np
import pytest
from scipy import optimize, stats

import bayes_wreg as bw

RATES = {"x": np.array([2.0, 4, 8, 16]), "y": np.array([400.3, 571, 727.6, 842])}


def saturation(**arguments):
    return bw.Model("y = V*x/(K+x)", parameters={"K": bw.LogUniform(0.1, 100)}, **arguments)


@pytest.mark.parametrize(
    ("arguments", "noise_sd"),
    [
        ({}, None),
        ({"noise": bw.Noise(extra_sd=bw.Auto())}, None),
        ({"noise": bw.Noise(scale=bw.Auto())}, 0.01),
        ({"prior_sd": {"V": 500}, "prior_mean": {"V": 800}}, None),
    ],
)
def test_four_rows_give_about_the_interval_of_students_t(arguments, noise_sd):
    estimate, covariance = optimize.curve_fit(lambda x, V, K: V * x / (K + x), *RATES.values(), [1000, 3])
    half_width = stats.t.ppf(0.975, 2) * np.sqrt(covariance[0, 0])
    lower, upper = saturation(**arguments).fit(RATES, noise_sd=noise_sd, rng=0)["V"].interval(0.95)
    assert (estimate[0] - lower, upper - estimate[0]) == pytest.approx((half_width, half_width), rel=0.15)


def test_the_prior_is_the_upper_limit_of_the_residual_sd_also_after_an_update():
    solution = optimize.least_squares(lambda p: p[0] * RATES["x"] / (p[1] + RATES["x"]) - RATES["y"], [1000, 3])
    upper_limit = np.sqrt(2 * solution.cost / stats.chi2.ppf(0.1, 2))
    first = saturation().fit({name: values[:3] for name, values in RATES.items()}, method="optimize")
    post = first.update({name: values[3:] for name, values in RATES.items()})
    assert post.model.noise.scale.sigma == pytest.approx(upper_limit, rel=1e-3)


def test_pymc_gets_the_same_prior():
    pytest.importorskip("pymc")
    sigma = saturation().fit(RATES, method="optimize").model.noise.scale.sigma
    assert saturation().to_pymc(RATES)["scale"].owner.inputs[-1].data == pytest.approx(sigma)


@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
def test_a_wave_that_fits_noise_by_chance_does_not_narrow_the_prior():
    rng = np.random.default_rng(0)
    noise = {"t": rng.uniform(0, 10, 6), "y": rng.normal(size=6)}
    model = bw.Model("y = a*sin(w*t) + b*cos(w*t)", parameters={"w": bw.Uniform(0.5, 30)})
    assert model.fit(noise, method="optimize").model.noise.scale.sigma > np.std(noise["y"])


@pytest.mark.parametrize("term", ["groups", "kernel"])
def test_what_a_random_term_explains_still_sizes_its_prior(term):
    """The term is a hundred times the noise. A prior sized from what it leaves would hold it far too small."""
    rng = np.random.default_rng(0)
    t = np.linspace(0, 10, 24)
    level = np.arange(24) % 6
    departure = rng.normal(size=6)[level] if term == "groups" else np.sin(2 * t)
    table = {"t": t, "level": level, "y": 20 * np.exp(-t / 3) + departure + 0.01 * rng.normal(size=24)}
    parameters = {"tau": bw.LogUniform(0.5, 20)}
    if term == "groups":
        model, name = bw.Model("y = a * exp(-t / tau) + (1 | level)", parameters=parameters), "group_sd.level"
    else:
        kernel = bw.kernels.RBF(1.0, bw.Auto(), columns="t")
        model, name = bw.Model("y = a * exp(-t / tau)", parameters=parameters, kernel=kernel), "kernel.amplitude"

    post = model.fit(table, rng=0)
    prior = post.model.group_sd["level"][0] if term == "groups" else post.model.kernel.amplitude
    assert prior.sigma > departure.std() / 2
    assert post.hyper[name].interval().max() > departure.std()
