"""Digits reached on published cases, and on other designs of the same kinds against mpmath."""

import json

import numpy as np
import pytest

import bayes_wreg as bw
from tests.oracle import digits, exact, random_covariance, score

pytestmark = pytest.mark.filterwarnings("ignore:The scalar prior overrules")


@pytest.mark.parametrize("form", ["primal", "dual"])
def test_numerical_cases(shared, form):
    files = sorted((shared / "numerics").glob("*.json"))
    assert len(files) == 13
    for file in files:
        case = json.loads(file.read_text())
        if (wanted := case["min_digits"][form]) is None:
            continue
        model = bw.Model(prior_precision=case["prior_precision"], prior_mean=case["prior_mean"])
        post = model.fit(case["X"], case["y"], noise_precision=case["noise_precision"], form=form)
        reached = score(post, case["expected"])
        for quantity, least in wanted.items():
            assert least is None or reached[quantity] >= least, (file.name, reached)


def test_nist(shared):
    sets = json.loads((shared / "nist" / "nist.json").read_text())
    assert len(sets) == 11
    for case in sets:
        certified = case["certified"]
        coef = bw.Model().fit(case["X"], case["y"], noise_sd=certified["residual_sd"] or 1).coef
        for name, got in (("coef", coef.mean), ("sd", coef.sd)):
            if (least := case["min_digits"][name]) is not None:
                assert digits(got, certified[name], np.abs(certified[name])) >= least, (case["name"], name)


KINDS = [
    "easy",
    "collinear",
    "far_prior",
    "full",
    "offset",
    "leverage",
    "units",
    "polynomial",
    "single",
    "stiff",
    "strong",
    "timestamps",
    "weak",
    "wide",
]


def hard_case(kind, rng):
    """X, y, G, H and m₀ for a random problem of one kind."""
    n, d = int(rng.integers(12, 25)), int(rng.integers(3, 7))
    n, d = {"single": (1, d), "wide": (d + 2, n), "polynomial": (n + 5, d + 5)}.get(kind, (n, d))
    X, w, g = rng.normal(size=(n, d)), rng.normal(size=d), 10 ** rng.uniform(-1, 1, n)
    h, m0 = 10 ** rng.uniform(-2, 0), np.zeros(d)
    if kind == "collinear":
        X[:, 1], h = X[:, 0] + 10 ** rng.uniform(-10, -5) * rng.normal(size=n), 10 ** rng.uniform(-14, -8)
    elif kind == "far_prior":
        m0, h = 10 ** rng.uniform(4, 9) * rng.normal(size=d), 10 ** rng.uniform(-10, 0)
    elif kind == "offset":
        X[:, 0], w[0], g, h = 1, 10 ** rng.uniform(7, 12), 1e4 * g, 0.0
    elif kind == "leverage":
        X[0], h = X[0] * 10 ** rng.uniform(3, 9), 0.0
    elif kind == "units":
        units = 10 ** rng.uniform(-12, 12, d)
        X, w, h = X * units, w / units, h * units**2
    elif kind == "polynomial":
        X, w, h = rng.uniform(3, 9, (n, 1)) ** np.arange(d), w / 6.0 ** np.arange(d), 0.0
    elif kind == "stiff":
        g[: d - 1] = 10 ** rng.uniform(8, 20, d - 1)
    elif kind == "strong":
        h = 10 ** rng.uniform(8, 16)
    elif kind == "timestamps":
        X[:, 0], X[:, 1], w[1], h = 1, 1.7e9 + rng.uniform(0, 10 ** rng.uniform(2, 6), n), 1e-4, 1e-12
    elif kind == "weak":
        h = 10 ** rng.uniform(-20, -10)
    elif kind == "wide":
        X[0, 1:], g = 0, g * 10 ** rng.uniform(8, 18)
    y = X @ w + rng.normal(size=n) / np.sqrt(g)
    if kind == "full":
        g, h, m0 = random_covariance(rng, n), random_covariance(rng, d), rng.normal(size=d)
    return X, y, g, h, m0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kind", "first_is_flat"), [(kind, False) for kind in KINDS] + [(kind, True) for kind in KINDS if kind != "single"]
)
def test_other_designs_against_mpmath(kind, first_is_flat, seed):
    X, y, g, h, m0 = hard_case(kind, np.random.default_rng([seed, KINDS.index(kind)]))
    if first_is_flat:
        is_proper = np.arange(X.shape[1]) > 0
        h = h * np.outer(is_proper, is_proper) if np.ndim(h) == 2 else h * is_proper
    expected = exact(X, y, g, h, m0, at=X[:5])
    for form in ("primal", "dual"):
        post = bw.Model(prior_precision=h, prior_mean=m0).fit(X, y, noise_precision=g, form=form)
        reached = score(post, expected)
        curve, sd = post.predict(X[:5]), expected["curve_sd"]
        reached["curve"] = digits(curve.mean, expected["curve"], np.maximum(np.abs(expected["curve"]), sd))
        reached["curve_sd"] = digits(curve.sd, sd, sd)
        reached["leverage"] = digits(post.leverage, expected["leverage"], np.abs(expected["leverage"]).max())
        reached["dual_coef"] = digits(post.dual_coef, expected["dual_coef"], np.abs(expected["dual_coef"]).max())
        assert min(reached.values()) >= 11, (form, reached)


