"""Files of format 2 open for good. Those of groups and equations are tested beside their features."""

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
