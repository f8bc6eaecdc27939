"""The demo does the whole job, and reports a check that does not pass."""

import re

import matplotlib.image
import pytest

import bayes_wreg as bw
from bayes_wreg import _demo


@pytest.mark.slow
def test_the_demo_checks_both_examples_and_writes_the_figures(tmp_path, capsys):
    folder = tmp_path / "new" / "figures"
    assert _demo.run(folder) is True
    printed = capsys.readouterr().out
    assert printed.count("Check: pass") == printed.count("primal_mean") == printed.count("ess_tail") == 2
    names = {f"{data}-{plot}.png" for data in ("two-crews", "bcg") for plot in ("fit", "residuals", "check")}
    assert {path.name for path in folder.iterdir()} == names
    assert all(matplotlib.image.imread(folder / name).std() > 0.02 for name in names)

    # The code that the demo shows gives the numbers that it prints.
    for code, table in re.findall(r"((?:^    \w+ = .*\n)+)(?s:.*?)primal_mean.*\n(.*)", printed, re.MULTILINE)[:2]:
        scope = {"bw": bw}
        exec(code.replace("\n    ", "\n").strip(), scope)
        mean = table.split()[1]
        decimals = len(mean.partition(".")[2])
        assert decimals >= 3
        assert mean == f"{scope['post'].coef.mean[0]:.{decimals}f}"
    assert scope["post"].n_rows == 13


@pytest.mark.slow
def test_the_demo_is_false_when_a_check_fails(tmp_path, capsys, monkeypatch):
    real = bw.Posterior.check

    def check_against_wrong_draws(post, rng):
        trace = post.to_datatree(rng=rng, groups=["posterior"])
        trace["posterior"]["w"] = trace["posterior"]["w"] * (2 if post.n_rows == 13 else 1)
        return real(post, trace=trace, rng=rng)

    monkeypatch.setattr(bw.Posterior, "check", check_against_wrong_draws)
    assert _demo.run(tmp_path) is False
    assert "The check of the two crews: pass. The check of the BCG trials: fail." in capsys.readouterr().out
