"""`s(x)` against mgcv, and against its definition written out in NumPy."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import simpson
from scipy.interpolate import CubicSpline

import bayes_wreg as bw

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 6, 60)
TABLE = pd.DataFrame({"x": X, "z": RNG.normal(size=60), "g": np.tile(list("abc"), 20), "code": np.tile([1, 2, 3], 20)})
TABLE["y"] = np.sin(X) + 0.5 * TABLE["z"] + (TABLE["g"] == "b") * X**2 / 9 + RNG.normal(0, 0.2, 60)
NEW = pd.DataFrame({"x": [-1, 0.5, 3, 5.5, 9], "z": 0.3, "g": list("abcab")})


class Definition:
    """The spline by its values at the knots, confined to those that sum to zero over x."""

    def __init__(self, x, k):
        self.knots = np.quantile(np.unique(x), np.linspace(0, 1, k))
        cardinal = CubicSpline(self.knots, np.eye(k), bc_type="natural")
        self.spline = CubicSpline(self.knots, np.linalg.svd(cardinal(x).sum(axis=0)[None])[2][1:].T, bc_type="natural")
        fine = np.interp(np.arange(2 * k - 1) / 2, np.arange(k), self.knots)
        curvature = self.spline(fine, 2)
        self.penalty = simpson(curvature[:, :, None] * curvature[:, None], x=fine, axis=0)

        # The prior variance of what a straight line leaves, at β = 1.
        line = np.linalg.qr(np.column_stack([np.ones(len(x)), x]))[0]
        bend = self.spline(x) - line @ (line.T @ self.spline(x))
        self.mean_square = np.trace(bend @ np.linalg.pinv(self.penalty, 1e-12, hermitian=True) @ bend.T) / len(x)

    def __call__(self, x):
        inside = np.clip(x, *self.knots[[0, -1]])
        return self.spline(inside) + (np.asarray(x) - inside)[:, None] * self.spline(inside, 1)


def posterior_by_definition(columns, precision, new_columns, sd):
    covariance = np.linalg.inv(columns.T @ columns / sd**2 + precision)
    mean = new_columns @ covariance @ columns.T @ TABLE["y"] / sd**2
    return mean, new_columns @ covariance @ new_columns.T, np.trace(covariance @ columns.T @ columns) / sd**2


@pytest.mark.parametrize("formula", ["y ~ z + s(x, k=8)", "y = a + b * z + s(x, k=8)"])
def test_a_fixed_size_gives_the_penalised_spline(formula):
    spline = Definition(X, 8)
    precision = np.pad(spline.penalty * spline.mean_square / 0.7**2, (2, 0))
    columns, new = (np.column_stack([np.ones(len(t)), t["z"], spline(t["x"].to_numpy())]) for t in (TABLE, NEW))
    mean, covariance, dof = posterior_by_definition(columns, precision, new, 0.5)

    post = bw.Model(formula, prior_sd={"s(x)": 0.7}).fit(TABLE, noise_sd=0.5)
    assert_allclose(post.predict(NEW).mean, mean, rtol=1e-8)
    assert_allclose(post.predict(NEW).cov, covariance, rtol=1e-8)
    assert len(post.summary()) == len(post.coef_names) == 2
    assert f"s(x, k=8) has {dof - 2:.1f} effective degrees of freedom, of 7" in str(post)


def test_each_level_has_its_own_curve():
    spline = Definition(X, 6)

    def columns(table):
        levels = table["g"].to_numpy()[:, None] == np.array(list("abc"))
        return np.hstack([levels, *(spline(table["x"].to_numpy()) * level[:, None] for level in levels.T)])

    precision = np.pad(np.kron(np.eye(3), spline.penalty * spline.mean_square / 0.5**2), (3, 0))
    mean, covariance, _ = posterior_by_definition(columns(TABLE), precision, columns(NEW), 0.6)
    for formula in ("y ~ g + s(x, k=6, by=g)", "y = a[g] + s(x, k=6, by=g)"):
        curve = bw.Model(formula, prior_sd={"s(x)": 0.5}).fit(TABLE, noise_sd=0.6).predict(NEW)
        assert_allclose(curve.mean, mean, rtol=1e-8)
        assert_allclose(curve.cov, covariance, atol=1e-9)

    learned = bw.Model("y ~ z + g + s(x, by=g)").fit(TABLE, method="reml").summary()
    assert list(learned.index[4:]) == [*(f"prior_sd.s(x, by=g)[{level}]" for level in "abc"), "scale"]


def test_an_integrated_size_agrees_with_a_grid():
    spline = Definition(X, 8)
    table = TABLE.assign(y=np.sin(X) + np.random.default_rng(1).normal(0, 0.5, 60))
    prior = bw.LogNormal(0, 1)
    post = bw.Model("y ~ s(x, k=8)", prior_sd={"s(x)": prior}).fit(table, noise_sd=0.5)

    columns, new = (np.column_stack([np.ones(len(t)), spline(t["x"].to_numpy())]) for t in (table, NEW))
    log_sizes = np.linspace(-6, 6, 601)
    precisions = np.pad(spline.penalty * spline.mean_square, (1, 0)) * np.exp(-2 * log_sizes)[:, None, None]
    normal = columns.T @ columns / 0.25 + precisions
    pull = columns.T @ table["y"].to_numpy() / 0.25
    w = np.linalg.solve(normal, pull)
    weights = np.exp((w @ pull - np.linalg.slogdet(normal)[1]) / 2 - 6 * log_sizes - log_sizes**2 / 2)
    weights /= weights.sum()
    assert_allclose(post.hyper["prior_sd.s(x)"].mean, weights @ np.exp(log_sizes), rtol=1e-4)
    assert_allclose(post.predict(NEW).mean, weights @ w @ new.T, rtol=1e-4)


@pytest.mark.parametrize("name", ["mcycle", "ovary"])
def test_reml_agrees_with_mgcv(shared, name):
    table = pd.read_csv(shared / "combined" / f"{name}.csv")
    fits = json.loads((shared / "combined" / f"{name}.json").read_text())["fits"]
    (expected,) = (fit for fit in fits if fit["kind"] == "smooth")
    post = bw.Model(expected["formula"]).fit(table, method="reml")
    rows = table.iloc[expected["rows"]]
    smooth = next(part for text, part in post.components(rows).items() if text.startswith("s("))

    assert_allclose(post.hyper["scale"].mean, expected["scale"], rtol=1e-3)
    assert_allclose(post.effective_dof, expected["effective_dof"], rtol=1e-3)
    assert_allclose([post.predict(rows).mean, post.predict(rows).sd], [expected["fitted"], expected["fitted_sd"]], 1e-3)
    assert_allclose([smooth.mean, smooth.sd], [expected["first_smooth"][key] for key in ("mean", "sd")], rtol=1e-3)


def test_beyond_its_knots_it_is_a_straight_line_with_a_band_that_widens():
    curve = bw.Model("y ~ z + s(x)").fit(TABLE).predict({"x": [7, 8, 9, 10], "z": 0})
    assert_allclose(np.diff(curve.mean, 2), 0, atol=1e-12)
    assert (np.diff(curve.sd) > 0).all()


@pytest.mark.parametrize(("shift", "unit"), [(2.4e6, 1.0), (0.0, 1e-9), (1.7e9, 86400.0)])
def test_the_origin_and_the_unit_of_x_do_not_matter(shift, unit):
    def curve(moved):
        post = bw.Model("y ~ z + s(x)").fit(TABLE.assign(x=moved(X)), method="reml")
        return post.predict(NEW.assign(x=moved(NEW["x"]))).interval()

    assert_allclose(curve(lambda x: shift + unit * x), curve(lambda x: x), rtol=1e-5)


def test_few_distinct_values_are_the_knots_and_s_may_name_a_column():
    table = TABLE.assign(s=np.round(X / 2))
    post = bw.Model("y ~ s(s)", prior_sd={"s(s)": 1e6}).fit(table, noise_sd=0.7)
    assert_allclose(post.predict({"s": [0, 1, 2, 3]}).mean, table.groupby("s")["y"].mean(), rtol=1e-8)
    assert bw.Model("y = s + s(x)").fit(TABLE).coef_names == ["s"]


def test_too_few_knots_are_warned_of():
    x = np.linspace(0, 30, 300)
    table = {"x": x, "y": np.sin(x) + np.random.default_rng(0).normal(0, 0.1, 300)}
    with pytest.warns(bw.FitWarning) as caught:
        bw.Model("y ~ s(x, k=14)").fit(table)
    assert any("14 knots may be too few" in str(each.message) and "k=28" in str(each.message) for each in caught)
    assert not bw.Model("y ~ s(x, k=56)").fit(table).warnings


@pytest.mark.parametrize(
    ("formula", "arguments", "message"),
    [
        ("y ~ s(x) + x", {}, "say the same twice"),
        ("y ~ s(log(x)) + log(x)", {}, "say the same twice"),
        ("y ~ g * x + s(x, by=g)", {}, "say the same twice"),
        ("y ~ g + s(x) + s(x, by=g)", {}, "say the same twice"),
        ("y ~ s(x, by=g)", {}, "not its own height. Add g as a term"),
        ("y ~ code + s(x, by=code)", {}, r"C\(code\)"),
        ("y ~ s(z > 0)", {}, "at least 3 distinct values of z > 0, and there are 2"),
        ("y ~ g + s(code, by=g)", {}, "fewer in 'a', 'b'"),
        ("y ~ s(x, k=2)", {}, "number of knots"),
        ("y ~ s(x, z)", {}, "not the arguments of s"),
        ("y ~ g:s(x)", {}, "term of its own"),
        ("y ~ (s(x) | g)", {}, "term of its own"),
        ("y = s(x)", {}, "mean at zero"),
        ("y ~ 0 + s(x)", {}, "mean at zero"),
        ("y = a * s(x)", {}, "can only be added"),
        ("y = a - s(x)", {}, "can only be added"),
        ("y = a + s(x - x0)", {"parameters": {"x0": bw.Uniform(0, 1)}}, "'x0' is an unknown"),
        ("y ~ z + s(x)", {"prior_sd": 5}, "must go by name"),
        ("y ~ s(x)", {"prior_sd": {"s(x)": [1, 2]}}, "one number or one prior"),
    ],
)
def test_what_cannot_be_meant_is_refused(formula, arguments, message):
    with pytest.raises(bw.InputError, match=message):
        bw.Model(formula, **arguments).fit(TABLE)


def test_an_unseen_level_summaries_and_a_noisy_input_are_refused():
    model = bw.Model("y ~ z + (1 | g) + s(x, by=g)", group_sd=1, prior_sd={"s(x)": 1})
    with pytest.raises(bw.InputError, match=r"'d' in row 0.*never saw"):
        model.fit(TABLE).predict({"x": [1], "z": 0, "g": "d"}, new_levels=True)
    with pytest.raises(bw.InputError, match="needs the rows"):
        model.summarize(TABLE)
    for formula in ("y ~ s(x)", "y = a + s(x)"):
        with pytest.raises(bw.InputError, match=r"s\(x\)"):
            bw.Model(formula).fit(TABLE, noise_sd=1, input_sd={"x": 0.1})


def test_beside_an_equation_it_is_the_formula_with_that_column():
    """With the parameter at its estimate, the equation is a formula."""
    table = TABLE.assign(y=np.sin(X) + 2 * np.exp(TABLE["z"] / 2) + np.random.default_rng(2).normal(0, 0.1, 60))
    model = bw.Model("y = a + b * exp(z * k) + s(x)", parameters={"k": bw.Uniform(0.1, 2)})
    post = model.fit(table, noise_sd=0.1, method="reml")
    size = float(post.hyper["prior_sd.s(x)"].mean)
    linear = bw.Model(f"y ~ exp(z * {float(post['k'].mean)!r}) + s(x)", prior_sd={"s(x)": size})
    assert_allclose(post.predict(NEW).mean, linear.fit(table, noise_sd=0.1).predict(NEW).mean, rtol=1e-5)

    integrated = model.fit(table, noise_sd=0.1)["k"]
    assert_allclose([integrated.mean, integrated.sd], [post["k"].mean, post["k"].sd], rtol=0.05)


def test_a_fit_is_saved_exported_and_updated(tmp_path):
    model = bw.Model("y ~ z + g + s(x, k=9, by=g)", prior_sd={"s(x)": 1})
    post = model.fit(TABLE)
    post.save(tmp_path / "fit.nc")
    assert_allclose(bw.load(tmp_path / "fit.nc").predict(NEW).interval(), post.predict(NEW).interval(), rtol=1e-12)
    assert post.to_datatree(draws=20, rng=0)["posterior"]["s(x, k=9, by=g)"].sizes["s(x k=9 by=g)_dim"] == 24
    assert (post.update(TABLE).predict(NEW).sd < post.predict(NEW).sd).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "arguments", "fit"),
    [
        ("y ~ z + g + s(x)", {"noise": bw.Noise(dof=4, scale=bw.Auto())}, {"below": TABLE["y"] < -0.9}),
        ("y = a + sin(z * k) + s(x)", {"parameters": {"k": bw.Uniform(0, 1.5)}}, {}),
    ],
)
def test_pymc_agrees(formula, arguments, fit):
    assert bw.Model(formula, **arguments).fit(TABLE, **fit, rng=0).check(rng=0).status == "pass"


def test_the_plot_moves_each_point_along_the_smooth():
    from matplotlib.figure import Figure

    post = bw.Model("y ~ z + s(x)", prior_sd={"s(x)": 0.7}).fit(TABLE, noise_sd=0.5)
    ax = bw.plots.fit(post, x="z", ax=Figure().subplots())
    expected = (
        TABLE["y"] + post.predict(TABLE.assign(x=np.quantile(X, 0.5, method="lower"))).mean - post.predict(TABLE).mean
    )
    (points,) = (line for line in ax.lines if np.array_equal(line.get_xdata(), TABLE["z"]))
    assert_allclose(points.get_ydata(), expected)


def test_drawn_coefficients_give_the_degrees_of_freedom_too():
    """So far from zero, relative noise is all but constant."""
    table = TABLE.assign(y=1000 + np.sin(X) + np.random.default_rng(3).normal(0, 0.2, 60))
    relative = bw.Model("y ~ s(x, k=12)", noise=bw.Noise(relative_sd=2e-4)).fit(table, rng=0)
    constant = bw.Model("y ~ s(x, k=12)").fit(table, noise_sd=0.2)
    dofs = [float(re.search(r"has (\S+) effective", str(post))[1]) for post in (relative, constant)]
    assert_allclose(*dofs, atol=0.4)


def test_the_bends_do_not_count_against_students_t():
    """22 rows less 20 columns would leave t on 2 degrees of freedom, and bands twice too wide."""
    post = bw.Model("y ~ s(x)", prior_sd={"s(x)": 0.7}).fit(TABLE[:22], method="optimize")
    known = bw.Model("y ~ s(x)", prior_sd={"s(x)": 0.7}).fit(TABLE[:22], noise_sd=float(post.hyper["scale"].mean))
    assert_allclose(post.predict(NEW).interval(), known.predict(NEW).interval())


@pytest.mark.filterwarnings("ignore::bayes_wreg.FitWarning")
def test_reml_finds_the_higher_mode_where_the_knots_crowd():
    """Over six decades, the fine bends at the low end are either noise, or signal under a vast size."""
    sizes = 10 ** np.arange(0, 9, 0.1)
    for seed in range(8):
        rng = np.random.default_rng(seed)
        decades = rng.uniform(0, 6, 100)
        y = np.sin(decades) + rng.normal(0, 0.07, 100)
        post = bw.Model("y ~ s(x)").fit({"x": 10**decades, "y": y}, method="reml")

        # The restricted likelihood with the scale profiled out, by the ratio of the size to the scale.
        columns = post._fit.problem.data.X
        ratios = np.r_[post.hyper["prior_sd.s(x)"].mean / post.hyper["scale"].mean, sizes]
        normal = columns.T @ columns + np.diag(np.arange(20) > 1) / ratios[:, None, None] ** 2
        chi2 = y @ y - np.linalg.solve(normal, columns.T @ y) @ columns.T @ y
        heights = -(98 * np.log(chi2) + np.linalg.slogdet(normal)[1]) / 2 - 18 * np.log(ratios)
        assert heights[0] > heights.max() - 1e-6


@pytest.mark.parametrize("formula", ["y ~ z + g + s(x, by=g)", "y = a[g] + b * z + s(x)"])
def test_an_update_far_beyond_the_knots_is_warned_of(formula):
    post = bw.Model(formula, prior_sd={"s(x)": 0.7}).fit(TABLE, noise_sd=0.9)
    row = TABLE[1:2].assign(y=2)
    assert not post.update(row.assign(x=6.1), noise_sd=0.9).warnings
    with pytest.warns(bw.FitWarning, match="keeps the knots of the first fit"):
        post.update(row.assign(x=8), noise_sd=0.9)


def test_no_prior_is_asked_for_on_the_line():
    post = bw.Model("y ~ s(x)", prior_sd={"Intercept": 9, "s(x)": 1}).fit(TABLE, noise_sd=1)
    with pytest.raises(bw.InputError, match=r"line of s\(x\). Compare fits with loo"):
        _ = post.log_evidence
    with pytest.raises(bw.InputError, match=r"line of s\(x\). Leave it out"):
        post.to_datatree(groups="prior")


def test_beside_a_parameter_by_level_it_is_the_equation_written_out():
    rng = np.random.default_rng(4)
    table = TABLE.assign(u=rng.uniform(0, 5, 60), in_b=1.0 * (TABLE["g"] == "b"))
    table["y"] = np.sin(X) + 3 * np.exp(-table["u"] / (1 + table["in_b"])) + rng.normal(0, 0.03, 60)
    prior = bw.LogUniform(0.1, 9)
    indexed = bw.Model("y = a + b * exp(-u / k[in_b]) + s(x)", parameters={"k": prior})
    written = bw.Model("y = a + b * exp(-u / (k + (m - k) * in_b)) + s(x)", parameters={"k": prior, "m": prior})
    means = [model.fit(table, noise_sd=0.03, method="reml").summary()["mean"] for model in (indexed, written)]
    assert_allclose(*means, rtol=1e-4)
