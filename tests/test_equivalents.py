"""Each equivalent in docs/reference/coming-from.md that runs in Python, against its library."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import interpolate, optimize, stats
from sklearn import gaussian_process, kernel_ridge, linear_model

import bayes_wreg as bw

RNG = np.random.default_rng(0)
x, sd, count = np.sort(RNG.uniform(-1, 1, 25)), RNG.uniform(0.1, 0.6, 25), RNG.integers(1, 4, 25)
y = 1 + 2 * x + 1.7 * sd * RNG.standard_normal(25)
X, w = np.column_stack([np.ones(25), x]), sd**-2
S = np.outer(sd, sd) * 0.5 ** np.abs(np.subtract.outer(np.arange(25), np.arange(25)))
TABLE = pd.DataFrame({"x": x, "y": y, "w": w, "count": count})
REPEATED = TABLE.loc[TABLE.index.repeat(count)]
RESCALED = bw.Model(noise=bw.Noise(scale=bw.Flat()))
REML = 1e-4
"""The agreement that is promised for an optimised value."""


def assert_coef(post, mean, cov, rtol=REML):
    assert_allclose(post.coef.mean, mean, rtol=min(rtol, 1e-6))
    assert_allclose(post.coef.cov, cov, rtol=rtol)


@pytest.mark.parametrize(
    ("theirs", "noise"),
    [
        (sm.OLS(y, X), {}),
        (sm.WLS(y, X, weights=w), {"noise_precision": w}),
        (sm.GLS(y, X, sigma=S), {"noise_cov": S}),
        (sm.GLS(y, X, sigma=sd**2), {"noise_var": sd**2}),
    ],
)
def test_statsmodels_least_squares(theirs, noise):
    result, post = theirs.fit(), RESCALED.fit(X, y, **noise, method="optimize")
    assert_coef(post, result.params, result.cov_params())
    assert post.hyper["scale"].mean ** 2 == pytest.approx(result.scale, rel=REML)
    integrated = bw.Model(noise=bw.Noise(scale=bw.LogFlat())).fit(X, y, **noise)
    assert_allclose(integrated.coef.interval(), result.conf_int(), rtol=1e-6)


def test_statsmodels_fixed_scale():
    result = sm.WLS(y, X, weights=w).fit(cov_type="fixed scale")
    assert_coef(bw.Model().fit(X, y, noise_precision=w), result.params, result.cov_params(), rtol=1e-10)


def test_statsmodels_glm():
    result = sm.GLM(y, X, var_weights=w).fit()
    assert_coef(RESCALED.fit(X, y, noise_precision=w, method="optimize"), result.params, result.cov_params())
    result = sm.GLM(y, X, freq_weights=count).fit()
    post = RESCALED.fit(X.repeat(count, axis=0), y.repeat(count), method="optimize")
    assert_coef(post, result.params, result.cov_params())


@pytest.mark.parametrize(("theirs", "prior"), [(linear_model.LinearRegression(), None), (linear_model.Ridge(3), 3)])
def test_scikit_learn_linear(theirs, prior):
    theirs.fit(x[:, None], y, sample_weight=w)
    post = bw.Model("y ~ x", prior_precision=prior).fit(TABLE, noise_precision="w")
    assert_allclose(post.coef.mean, [theirs.intercept_, *theirs.coef_], rtol=1e-10)


def test_scikit_learn_bayesian_ridge():
    theirs = linear_model.BayesianRidge(fit_intercept=False).fit(X, y, sample_weight=w)
    post = bw.Model(prior_precision=theirs.lambda_).fit(X, y, noise_precision=theirs.alpha_ * w)
    assert_coef(post, theirs.coef_, theirs.sigma_, rtol=1e-10)
    observed = post.predict_observed(X, noise_precision=theirs.alpha_)
    assert_allclose(observed.sd, theirs.predict(X, return_std=True)[1], rtol=1e-10)


def test_scikit_learn_kernels():
    model, inputs = bw.Model(kernel=bw.kernels.RBF(0.5)), x[:, None]
    process = gaussian_process.GaussianProcessRegressor(gaussian_process.kernels.RBF(0.5), alpha=sd**2, optimizer=None)
    curve = model.fit(x, y, noise_var=sd**2).predict(x)
    assert_allclose((curve.mean, curve.sd), process.fit(inputs, y).predict(inputs, return_std=True), rtol=1e-9)
    ridge = kernel_ridge.KernelRidge(alpha=3, kernel="rbf", gamma=1 / (2 * 0.5**2)).fit(inputs, y, sample_weight=w)
    assert_allclose(model.fit(x, y, noise_var=3 / w).predict(x).mean, ridge.predict(inputs), rtol=1e-9)


def test_numpy():
    basis = bw.basis.Polynomial(2)
    known = bw.Model(basis=basis).fit(x, y, noise_sd=sd)
    rescaled = bw.Model(basis=basis, noise=bw.Noise(scale=bw.Flat())).fit(x, y, noise_sd=sd, method="optimize")
    for post, cov in ((known, "unscaled"), (rescaled, True)):
        assert_coef(post, *map(np.flip, np.polyfit(x, y, 2, w=1 / sd, cov=cov)))
    assert_allclose(known.coef.mean, np.polynomial.Polynomial.fit(x, y, 2, w=1 / sd).convert().coef, rtol=1e-10)
    average = bw.Model("y ~ 1").fit(TABLE, noise_precision="w")
    assert_allclose(average.coef.mean, np.average(y, weights=w), rtol=1e-12)


@pytest.mark.parametrize(("sigma", "noise"), [(sd, {"noise_sd": sd}), (S, {"noise_cov": S})])
def test_scipy_curve_fit(sigma, noise):
    for absolute, model in ((True, bw.Model()), (False, RESCALED)):
        theirs = optimize.curve_fit(
            lambda x, a, b: a + b * x, x, y, sigma=sigma, absolute_sigma=absolute, jac=lambda *_: X
        )
        assert_coef(model.fit(X, y, **noise, method="optimize"), *theirs)


def test_scipy_spline():
    spline = interpolate.make_lsq_spline(x, y, [-1] * 4 + [0] + [1] * 4, w=1 / sd)
    post = bw.Model("y ~ bs(x, knots=[0], lower_bound=-1, upper_bound=1)").fit(TABLE, noise_sd=sd)
    assert_allclose(post.predict(TABLE).mean, spline(x), rtol=1e-10)


def decay(t, base, a, tau):
    return base + a * np.exp(-t / tau)


DECAY = {"formula": "y = base + a * exp(-t / tau)", "parameters": {"tau": bw.LogUniform(0.1, 100)}}
UNKNOWNS = ["base", "a", "tau"]


def decay_table(input_sd=0.0):
    rng = np.random.default_rng(0)
    t = np.linspace(0.5, 8, 40)
    return {"t": rng.normal(t, input_sd), "y": rng.normal(decay(t, 1, 5, 2), 0.1)}


def test_scipy_odr():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        odr = pytest.importorskip("scipy.odr")
    table = decay_table(input_sd=0.03)
    ours = bw.Model(**DECAY).fit(table, noise_sd=0.1, input_sd={"t": 0.03}, rng=0)[UNKNOWNS]

    rows = (table["t"], table["y"])
    for data in (odr.RealData(*rows, sx=0.03, sy=0.1), odr.Data(*rows, wd=0.03**-2, we=0.1**-2)):
        theirs = odr.ODR(data, odr.Model(lambda beta, t: decay(t, *beta)), beta0=[1, 5, 2]).run()
        sds = np.sqrt(theirs.cov_beta.diagonal())
        assert_allclose((ours.mean - theirs.beta) / sds, 0, atol=0.25)
        assert_allclose(ours.sd, sds, rtol=0.1)
        assert_allclose(theirs.sd_beta, sds * np.sqrt(theirs.res_var))


@pytest.mark.parametrize(("scale_covar", "noise"), [(False, bw.Noise()), (True, bw.Noise(scale=bw.Auto()))])
def test_lmfit(scale_covar, noise):
    lmfit = pytest.importorskip("lmfit")
    table = decay_table()
    weights = np.linspace(8, 11, 40)
    model = lmfit.Model(decay)
    theirs = model.fit(table["y"], t=table["t"], base=1, a=5, tau=2, weights=weights, scale_covar=scale_covar).params

    ours = bw.Model(**DECAY, noise=noise).fit(table, noise_sd=1 / weights, method="reml")[UNKNOWNS]
    assert_allclose(ours.mean, [theirs[name].value for name in UNKNOWNS], rtol=REML)
    assert_allclose(ours.sd, [theirs[name].stderr for name in UNKNOWNS], rtol=REML)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("GaussianModel", "gaussian(x, 0.3, 0.5)"),
        ("LorentzianModel", "lorentzian(x, 0.3, 0.5)"),
        ("VoigtModel", "voigt(x, 0.3, 0.5, 0.5)"),
    ],
)
def test_lmfit_peaks(name, peak):
    model = getattr(pytest.importorskip("lmfit.models"), name)()
    heights = model.eval(model.make_params(amplitude=2, center=0.3, sigma=0.5), x=x)
    post = bw.Model(f"y = amplitude * {peak}").fit({"x": x, "y": heights}, noise_sd=1)
    assert_allclose(post.coef.mean, 2, rtol=1e-10)


def test_bambi():
    """Bambi's log density is ours on repeated rows; with precisions it differs by a term in sigma alone."""
    bmb = pytest.importorskip("bambi")
    normal = bmb.Prior("Normal", mu=0, sigma=3)
    priors = {"Intercept": normal, "x": normal, "sigma": bmb.Prior("HalfNormal", sigma=2)}
    theirs = bmb.Model("weighted(y, count) ~ x", TABLE, priors=priors, center_predictors=False)
    theirs.build()
    logp = theirs.backend.model.compile_logp(jacobian=False, mode="FAST_COMPILE")
    model = bw.Model("y ~ x", prior_sd={"Intercept": 3, "x": 3})

    def joint(post, coef):
        return post.log_evidence + stats.multivariate_normal(post.coef.mean, post.coef.cov).logpdf(coef)

    for sigma in (0.5, 2.0):
        repeated, precise = model.fit(REPEATED, noise_sd=sigma), model.fit(TABLE, noise_precision=count / sigma**2)
        assert_coef(precise, repeated.coef.mean, repeated.coef.cov, rtol=1e-10)
        for coef in repeated.coef.sample(6, rng=0):
            found = logp({"Intercept": coef[0], "x": coef[1], "sigma_log__": np.log(sigma)})
            assert found == pytest.approx(joint(repeated, coef) + stats.halfnorm(scale=2).logpdf(sigma), rel=1e-7)
