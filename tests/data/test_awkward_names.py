"""Names and labels that xarray, NetCDF or PyMC would refuse go through all the same."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
import xarray as xr
from numpy.testing import assert_allclose

import bayes_wreg as bw

X = np.arange(12.0)
TABLE = pd.DataFrame({"v (m/s)": X, "y": 2 * X + np.cos(5 * X)})
GROUPED = bw.Model("y ~ `v (m/s)`", noise=bw.Noise(scale=bw.LogNormal(0, 1)))


def test_a_learned_prior_on_a_term_with_a_slash(tmp_path):
    model = bw.Model("y ~ `v (m/s)`", prior_sd={"v (m/s)": bw.HalfNormal(3)})
    post = model.fit(TABLE, noise_sd=1)
    tree = post.to_datatree(rng=0)
    tree.to_netcdf(tmp_path / "tree.nc", engine="h5netcdf")
    (name,) = (name for name in tree["posterior"].data_vars if name.startswith("prior_sd"))
    assert_allclose(tree["posterior"][name].mean(), post.hyper["prior_sd.v (m/s)"].mean, rtol=0.05)
    assert name in model.to_pymc(TABLE, noise_sd=1).named_vars


@pytest.mark.parametrize(
    "labels",
    [
        [False, True],
        list(pd.to_datetime(["2020-01-01", "2021-06-01"])),
        [pd.Timestamp(0).date(), pd.Timestamp.max.date()],
    ],
)
def test_groups_of_any_type_are_exported(labels, tmp_path):
    post = GROUPED.fit(TABLE.assign(g=labels * 6), noise_group="g")
    post.to_datatree(rng=0).to_netcdf(tmp_path / "tree.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "tree.nc", engine="h5netcdf") as tree:
        assert_allclose(tree["posterior"]["scale"].mean(("chain", "draw")), post.hyper["scale"].mean, rtol=0.05)


@pytest.mark.slow
def test_checks_and_saves_in_two_threads_leave_nothing_changed(tmp_path):
    import pytensor

    post = GROUPED.fit(TABLE.assign(g=[False, True] * 6), noise_group="g")

    def work(seed):
        post.save(tmp_path / f"{seed}.nc")
        return post.check(rng=seed, draws=500)

    def state():
        blas = {each["filepath"]: each["num_threads"] for each in threadpoolctl.threadpool_info()}
        ours = [each for each in warnings.filters if issubclass(bw.FitWarning, each[2]) and each[1] is None]
        return blas, ours, pytensor.config.mode, pytensor.config.cxx

    assert work(0).status == "pass"  # Whatever the libraries set as they are imported is then in place.
    before = state()
    with ThreadPoolExecutor(2) as pool:
        assert all(check.status == "pass" for check in pool.map(work, (1, 2)))
    assert state() == before
