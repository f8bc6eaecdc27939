"""`unmarginalize` keeps a model's initial values."""

import numpy as np
import pymc as pm
import pytest

import bayes_wreg as bw


def test_a_model_with_an_initial_value():
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", initval=0.25)
        bw.pymc.MarginalRegression("y", np.ones(3), observed=[1, 2, 4], noise_sd=sd, prior_sd=1)
    copy = bw.pymc.unmarginalize(model)
    assert {variable.name for variable in copy.free_RVs} == {"sd", "y_coef"}
    assert copy.initial_point()["sd_log__"] == pytest.approx(np.log(0.25))
    assert model.rvs_to_initial_values[sd] == 0.25
