"""A known offset goes through the fit, prediction, saving, pieces and PyMC."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw

TABLE = pd.DataFrame({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7], "z": [1, 0, 1, 2, 2]})
NEW = {"x": [0, 10], "z": [100, -1]}
MODEL = bw.Model("y ~ x + offset(z)")


def test_the_five_rows(tmp_path):
    post = MODEL.fit(TABLE, noise_sd=1)
    post.save(tmp_path / "fit.nc")
    updated = MODEL.fit(TABLE[:3], noise_sd=1).update(TABLE[3:], noise_sd=1)
    pieces = MODEL.fit(MODEL.summarize(TABLE[:3], noise_sd=1) + MODEL.summarize(TABLE[3:], noise_sd=1))
    for each in post, bw.load(tmp_path / "fit.nc"), updated, pieces:
        assert_allclose(each.coef.mean, [0.4, 1.1])
        assert_allclose(each.predict(NEW).mean, [100.4, 10.4])
        assert_allclose(each.predict_observed(NEW, noise_sd=1).mean, [100.4, 10.4])


@pytest.mark.parametrize("noise", [bw.Noise(extra_sd=bw.Auto()), bw.Noise(scale=bw.Auto()), bw.Noise(dof=5)])
def test_it_is_the_fit_to_the_difference(noise):
    post = bw.Model("y ~ x + offset(z)", noise=noise).fit(TABLE, noise_sd=1, rng=0)
    plain = bw.Model("y ~ x", noise=noise).fit(TABLE.assign(y=TABLE.y - TABLE.z), noise_sd=1, rng=0)
    assert_allclose(post.predict(NEW).interval(), plain.predict(NEW).interval() + np.array(NEW["z"])[:, None])


def test_the_dual_form():
    post = bw.Model("y ~ x + offset(z)", prior_sd=[1e4, 1e4]).fit(TABLE, noise_sd=1, form="dual")
    assert_allclose(post.predict(NEW).mean, [100.4, 10.4])


def test_pymc_observes_the_response_itself():
    model = MODEL.to_pymc(TABLE, noise_sd=1)
    assert_allclose(model.rvs_to_values[model["y"]].eval(), TABLE.y)
    mean = 0.5 + TABLE.x + TABLE.z
    value = model.compile_logp(model["y"], mode="FAST_COMPILE")({"w": np.array([0.5, 1])})
    assert_allclose(value, stats.norm.logpdf(TABLE.y, mean).sum())
