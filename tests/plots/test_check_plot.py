"""The plot of a check: what each panel holds, and which panels there are."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw

Y = np.array([1.0, 2.0, 4.0, 3.5, 0.5, 2.2, 1.7, 3.1])


def new_axes():
    return Figure(layout="constrained").subplots()


def lines(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


@cache
def mean_and_scale():
    post = bw.Model("y ~ 1", noise=bw.Noise(scale=bw.LogFlat())).fit({"y": Y})
    return post.check(trace=post.to_datatree(rng=0, groups=["posterior"]), rng=0)


def test_each_panel_has_the_exact_density_the_draws_and_the_map():
    """Under the prior 1/scale, the mean is Student's t and the variance is inverse gamma."""
    check = mean_and_scale()
    ax = new_axes()
    assert bw.plots.check(check, ax=ax) is ax
    of_mean, of_scale = ax.figure.axes
    assert [of_mean.get_xlabel(), of_scale.get_xlabel(), ax.get_title()] == ["Intercept", "scale", ""]
    (legend,) = ax.figure.legends
    assert [text.get_text() for text in legend.texts] == ["MCMC draws", "posterior density", "posterior mean", "MAP"]

    dof = len(Y) - 1
    x, density = lines(of_mean)["posterior density"].T
    assert_allclose(density, stats.t.pdf(x, dof, Y.mean(), stats.sem(Y)), atol=0.002 * density.max())
    x, density = lines(of_scale)["posterior density"].T
    right = 2 * x * stats.invgamma.pdf(x**2, dof / 2, scale=dof * Y.var(ddof=1) / 2)
    assert_allclose(density, right, atol=0.01 * density.max())
    assert_allclose(lines(of_scale)["MAP"][:, 0], Y.std(), rtol=1e-7)

    heights, bins, _ = of_scale.patches[0].get_data()
    draws = check.trace["posterior"]["scale"].values
    assert_allclose(heights * np.diff(bins) * draws.size, np.histogram(draws, bins)[0])


def test_names_choose_the_panels():
    ax = bw.plots.check(mean_and_scale(), names="scale", ax=new_axes())
    assert [panel.get_xlabel() for panel in ax.figure.axes] == ["scale"]
    with pytest.raises(bw.InputError, match="Did you mean 'scale'"):
        bw.plots.check(mean_and_scale(), names=["Scale"])
    with pytest.raises(bw.InputError, match="names is empty"):
        bw.plots.check(mean_and_scale(), names=[])


def test_a_long_check_shows_and_marks_the_row_that_fails():
    post = bw.Model().fit(pd.DataFrame(np.eye(30)).add_prefix("$^").add_suffix("^^$"), np.zeros(30), noise_sd=1)
    w = post.coef.sample(4000, rng=0).reshape(4, 1000, -1) + 9 * (np.arange(30) == 29)
    check = post.check(trace=xr.DataTree.from_dict({"posterior": xr.Dataset({"w": (("chain", "draw", "coef"), w)})}))
    assert "\n$^29^^$ " in str(check)
    assert "16 of the 30 rows" in str(check)

    ax = bw.plots.check(check, ax=new_axes())
    ax.figure.savefig(io.BytesIO())
    *others, last = ax.figure.axes
    assert ax.get_title() == "Check: fail"
    assert len(others) == 11
    assert not any(panel.texts for panel in others)
    assert [last.get_xlabel(), last.texts[0].get_text()] == [r"\$^29^^\$", "draws differ"]
    assert last.get_xlim()[1] > 9