@pytest.mark.parametrize("power", [20, 30, 35, 40, 43, 46, 50, 60, 80])
@pytest.mark.parametrize("form", ["primal", "dual"])
def test_past_float64_is_never_silent(power, form):
    rng = np.random.default_rng(power)
    X, y = rng.normal(size=(8, 3)), rng.normal(size=8)
    X[:, 2] = X[:, 1]
    try:
        coef = bw.Model(prior_precision=10.0**-power).fit(X, y, noise_sd=1, form=form).coef
    except (bw.InputError, bw.FitError) as error:
        assert power > 35
        assert "nearly dependent" in str(error)
        assert form == "dual" or "'x1', 'x2'" in str(error)
    else:
        expected = exact(X, y, 1.0, 10.0**-power)
        sd = np.sqrt(np.diag(expected["covariance"]))
        assert digits(coef.mean, expected["mean"], np.maximum(np.abs(expected["mean"]), 1e-3 * sd)) >= 6
        assert digits(coef.sd, sd, sd) >= 6


def test_leave_one_out_past_float64_is_nan():
    rng = np.random.default_rng(0)
    post = bw.Model(prior_precision=1e-56).fit(rng.normal(size=(5, 5)), rng.normal(size=5), noise_sd=1, form="primal")
    with pytest.warns(bw.FitWarning, match="unreliable for row"):
        assert np.isnan(post.loo().elpd)


def test_a_nearly_singular_noise_matrix_gives_three_digits_or_an_error():
    def slope(gap):
        return bw.Model().fit([1.0, 2.0], [1.0, 2.0], noise_cov=np.array([[1, 1 - gap], [1 - gap, 1]])).coef

    gap = 2.0**-41
    assert slope(gap).sd == pytest.approx(np.sqrt(gap * (2 - gap) / (1 + 4 * gap)), rel=1e-3)
    with pytest.raises(bw.FitError, match="noise matrix"):
        slope(1e-14)


def test_many_blocks_of_a_hard_problem():
    """Repeating rows k times multiplies their precision by k, so a small oracle serves a large fit."""
    X, y, g, _, _ = hard_case("polynomial", np.random.default_rng(1))
    expected, repeats = exact(X, y, 1024 * g, 0.0), 1024
    coef = bw.Model().fit(np.tile(X, (repeats, 1)), np.tile(y, repeats), noise_precision=np.tile(g, repeats)).coef
    np.testing.assert_allclose(coef.mean, expected["mean"], rtol=1e-11)
    np.testing.assert_allclose(coef.sd, np.sqrt(np.diag(expected["covariance"])), rtol=1e-11)
