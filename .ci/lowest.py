"""A tour of what leans on other libraries, which .ci/run takes with their lowest versions. It writes where it runs."""

import numpy as np

import bayes_wreg as bw
from bayes_wreg._cli import main

table = bw.datasets.bcg()
table["era"] = np.where(np.arange(len(table)) % 2, "early", "late")
post = bw.Model("y ~ ablat + era").fit(table, noise_sd="sd")

table.to_csv("trials.csv", sep=";", index=False)
table.to_excel("trials.xlsx", index=False)
table.to_parquet("trials", partition_cols=["era"])
formula = "y ~ ablat + C(era, levels=['early', 'late'])"
for name in ("trials.csv", "trials.xlsx", "trials"):
    assert main(["fit", name, formula, "--sd", "sd", "--save", "fit.nc"]) == 0
    np.testing.assert_allclose(bw.load("fit.nc").coef.mean, post.coef.mean, rtol=1e-9)
assert main(["fit", "trials.csv", "y ~ bs(ablat, df=3)", "--sd", "sd", "--learn", "extra-sd", "--plot", "fit.png"]) == 0
assert main(["predict", "fit.nc", "trials.csv"]) == 0

check = post.check(rng=0)
assert check.status == "pass", check
bw.plots.residuals(post)
assert np.isfinite(post.loo().elpd)
post.to_datatree(draws=10).to_netcdf("draws.nc", engine="h5netcdf")

estimator = bw.sklearn.BayesianWeightedRegressor(0.0).fit(table[["ablat"]], table["y"], table["sd"] ** -2)
np.testing.assert_allclose(estimator.coef_, np.polyfit(table["ablat"], table["y"], 1, w=1 / table["sd"])[0])
