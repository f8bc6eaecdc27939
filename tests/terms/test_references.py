"""REML against R's lme4 and metafor."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import bayes_wreg as bw

NAMES = ["berkey1998", "dyestuff2", "konstantopoulos2011", "pastes", "penicillin", "sleepstudy"]


def reml(table, fit):
    noise = {"scale": bw.Flat()} if fit["learn_scale"] else {"extra_sd": bw.Flat()} if "extra_sd" in fit else {}
    given = {"noise_sd": fit.get("noise_sd")}
    if blocks := fit.get("noise_blocks"):
        parts = [part[blocks["columns"]].to_numpy() for _, part in table.groupby(blocks["by"])]
        given = {"noise_cov": sparse.block_diag(list(map(sparse.coo_array, parts)))}
    model = bw.Model(fit["formula"], noise=bw.Noise(**noise), group_sd=bw.Flat())
    return model.fit(table, method="optimize", **given)


@pytest.mark.parametrize("name", [*NAMES, pytest.param("insteval", marks=pytest.mark.slow)])
def test_reml(shared, name):
    answers = json.loads((shared / "multilevel" / f"{name}.json").read_text())
    table = pd.read_csv(shared / "multilevel" / answers["file"])
    for fit in answers["fits"]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", bw.FitWarning)
            post = reml(table, fit)
        assert ["boundary" in str(each.message) for each in caught] == [True] * (name == "dyestuff2")
        assert np.abs((post.coef.mean - fit["coef"]) / fit["coef_sd"]).max() < 1e-3
        np.testing.assert_allclose(post.coef.sd, fit["coef_sd"], rtol=1e-3)
        for key in {"scale", "extra_sd"} & fit.keys():
            np.testing.assert_allclose(post.hyper[key].mean, fit[key], rtol=1e-3)
        for group in fit["groups"]:
            by = group["group"]
            np.testing.assert_allclose(post.hyper[f"group_sd.{by}"].mean, group["sd"], rtol=1e-3)
            assert (f"group_corr.{by}" in post.hyper) == any(group["corr"])
            if any(group["corr"]):
                np.testing.assert_allclose(post.hyper[f"group_corr.{by}"].mean, group["corr"], atol=1e-3)
            at = [list(map(str, post.levels[by])).index(level) for level in group.get("effects", ())]
            if at:
                slack = 1e-3 * post.effects[by].sd[at] + 1e-12
                assert (np.abs(post.effects[by].mean[at] - list(group["effects"].values())) <= slack).all()
            if "effect_sds" in group:
                np.testing.assert_allclose(post.effects[by].sd[at], list(group["effect_sds"].values()), rtol=1e-3)
        if "fitted" in fit:
            curve = post.predict(table[:3])
            assert (np.abs(curve.mean - fit["fitted"]) < 1e-3 * curve.sd).all()
