"""An update sizes each `Auto()` from all the rows, or refuses a prior that it must keep and that they have outgrown."""

import json

import h5netcdf
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayes_wreg as bw

Y = [5, 8.01, 11, 14.5, 16.4, 20.6, 22.7, 25.5, 29.6, 31.4, 35.5, 38.3, 40.4]
TABLE = pd.DataFrame({"x": np.arange(1.0, 14), "y": Y, "g": list("abcabcabcabca")})
"""The first three rows lie nearly on a line, by chance."""
LINE = bw.Model("y ~ x")


def reloaded(post, folder):
    post.save(folder / "fit.nc")
    return bw.load(folder / "fit.nc")


def test_rows_that_agreed_by_chance_do_not_narrow_the_update():
    post = LINE.fit(TABLE[:3]).update(TABLE[3:])
    classical = stats.linregress(TABLE.x, TABLE.y)
    assert np.ptp(post["x"].interval(0.95)) == pytest.approx(2 * stats.t.ppf(0.975, 11) * classical.stderr, rel=0.03)
    assert_allclose(post.summary(), LINE.fit(TABLE).summary(), rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "noise_sd"),
    [
        (LINE, None),
        (bw.Model("y ~ x", prior_sd={"x": bw.Auto()}, noise=bw.Noise(extra_sd=bw.Auto())), 0.01),
        (bw.Model("y ~ x + (1 | g)"), 0.1),
        (bw.Model("y ~ x", kernel=bw.kernels.RBF(bw.Auto(), bw.Auto(), columns="x")), 0.5),
    ],
)
def test_every_auto_is_sized_again_also_after_loading(model, noise_sd, tmp_path):
    first = model.fit(TABLE[:6], noise_sd=noise_sd, method="optimize")
    second = reloaded(first, tmp_path).update(TABLE[6:9], noise_sd=noise_sd)
    post = reloaded(second, tmp_path).update(TABLE[9:], noise_sd=noise_sd)
    at_once = model.fit(TABLE, noise_sd=noise_sd, method="optimize")
    assert post.model == at_once.model != first.model
    assert_allclose(post.summary(), at_once.summary(), rtol=1e-6)


@pytest.mark.parametrize("first_rows", [TABLE[:3], LINE.summarize(TABLE[:3])])
def test_summaries_size_the_scale_again_whichever_stage_made_them(first_rows, tmp_path):
    first = reloaded(LINE.fit(first_rows), tmp_path)
    post = first.update(LINE.summarize(TABLE[3:8])).update(first.model.summarize(TABLE[8:]))
    assert_allclose(post.summary(), LINE.fit(TABLE).summary(), rtol=1e-6)
    with pytest.raises(bw.InputError, match="these models differ"):
        first.update(bw.Model("y ~ x", noise=bw.Noise(scale=2)).summarize(TABLE[3:]))


def test_a_stated_prior_stays():
    model = LINE.fit(TABLE[:6]).model
    assert model.fit(TABLE[:6]).update(TABLE[6:]).model == model


def test_reml_after_auto_is_least_squares():
    post = LINE.fit(TABLE[:3]).update(TABLE[3:], method="reml")
    assert post["x"].sd == pytest.approx(stats.linregress(TABLE.x, TABLE.y).stderr, rel=1e-6)


def test_a_file_that_does_not_say_what_was_auto(tmp_path):
    def as_from_an_earlier_release(post):
        post.save(tmp_path / "old.nc")
        with h5netcdf.File(tmp_path / "old.nc", "a") as file:
            description = json.loads(file.attrs["description"])
            del description["auto_arguments"]
            file.attrs["description"] = json.dumps(description)
        return bw.load(tmp_path / "old.nc")

    with pytest.raises(bw.InputError, match=r"prior on scale.*all the rows at once"):
        as_from_an_earlier_release(LINE.fit(TABLE[:3])).update(TABLE[3:])
    ample = as_from_an_earlier_release(LINE.fit(TABLE[:6]))
    assert_allclose(ample.update(TABLE[6:]).summary(), ample.model.fit(TABLE).summary(), rtol=1e-9)


def test_summaries_keep_the_prior_on_coefficients_unless_it_is_outgrown():
    model = bw.Model("y ~ x", prior_sd=bw.Auto())
    first = model.fit(TABLE[:6], noise_sd=0.5)
    post = first.update(first.model.summarize(TABLE[6:], noise_sd=0.5))
    assert_allclose(post.summary(), first.model.fit(TABLE, noise_sd=0.5).summary(), rtol=1e-6)

    # Rows that are far apart and level suggest a prior that is far too narrow.
    first = model.fit({"x": [-1e6, 0, 1e6], "y": [0, 1, 0]}, noise_sd=1)
    with pytest.raises(bw.InputError, match="prior on prior_sd"):
        first.update(first.model.summarize({"x": [-1, 1], "y": [-3, 3]}, noise_sd=1e-9))
