"""The column `note` of `bayes-wreg invert`."""

import io

import numpy as np
import pandas as pd

import bayes_wreg as bw


def test_each_reading_that_is_amiss_has_a_note(run, tmp_path):
    dose = np.arange(11.0)
    post = bw.Model("y ~ dose + I(dose**2)").fit({"dose": dose, "y": dose * (12 - dose) / 10}, noise_sd=0.02)
    post.save(tmp_path / "fit.nc")
    (tmp_path / "readings.csv").write_text("y,note\n1.1,a\n3,b\n5,c\n0,d\n")

    result = run("invert", tmp_path / "fit.nc", tmp_path / "readings.csv", "--bounds", "0:10", "--sd", "0.02")
    table = pd.read_csv(io.StringIO(result.out))
    assert result.status == 0
    assert list(table) == ["y", "note_input", "mean", "sd", "lower", "upper", "note"]
    assert table["note"].fillna("").tolist() == [
        "",
        "several x explain the reading: 3.55 or 8.45",
        "no x within the bounds explains the reading",
        "x piles up at a bound",
    ]
    assert table["mean"].isna().tolist() == [False, True, True, False]
    assert table["upper"].isna().tolist() == [False, False, True, False]
    assert "data row 2 (counting from 1, below the header), several x" in result.err
