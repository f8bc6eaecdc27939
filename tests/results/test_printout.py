"""What fits and distributions show when they are printed."""

import re
import warnings
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_wreg as bw
from bayes_wreg._data import records

pytestmark = pytest.mark.filterwarnings("error::bayes_wreg.FitWarning", "error::RuntimeWarning")

AUTO = bw.Auto()
FIVE = {"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 6, 7]}
TAU = {"tau": bw.LogUniform(0.1, 100)}


def simulated():
    rng = np.random.default_rng(0)
    x = np.linspace(0.1, 10, 24)
    table = pd.DataFrame({"x": x, "z": rng.normal(size=24), "g": list("abcd") * 6})
    noise = rng.normal(0, 0.3, 24)
    return table.assign(
        y=1 + x / 2 + noise,
        shifted=x / 2 + np.tile([0, 2, -1, 1], 6) + noise,
        wave=np.sin(x) + noise,
        decay=1 + 9 * np.exp(-x / 2) + noise,
    )


TABLE = simulated()


def cells(thing):
    """The lines below the headers of the printed table, each split into its cells."""
    lines = repr(thing).partition("\n\n")[0].splitlines()
    first = next(number for number, line in enumerate(lines) if "lower 95%" in line) + 1
    return [re.split(r" {2,}", line.strip()) for line in lines[first:]]


def names(thing):
    return [row[0] for row in cells(thing)]


def prose(thing):
    return " ".join(repr(thing).split())


class Page(HTMLParser):
    """The words and the tags of something's HTML."""

    def __init__(self, thing):
        super().__init__()
        self.words = []
        self.tags = set()
        self.feed(thing._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.words += data.split()


def test_a_line_prints_its_least_squares_answer():
    # The sds are √0.6 and √0.1, and the squared residuals sum to 4.3.
    assert repr(bw.Model("y ~ x").fit(FIVE, noise_sd=1)).splitlines() == [
        "Posterior of y ~ x: 5 rows",
        "            mean     sd  lower 95%  upper 95%",
        "Intercept  0.800  0.775     -0.718      2.318",
        "x          1.500  0.316      0.880      2.120",
        "",
        f"χ² = 4.3 on 3 degrees of freedom (p = {stats.chi2.sf(4.3, 3):.2f}).",
        "Priors: flat.",
        "Solved exactly, in the primal form.",
    ]


@pytest.mark.parametrize(
    ("y", "sd", "expected"),
    [
        (1000000.123, 0.002, "1000000.12300 0.00200 1000000.11908 1000000.12692"),
        (3e-9, 1e-10, "3.000e-09 1.00e-10 2.804e-09 3.196e-09"),
        (6.02214076e23, 1.2e17, "6.02214076e+23 1.20e+17 6.02213841e+23 6.02214311e+23"),
        (123456, 7890, "123460 7890 107990 138920"),
        (-1e-17, 0.99999, "0.00 1.00 -1.96 1.96"),
        (1.9612, 1, "1.96 1.00 0.0012 3.92"),
    ],
)
def test_the_digits_follow_the_sd(y, sd, expected):
    assert cells(bw.Model("y ~ 1").fit({"y": [y]}, noise_sd=sd)) == [["Intercept", *expected.split()]]


def test_a_value_without_spread_is_its_own_interval():
    answer = bw.Model("y ~ 0 + x").fit(FIVE, noise_sd=1).predict({"x": [0]})
    assert cells(answer) == [["0"] * 6]


def test_few_draws_give_few_digits():
    post = bw.Model("y ~ x").fit(FIVE, noise_sd=1)
    for draws, decimals in ((100, 1), (1_000_000, 3)):
        ((_, mean, *_),) = cells(post.derive("abs(Intercept + 10)", draws=draws, rng=1))
        assert len(mean.partition(".")[2]) == decimals


def test_the_unknowns_come_as_written_and_then_the_noise():
    post = bw.Model("shifted ~ x:z + x + (1 | g)").fit(TABLE, method="reml")
    assert names(post) == ["Intercept", "x:z", "x", "group_sd.g[Intercept]", "scale"]
    assert list(post.summary().index) == ["Intercept", "x", "x:z", "scale", "group_sd.g[Intercept]"]
    assert float(cells(post)[1][1]) == pytest.approx(post["x:z"].mean, abs=post["x:z"].sd / 100)
    assert repr(post).startswith("Posterior of shifted ~ x:z + x + (1 | g): 24 rows, 4 levels of g\n")

    curve = bw.Model("decay = a * exp(-x / tau) + base", parameters=TAU).fit(TABLE, method="reml")
    assert names(curve) == ["a", "tau", "base", "scale"]
    assert names(curve.hyper) == ["tau", "scale"]


def test_a_kernel_is_named_in_the_heading_and_its_priors_go_below():
    kernel = bw.kernels.Matern32(AUTO, 1, columns="x") + bw.kernels.RBF(2, 0.1, columns="z", by="g")
    post = bw.Model("wave ~ 1", kernel=kernel).fit(TABLE, noise_sd=0.3, method="optimize")
    assert repr(post).startswith("Posterior of wave ~ 1 with kernel Matern32(x) + RBF(z, by=g): 24 rows\n")
    assert f"kernel.0.lengthscale ~ LogNormal({np.log(TABLE.x.std(ddof=0) / 2):.3g}, 1)" in prose(post)
    assert "Fixed: kernel.0.amplitude = 1; kernel.1.lengthscale = 2; kernel.1.amplitude = 0.1." in prose(post)
    assert "REML" not in repr(post)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"prior_precision": 0.1}, "Priors: Intercept ~ flat; x ~ Normal(0, precision=0.1)."),
        ({"prior_sd": {"x": 3}, "prior_mean": {"x": 1.2345}}, "x ~ Normal(1.2345, sd=3)."),
        ({"prior_sd": bw.HalfNormal(2)}, "x ~ Normal(0, sd=prior_sd); prior_sd ~ HalfNormal(2)."),
        ({"prior_cov": [[4, 1], [1, 4]]}, "Priors: coefficients ~ multivariate normal, from prior_cov."),
        ({"noise": bw.Noise(extra_sd=0.5)}, "Priors: flat. Fixed: extra_sd = 0.5."),
    ],
)
def test_the_priors_are_given_as_they_were_spelled(arguments, expected):
    assert expected in prose(bw.Model("y ~ x", **arguments).fit(FIVE, noise_sd=1))


