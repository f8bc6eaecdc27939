"""Files of formats 2 and 3 open for good. Those of groups and equations are tested beside their features."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw

FIXTURES = Path(__file__).parents[1] / "fixtures"


def numbers(post):
    curve = post.predict({"x": [0.5, 2.5]})
    return np.hstack(
        [post.coef.mean, post.coef.sd, *(each.interval() for each in post.hyper.values()), curve.mean, curve.sd]
    )


@pytest.mark.parametrize("kind", ["limits", "input_errors", "oscillator", "labelled"])
def test_version_2_files_load_for_good(kind):
    """The numbers are those of the fit that was saved. Neither they nor the files are ever written again."""
    expected = json.loads((FIXTURES / "v2_more_expected.json").read_text(encoding="utf-8"))
    assert_allclose(numbers(bw.load(FIXTURES / f"v2_{kind}.nc")), expected[kind], rtol=1e-7)


def test_a_version_3_file_loads_for_good():
    post = bw.load(FIXTURES / "v3_reml.nc")
    assert_allclose(post[["a", "tau"]].mean, [4.035116368104724, 0.9997859281393425], rtol=1e-7)
    assert_allclose(post[["a", "tau"]].sd, [0.04308191279017329, 0.010706937971853476], rtol=1e-7)
    assert [message[:10] for message in post.warnings] == ["χ² = 145.9"]


def test_a_version_3_file_with_multipliers_and_imputed_limits_loads_for_good():
    post = bw.load(FIXTURES / "v3_combined.nc")
    curve = post.predict({"x": [0.5], "g": ["b"]})
    assert_allclose([post["a"].mean, post["a"].sd], [2.9372337054966673, 0.08496778018919308], rtol=1e-7)
    assert_allclose([curve.mean[0], curve.sd[0]], [2.039489718516984, 0.07222998232933446], rtol=1e-7)


def test_a_version_3_file_with_unknowns_by_level_and_relative_noise_loads_for_good():
    post = bw.load(FIXTURES / "v3_by_level.nc")
    reading = post.predict_observed({"x": [0.5], "run": ["q"]})
    assert_allclose([post["a[q]"].mean, post["a[q]"].sd], [3.1798694907345597, 0.09598581787277971], rtol=1e-7)
    assert_allclose([post["tau"].mean, post["tau"].sd], [1.4319304829138262, 0.3511355454916803], rtol=1e-7)
    assert_allclose(post.effects["run"].mean[1], [0.2813280664464335], rtol=1e-7)
    assert_allclose([reading.mean[0], reading.sd[0]], [3.924199122497668, 0.10983228771398626], rtol=1e-7)


def test_a_version_3_file_with_a_smooth_and_a_kernel_by_level_loads_for_good():
    curve = bw.load(FIXTURES / "v3_smooth.nc").predict({"x": [2.5], "arm": ["b"], "who": ["r"]})
    assert_allclose([curve.mean[0], curve.sd[0]], [0.7681532459958019, 0.16547928837893663], rtol=1e-7)
