"""Extreme gaps, noise and damping, against the kernels' formulas in 80-digit arithmetic."""

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import expm

import bayes_wreg as bw
from bayes_wreg._structures.series_solution import state_space
from bayes_wreg.kernels import Matern12, Matern32, Matern52, Oscillator


def covariance(kernel, r):
    total = 0
    for leaf in kernel._summands():
        if isinstance(leaf, Oscillator):
            omega = 2 * mpmath.pi / leaf.period
            decay = omega / (2 * mpmath.mpf(leaf.quality))
            angle = mpmath.sqrt(mpmath.mpc(omega**2 - decay**2)) * r
            shape = (mpmath.exp(-decay * r) * (mpmath.cos(angle) + decay * r * mpmath.sinc(angle))).real
        else:
            order = {Matern12: 1, Matern32: 3, Matern52: 5}[type(leaf)]
            t = mpmath.sqrt(order) * r / leaf.lengthscale
            shape = (1 + t * (order > 1) + t * t / 3 * (order > 3)) * mpmath.exp(-t)
        total += mpmath.mpf(leaf.amplitude) ** 2 * shape
    return total


def matrix(kernel, left, right):
    return mpmath.matrix([[covariance(kernel, abs(mpmath.mpf(a) - mpmath.mpf(b))) for b in right] for a in left])


def floats(values):
    return np.array([float(each) for each in values])


KERNELS = [
    Matern12(1.0),
    Matern32(1.0),
    Matern52(1.0),
    Oscillator(3.0, 1e5),
    Oscillator(3.0, 0.5),
    Oscillator(1e-3, 1e-4),
    Oscillator(3.0, 5.0) + Matern52(2.0, 0.7),
]
GAPS = {"tiny": (-10, -6), "small": (-5, -2), "huge": (1, 4), "mixed": (-9, 3)}


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("gaps", [pytest.param(each, marks=[pytest.mark.slow] * (each == "tiny")) for each in GAPS])
def test_noise_a_millionth_of_the_amplitude(kernel, gaps, solved_by):
    solved_by("filter")
    rng, n = np.random.default_rng(1), 14
    t, sd = np.cumsum(10 ** rng.uniform(*GAPS[gaps], n)), 1e-6 * rng.uniform(0.5, 2, n)
    t[5] = t[4]
    new = np.r_[t[0] - 1e-8, t[0], t[4], t[8] - 1e-9, (t[2] + t[3]) / 2, t[-1] + 1e-5, t[-1] + 1]
    with mpmath.workdps(80):
        C = matrix(kernel, t, t) + mpmath.diag([mpmath.mpf(each) ** 2 for each in sd])
        lower, inverse, cross = mpmath.cholesky(C), mpmath.inverse(C), matrix(kernel, new, t)
        y = floats(lower * mpmath.matrix(rng.standard_normal(n).tolist()))
        a, weights = inverse * mpmath.matrix(y.tolist()), cross * inverse
        evidence = -mpmath.fsum(
            mpmath.log(lower[i, i]) + (y[i] * a[i] + mpmath.log(2 * mpmath.pi)) / 2 for i in range(n)
        )
        loo = floats((mpmath.log(inverse[i, i] / (2 * mpmath.pi)) - a[i] ** 2 / inverse[i, i]) / 2 for i in range(n))
        mean = floats(cross * a)
        spread = floats(
            mpmath.sqrt(covariance(kernel, 0) - (weights[i, :] * cross[i, :].T)[0]) for i in range(len(new))
        )
    post = bw.Model(kernel=kernel).fit(t, y, noise_sd=sd)
    curve = post.predict(new)
    # The rounding of y alone is 1e-10 of the noise.
    assert_allclose(post.log_evidence, float(evidence), rtol=0, atol=1e-8)
    assert_allclose(post.loo().elpd_i.values, loo, rtol=0, atol=1e-8)
    assert_allclose((curve.mean - mean) / spread, 0, atol=1e-8)
    assert_allclose(curve.sd, spread, rtol=1e-8)


@pytest.mark.parametrize("lengthscale", [1e-200, 1e200])
def test_the_limits_are_white_noise_and_a_constant(lengthscale, solved_by):
    solved_by("filter")
    t, y = np.arange(5.0), np.array([1.0, 3, 2, 6, 7])
    post = bw.Model(kernel=Matern52(lengthscale, 2.0)).fit(t, y, noise_sd=1.0)
    assert_allclose(post.predict(t).mean, 0.8 * y if lengthscale < 1 else y.sum() / 5.25, rtol=1e-13)


@pytest.mark.parametrize("quality", [1e-6, 0.1, 0.5 - 1e-9, 0.5, 0.5 + 1e-9, 0.51, 3.0, 1e6])
def test_the_oscillators_formula(quality):
    kernel, r = Oscillator(2.0, quality, 1.5), np.r_[0, np.geomspace(1e-9, 1e3, 97)]
    with mpmath.workdps(80):
        assert_allclose(kernel([0.0], r)[0], floats(matrix(kernel, [0.0], r)), rtol=1e-11, atol=1e-12)


@given(st.floats(0.05, 20), st.floats(0.01, 50), st.floats(0, 30))
def test_each_drift_gives_its_kernel_and_stays_stationary(length, quality, gap):
    for kernel in (Matern12(length, 2), Matern32(length, 2), Matern52(length, 2), Oscillator(length, quality, 2)):
        A, Q = state_space(kernel._located([None])).steps(np.array([gap]))[..., 0]
        assert_allclose(A, expm(gap * kernel._drift()), atol=1e-10)
        assert_allclose(4 * A[0, 0], kernel([0.0], [gap])[0, 0], atol=1e-10)
        assert_allclose(4 * A @ A.T + Q, 4 * np.eye(len(A)), atol=1e-10)
