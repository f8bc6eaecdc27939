import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg._cli import main


def written(result, **options):
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out), **options)


def test_equals_weighted_least_squares(run, table, csv, tmp_path):
    model = tmp_path / "model.nc"
    run("fit", csv, "y ~ center(x) + lab", "--sd", "sd", "--save", model)
    fit = smf.wls("y ~ x + lab", table, weights=table["sd"] ** -2).fit(cov_type="fixed scale")
    expected = fit.get_prediction(table[:3]).summary_frame().iloc[:, :4]
    table[:3].to_csv(csv, index=False, sep=";", decimal=",")
    table[:3].to_parquet(tmp_path / "new.parquet")
    for arguments in ([csv, "--sep", ";", "--decimal", ","], [tmp_path / "new.parquet"]):
        found = written(run("predict", model, *arguments))
        assert list(found) == ["lab", "x", "y", "sd_input", "mean", "sd", "lower", "upper"]
        assert found.iloc[:, :4].to_numpy().tolist() == table[:3].to_numpy().tolist()
        assert_allclose(found.iloc[:, 4:], expected, rtol=1e-9)


@pytest.mark.parametrize("labels", [["01", "1", "001"], ["1", "2", "x"], ["1", "2", "3"], ["1.5", "2", "3"]])
def test_labels_are_read_as_the_fit_read_them(run, table, csv, tmp_path, labels):
    table.assign(lab=labels * 8).to_csv(csv, index=False)
    run("fit", csv, "y ~ C(lab)", "--sd", "sd", "--save", tmp_path / "model.nc")
    csv.write_text(f"lab\n{labels[1]}\n{labels[0]}\n")
    found = written(run("predict", tmp_path / "model.nc", csv), dtype={"lab": str})
    assert list(found["lab"]) == [labels[1], labels[0]]
    assert_allclose(found["mean"], [np.average(table["y"][k::3], weights=table["sd"][k::3] ** -2) for k in (1, 0)])


def test_text_stays_text(run, csv, tmp_path):
    run("fit", csv, "y ~ x", "--sd", "sd", "--save", tmp_path / "model.nc")
    csv.write_text('x,=note\n-1,=1+1\n+2,@SUM(A1)\n3,-2+3\n4,007\n5,"a, b"\n')
    found = written(run("predict", tmp_path / "model.nc", csv), dtype=str)
    assert list(found["x"]) == ["-1", "+2", "3", "4", "5"]
    assert list(found["'=note"]) == ["'=1+1", "'@SUM(A1)", "'-2+3", "007", "a, b"]


def test_a_model_on_arrays(run, table, csv, tmp_path):
    post = bw.Model(basis=bw.basis.Polynomial(2)).fit(table["x"].to_numpy(), table["y"], noise_sd=1)
    post.save(tmp_path / "model.nc")
    expected = np.polyval(np.polyfit(table["x"], table["y"], 2), table["x"])
    assert_allclose(written(run("predict", tmp_path / "model.nc", csv))["mean"], expected)


def test_bad_input(run, csv, tmp_path):
    model = tmp_path / "model.nc"
    run("fit", csv, "y ~ x + lab", "--sd", "sd", "--save", model)
    for text, saved, message in [
        ("x,lab\n1,Oslo\n2,Paris\n", model, "'Paris' in data row 2"),
        ("x,lab\n,Oslo\n", model, "missing"),
        ("x\n1\n", model, "no column 'lab'"),
        ("x,lab\n1,Oslo\n", csv, "not a saved fit"),
        ("x,lab\n1,Oslo\n", tmp_path / "absent.nc", "absent.nc"),
    ]:
        csv.write_text(text)
        result = run("predict", saved, csv)
        assert (result.status, result.out) == (2, "")
        assert message in result.err


def test_a_new_level_needs_no_column(tmp_path, capsys):
    table = {"y": [1, 2, 4, 5, 9, 8], "x": [0, 1, 0, 1, 0, 1], "study": list("aabbcc")}
    post = bw.Model("y ~ x + (1 | study)", group_sd=3).fit(table, noise_sd=1)
    post.save(tmp_path / "fit.nc")
    command = ["predict", str(tmp_path / "fit.nc"), str(tmp_path / "new.csv"), "--new-levels"]

    (tmp_path / "new.csv").write_text("x\n0.5\n")
    assert main(command) == 0
    sd = float(capsys.readouterr().out.splitlines()[1].split(",")[2])
    assert sd == pytest.approx((9 + 9 / 3 + 1 / 6) ** 0.5)

    (tmp_path / "new.csv").write_text("x,studdy\n0.5,a\n")
    assert main(command) == 2
    assert "'studdy'" in capsys.readouterr().err
