"""The closed form against NUTS, and the check's power to tell a wrong answer from a right one."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter

import bayes_wreg as bw
from bayes_wreg._gaussian import dual

CREWS = bw.datasets.two_crews()
POLYNOMIAL = bw.basis.Polynomial(5)
COLUMNS = [
    "primal_mean",
    "dual_mean",
    "map",
    "mcmc_mean",
    "primal_sd",
    "dual_sd",
    "mcmc_sd",
    "z_mean",
    "z_sd",
    "r_hat",
    "ess_bulk",
]


def fit(case, form="auto", stiffness=1.0):
    if case == "tall diagonal":
        model = bw.Model(basis=POLYNOMIAL, prior_precision=0.1)
        return model.fit(CREWS["x"], CREWS["y"], noise_sd=CREWS["sd"], form=form)
    n, d = (12, 3) if "tall" in case else (4, 6)
    rng = np.random.default_rng(n)
    A, B = rng.normal(size=(n, n)), rng.normal(size=(d, d))
    G, H = A @ A.T / n + 0.3 * np.eye(n), B @ B.T / d + 0.3 * np.eye(d)
    G, H = (G, H) if "full" in case else (np.diag(G), np.diag(H))
    model = bw.Model(prior_precision=stiffness * H, prior_mean=np.arange(d) - 1.0)
    return model.fit(rng.normal(size=(n, d)), rng.normal(size=n), noise_precision=G, form=form)


@cache
def sampled(case):
    return fit(case).check(rng=0)


def trace_of(w, diverging=None, **others):
    variables = {"w": (("chain", "draw", "coef"), w)} | {name: (("chain", "draw"), v) for name, v in others.items()}
    groups = {"posterior": xr.Dataset(variables)}
    if diverging is not None:
        groups["sample_stats"] = xr.Dataset({"diverging": (("chain", "draw"), diverging)})
    return xr.DataTree.from_dict(groups)


def exact_draws(post):
    return post.coef.sample(4000, rng=0).reshape(4, 1000, -1)


def assert_status(check, status, reason=""):
    assert check.status == status, check
    assert reason in " ".join(str(check).split())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["tall diagonal", "tall full", "wide diagonal", "wide full"])
def test_analytic_moments_equal_sampled_ones(case):
    check = sampled(case)
    assert_status(check, "pass")
    table = check.table
    assert list(table) == COLUMNS
    assert table.notna().all(axis=None)
    for form in ("primal", "dual"):
        post = fit(case, form)
        assert list(table.index) == post.coef_names
        np.testing.assert_allclose(table[f"{form}_mean"], post.coef.mean, rtol=1e-12)
        np.testing.assert_allclose(table["mcmc_sd"], post.coef.sd, rtol=0.1)
        assert np.abs((table["map"] - post.coef.mean) / post.coef.sd).max() < 1e-6
    bw.testing.assert_matches_samples(fit(case, "dual" if "tall" in case else "primal"), check.trace)


@pytest.mark.slow
def test_fails_for_ignored_weights():
    post = bw.Model(basis=POLYNOMIAL, prior_precision=0.1).fit(CREWS["x"], CREWS["y"], noise_sd=1.0)
    with pytest.raises(AssertionError, match=r"(?s)Check: fail.*mcmc_mean.*draws' mean differs"):
        bw.testing.assert_matches_samples(post, sampled("tall diagonal").trace)


@pytest.mark.slow
def test_fails_for_a_tenfold_prior_precision():
    assert_status(fit("wide diagonal", stiffness=10).check(trace=sampled("wide diagonal").trace), "fail")


@pytest.mark.parametrize("factor", [0.85, 1.15])
def test_fails_for_sds_that_are_off(factor):
    w = sampled("tall diagonal").trace["posterior"]["w"].values
    centre = w.mean(axis=(0, 1))
    assert_status(fit("tall diagonal").check(trace=trace_of(centre + factor * (w - centre))), "fail", "sd differs")


def test_fails_for_shuffled_correlations():
    w = np.random.default_rng(0).permuted(sampled("tall diagonal").trace["posterior"]["w"].values, axis=1)
    check = fit("tall diagonal").check(trace=trace_of(w))
    assert_status(check, "fail", "correlation differs")
    assert "mean differs" not in str(check)


@pytest.mark.parametrize("fault", ["R-hat", "ESS", "diverged", "stuck"])
def test_poor_chains_are_inconclusive(fault):
    post = fit("tall full")
    w, diverging = exact_draws(post), np.zeros((4, 1000), bool)
    if fault == "R-hat":
        w[0] += post.coef.sd
    elif fault == "ESS":
        w = post.coef.mean + lfilter([np.sqrt(1 - 0.95**2)], [1, -0.95], w - post.coef.mean, axis=1)
    elif fault == "stuck":
        w[:] = post.coef.mean
    diverging[2, 7] = fault == "diverged"
    with pytest.raises(AssertionError, match=f"(?s)inconclusive.*{fault.replace('stuck', 'R-hat')}"):
        bw.testing.assert_matches_samples(post, trace_of(w, diverging))


def test_a_wrong_dual_fails_even_with_poor_chains(monkeypatch):
    post = fit("tall full", "primal")
    right = dual.Dual.variance
    monkeypatch.setattr(dual.Dual, "variance", lambda self, query: 1.01 * right(self, query))
    assert_status(post.check(trace=trace_of(exact_draws(post)[:, :50])), "fail", "dual_sd differs")


def test_a_wrong_solver_fails_against_the_map(monkeypatch):
    post = fit("tall full", "dual")
    right = dual.Dual.mean
    monkeypatch.setattr(dual.Dual, "mean", lambda self, query: right(self, query) + 0.002)
    assert_status(fit("tall full", "dual").check(trace=trace_of(exact_draws(post))), "fail", "map differs")


def test_flat_prior_in_odd_units_with_one_chain_and_marked_up_names():
    t = 1.7e9 + 1e4 * np.arange(8.0)
    X = pd.DataFrame({"<b>one</b>": 1.0, "t": t})
    post = bw.Model().fit(X, 1e-9 * np.sin(t), noise_sd=1e-9)
    trace = trace_of(exact_draws(post).reshape(1, 4000, 2)[..., ::-1])
    trace["posterior"] = trace["posterior"].to_dataset().assign_coords(coef=post.coef_names[::-1])
    check = post.check(trace=trace)
    assert check.status == "pass"
    assert check.table["dual_mean"].notna().all()
    assert check.table["map"].notna().all()
    assert "<b>one" not in check._repr_html_()
    assert "&lt;b&gt;one" in check._repr_html_()


def test_a_slow_dual_is_left_out():
    rng = np.random.default_rng(0)
    post = bw.Model(prior_sd=1).fit(rng.normal(size=(5000, 2)), rng.normal(size=5000), noise_sd=1)
    assert_status(post.check(trace=trace_of(exact_draws(post))), "pass", "too slow")


def test_bad_traces_and_fits_are_refused():
    post = fit("tall full")
    w = exact_draws(post)
    for trace, message in [
        (trace_of(w[..., :2]), "has 3 entries"),
        (trace_of(w[:, :3]), "too few"),
        (trace_of(w * np.nan), "NaN"),
        (xr.DataTree.from_dict({"posterior": xr.Dataset({"b": (("chain", "draw"), w[..., 0])})}), "no variable 'w'"),
    ]:
        with pytest.raises(bw.InputError, match=message):
            post.check(trace=trace)
    with pytest.raises(bw.InputError, match="needs the rows"):
        bw.Model().fit(bw.Model().summarize([1, 2], [1, 2], noise_sd=1)).check()


@pytest.mark.slow
def test_two_crews_with_prior_and_noise_learned():
    model = bw.Model(basis=POLYNOMIAL, prior_precision=bw.Auto(), noise=bw.Noise(scale=bw.Auto()))
    check = model.fit(CREWS["x"], CREWS["y"], noise_group=CREWS["crew"], rng=0).check(rng=0)
    assert_status(check, "pass")
    assert list(check.table.index[-3:]) == ["prior_precision", "scale[apprentice]", "scale[expert]"]
    assert check.table.notna().all(axis=None)
    assert "confirms the MAP." in str(check)


@pytest.mark.slow
def test_ridge_whose_data_neither_need_nor_rule_out_its_slopes():
    """The prior sd may be far below or far above the slopes' standard errors, so each textbook form has a funnel."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(48, 2)), columns=["x", "z"])
    table["y"] = 1 + 0.3 * table.x + rng.normal(0, 0.6, 48)
    check = bw.Model("y ~ x + z", prior_sd=bw.Auto()).fit(table).check(rng=0)
    assert_status(check, "pass", "confirms the MAP.")
    assert "w_raw" in check.trace["posterior"]


