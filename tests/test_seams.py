"""Equations, series and imperfect rows, where they meet the rest of the product."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import bayes_wreg as bw


@pytest.mark.parametrize("cycles", [3, 249, 498, 700])
def test_the_drawn_curve_follows_a_fast_oscillation(cycles):
    t = np.r_[0, np.random.default_rng(0).uniform(0, 2 * np.pi * cycles, 40), 2 * np.pi * cycles]
    post = bw.Model("y = a * sin(t)").fit({"t": t, "y": np.sin(t)}, noise_sd=0.1)
    line = bw.plots.fit(post, ax=Figure().subplots()).lines[0]
    fine = np.linspace(0, t[-1], 100_003)
    assert np.abs(np.interp(fine, *line.get_data()) - np.sin(fine)).max() < 0.06


def test_terms_that_trade_places_under_unequal_priors_disown_the_means():
    t = np.linspace(0, 20, 40)
    table = {"t": t, "y": 3 * np.exp(-t) + 2 * np.exp(-t / 6) + np.random.default_rng(0).normal(0, 0.02, 40)}
    ranges = {"p": bw.LogUniform(0.2, 20), "q": bw.LogUniform(0.3, 30)}
    with pytest.warns(bw.FitWarning, match="trade places.*do not use those as estimates.*ranges that do not overlap"):
        bw.Model("y = a * exp(-t / p) + b * exp(-t / q)", parameters=ranges).fit(table, noise_sd=0.02)


def test_an_offset_in_an_equation_is_given_a_cure_that_works():
    table = {"t": [1.0, 2, 3], "o": [5.0, 1, 7], "y": [7.0, 5, 13]}
    with pytest.raises(bw.InputError, match="In an equation, with =, leave the word out"):
        bw.Model("y = offset(o) + a * t").fit(table, noise_sd=0.1)
    assert bw.Model("y = o + a * t").fit(table, noise_sd=0.1).coef.mean == pytest.approx([2])