def test_a_value_that_was_plugged_in_has_no_nan():
    post = bw.Model("y ~ x").fit(FIVE, method="reml")
    for thing in (post, post.hyper, post.hyper["scale"], post[["x", "scale"]]):
        name, value, remark = cells(thing)[-1]
        assert (name, value) == ("scale", f"{np.sqrt(4.3 / 3):.5g}") and remark.endswith("plugged in")
        assert "Student's t on 3 degrees of freedom" in repr(thing)
    assert "Optimised by REML" in repr(post) and "χ²" not in repr(post)


def test_a_moment_that_does_not_exist_is_told_without_a_warning():
    # Each coefficient is Student's t on 2 degrees of freedom, which has a mean but no sd.
    post = bw.Model("y ~ x", noise=bw.Noise(scale=bw.LogFlat())).fit({"x": [0, 1, 2, 3], "y": [1, 3, 2, 6]})
    _, mean, sd, lower, upper, remark = cells(post)[1]
    assert (mean, sd, remark) == ("1.40", "n/a", "heavy tails, median 1.40")
    assert [lower, upper] == [f"{end:.2f}" for end in stats.t.interval(0.95, 2, 1.4, np.sqrt(4.2 / 2 / 5))]
    assert "does not exist" in repr(post) and "does not exist" in repr(post.predict({"x": [1]}))


def test_a_prediction_shows_its_inputs_also_once_indexed():
    post = bw.Model("y ~ x + g").fit(TABLE, noise_sd=0.3)
    new = {"x": 1.7e9 + np.arange(100) / 4, "g": ["a", "b"] * 50}
    for answer in (post.predict(new), post.predict_observed(new, noise_sd=1), post.components(new)["x"]):
        rows = cells(answer)
        assert [row[:3] for row in rows[:2]] == [["0", "1700000000", "a"], ["1", "1700000000.25", "b"]]
        assert rows[5] == ["...", "(90 more)"] and len(rows) == 11
        assert float(rows[-1][3]) == pytest.approx(answer.mean[-1], abs=answer.sd[-1] / 100)
        assert cells(answer[10:][[2, 4]][1])[0][1:3] == ["1700000003.5", "a"]


def test_an_inversion_shows_each_reading_and_what_is_amiss():
    with pytest.warns(bw.FitWarning, match="no x within"):
        answer = bw.Model("y ~ x").fit(FIVE, noise_sd=1).invert([3.8, 99], bounds=(-10, 14), noise_sd=1)
    sound, unexplained = cells(answer)
    assert sound[:3] == ["0", "3.8", "2.000"]
    assert unexplained == ["1", "99", *["n/a"] * 4, "no x within the bounds explains the reading"]


def test_answers_carry_the_warnings_of_their_fit():
    with pytest.warns(bw.FitWarning, match="scatter more"):
        post = bw.Model("y ~ x").fit(FIVE, noise_sd=0.1)
    for answer in (post.coef, post["x"], post.coef.linear([1, 1]), post.derive("2 * x"), post.components()):
        assert prose(answer).count(post.warnings[0]) == 1