@pytest.mark.slow
def test_bcg_with_extra_scatter():
    post = bw.Model("y ~ ablat", noise=bw.Noise(extra_sd=bw.Auto())).fit(bw.datasets.bcg(), noise_sd="sd")
    check = post.check(rng=0)
    assert_status(check, "pass")
    draws = check.trace["posterior"]
    wrong = trace_of(draws["w"].values, extra_sd=1.15 * draws["extra_sd"].values)
    assert_status(post.check(trace=wrong, rng=0), "fail", "'extra_sd'")


@pytest.mark.slow
def test_random_effect_near_zero(shared):
    schools = pd.read_csv(shared / "references/eight_schools.csv").assign(school=list("ABCDEFGH"))
    model = bw.Model("y ~ school", prior_sd={"school": bw.HalfNormal(10)})
    assert_status(model.fit(schools, noise_sd="sd").check(rng=0), "pass")


@pytest.mark.slow
@pytest.mark.parametrize("y", [[1.0, -0.5, 0.2, 0.1], [5.0, -4.0, 0.2, 3.0]])
def test_optimised_values_are_held_fixed_also_at_zero(y):
    post = bw.Model(prior_sd=bw.Flat()).fit(np.eye(4), y, noise_sd=2.0, method="optimize")
    variance = max(np.mean(np.square(y)) - 4, 0)
    share = variance / (variance + 4)
    check = post.check(trace=trace_of(exact_draws(post)) if variance else None, rng=0)
    assert_status(check, "pass", "held fixed")
    np.testing.assert_allclose(check.table["map"], share * np.array(y), atol=1e-5)


def test_moments_that_do_not_exist():
    y = np.array([1.0, 2.0, 4.0])
    post = bw.Model(noise=bw.Noise(scale=bw.LogFlat())).fit(np.ones(3), y)
    rng = np.random.default_rng(0)
    scale = np.sqrt(3 * y.var() / rng.chisquare(2, (4, 1000)))
    error = rng.normal(0, scale / np.sqrt(3))[..., None]
    check = post.check(trace=trace_of(y.mean() + error, scale=scale), rng=0)
    assert_status(check, "pass", "Heavy tails")
    assert check.table["primal_sd"].isna().all()
    assert_status(post.check(trace=trace_of(y.mean() + 1.3 * error, scale=scale), rng=0), "fail")


@pytest.mark.slow
def test_student_t_agrees_with_pymc(shared):
    points = pd.read_csv(shared / "references/hogg2010.csv")
    model = bw.Model("y ~ x", noise=bw.Noise(dof=4))
    assert model.to_pymc(points, noise_sd="sd")["y"].owner.op.name == "t"
    assert_status(model.fit(points, noise_sd="sd", rng=0).check(rng=0), "pass")


@pytest.mark.slow
def test_kernel_with_a_linear_part_and_repeated_inputs():
    rng = np.random.default_rng(0)
    x, sd = np.repeat(np.linspace(0, 5, 8), 2), rng.uniform(0.1, 0.5, 16)
    model = bw.Model(basis=bw.basis.Polynomial(1), kernel=bw.kernels.RBF(2.0))
    check = model.fit(x, 3 + np.sin(x) + rng.normal(0, sd), noise_sd=sd).check(rng=0)
    assert_status(check, "pass", "primal form is left out")
    assert list(check.table.index[1:3]) == ["x", "f[0]"]
    assert check.table["map"].notna().all()