def test_a_long_term_is_cut_short_and_hides_no_other():
    rng = np.random.default_rng(0)
    table = {"g": np.repeat(np.arange(80), 3), "x": rng.normal(size=240), "y": rng.normal(size=240)}
    post = bw.Model("y ~ 0 + C(g) + x").fit(table, method="reml")
    levels = post.coef_names[:80]
    assert names(post) == [*levels[:5], "...", *levels[-5:], "x", "scale"]
    assert float(cells(post)[6][1]) == pytest.approx(post.coef.mean[75], abs=0.005)


def test_many_fits_are_cut_short_by_whole_levels():
    table = {"well": np.repeat(np.arange(40), 5), "x": FIVE["x"] * 40, "y": FIVE["y"] * 40}
    fits = bw.Model("y ~ x").fit_each(table, by="well", noise_sd=1, n_jobs=1)
    assert repr(fits).startswith("40 fits of y ~ x, by well\n")
    assert names(fits) == ["0", "x", "1", "x", "...", "38", "x", "39", "x"]
    assert cells(fits)[-1] == ["x", "1.500", "0.316", "0.880", "2.120"] and "(36 more fits)" in repr(fits)


def test_labels_stay_text_and_the_html_says_what_the_text_does():
    labels = ["<script>x</script>", "$5 & $6", "two\nlines", "\x1b[31mred"]
    table = TABLE.assign(g=labels * 6)
    post = bw.Model("shifted ~ x + (1 | g)").fit(table, noise_sd=0.3)
    fits = bw.Model("y ~ x").fit_each(table, by="g", n_jobs=1)
    for thing in (bw.Model("y ~ 0 + g + x").fit(table), post.effects, post.predict(table), fits):
        page = Page(thing)
        assert page.words == repr(thing).split()
        assert page.tags <= {"div", "p", "strong", "small", "br", "table", "thead", "tbody", "tr", "th", "td"}
        assert all(label in repr(thing) for label in (*labels[:2], r"two\nlines", r"\x1b[31mred"))
        assert "mathjax_ignore" in thing._repr_html_() and "color" not in thing._repr_html_()


def test_printing_does_not_raise_once_a_large_x_has_changed(monkeypatch):
    monkeypatch.setattr(records, "LARGE_BYTES", 0)
    X = TABLE[["x", "z"]].to_numpy().copy()
    with warnings.catch_warnings(action="ignore"):
        post = bw.Model(noise=bw.Noise(extra_sd=AUTO)).fit(X, TABLE.y, noise_sd=0.3)
    answer = post.predict(X)
    X += 1
    assert "X has changed" in prose(post) and "X has changed" in prose(answer)


@pytest.mark.parametrize(
    ("formula", "arguments"),
    [
        ("wave ~ 1", {"kernel": bw.kernels.Matern32(2, 1, columns="x")}),
        ("wave ~ 1", {"kernel": bw.kernels.RBF(2, 1, columns="x", by="g")}),
        ("shifted ~ x + (1 | g)", {"group_sd": 1}),
        ("decay = a[1 | g] * exp(-x / tau) + base", {"parameters": TAU, "group_sd": 1}),
    ],
)
def test_the_ends_of_a_long_table_are_those_of_the_whole(formula, arguments):
    with warnings.catch_warnings(action="ignore"):
        post = bw.Model(formula, **arguments).fit(TABLE, noise_sd=0.3, method="optimize")
    new = {"x": np.linspace(0, 12, 70), "g": ["a", "new", "c", "b", "d"] * 14}
    answer = post.predict_observed(new, noise_sd=np.linspace(0.1, 2, 70), new_levels=True)
    shown = {int(row[0]): list(map(float, row[-4:])) for row in cells(answer) if row[0] != "..."}
    whole = answer.to_frame().iloc[list(shown)]
    assert list(shown) == [0, 1, 2, 3, 4, 65, 66, 67, 68, 69]
    assert (np.abs(whole - np.array(list(shown.values()))).max(axis=1) <= whole["sd"] / 200).all()


def test_a_mean_keeps_its_digits_beside_an_sd_that_rests_on_a_far_tail():
    x, z, noise = np.random.default_rng(0).normal(size=(3, 20))
    post = bw.Model("y ~ x + z", prior_precision=bw.Auto()).fit({"x": x, "z": z, "y": 5 + 0.7 * x + noise})
    precision = post["prior_precision"]
    assert precision.sd > 100 * precision.mean
    printed = next(line for line in str(post).splitlines() if line.startswith("prior_precision")).split()[1]
    assert float(printed) == pytest.approx(precision.mean, rel=0.05)
