"""Variance parameters that the rows cannot tell apart."""

import itertools
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse

import bayes_wreg as bw
from bayes_wreg._data.noise import noise_arguments
from bayes_wreg._data.observe import observe
from bayes_wreg._terms import identification

FLAT = bw.Noise(scale=bw.Flat())


def subjects(n_subjects, n_each):
    rng = np.random.default_rng(0)
    subject = np.repeat(range(n_subjects), n_each)
    t = np.tile(np.arange(n_each, dtype=float), n_subjects)
    effects = rng.normal(0, 2, (n_subjects, 2))[subject]
    y = effects[:, 0] + effects[:, 1] * t + rng.normal(size=len(t))
    kind = np.array(["a", "b"])[subject % 2]
    return pd.DataFrame({"id": subject, "t": t, "kind": kind, "y": y, "sd": rng.uniform(0.5, 2, len(t))})


def reml(formula, rows, noise=FLAT, **stated):
    return bw.Model(formula, noise=noise, group_sd=bw.Flat()).fit(rows, method="optimize", **stated)


def unidentified(formula, rows, noise=FLAT, **stated):
    """The test alone, under flat coefficients and with every sd learned."""
    model = bw.Model(formula, noise=noise)
    names = ("noise_sd", "noise_var", "noise_precision", "noise_cov", "noise_group", "noise_covariates")
    data = observe(model._source(rows, None), noise, noise_arguments(*map(stated.get, names)), "raise")
    sds = [[bw.Flat()] * len(grouping.names) for grouping in data.groupings]
    return identification.unidentified_variances(data, np.ones(data.X.shape[1], bool), noise, sds)


@pytest.mark.parametrize("times", [(0, 1), (1, 0), (2019, 2020)])
def test_two_rows_a_subject_cannot_tell_the_noise_from_the_effects(times):
    rows = subjects(20, 2).assign(t=np.tile(times, 20))
    culprits = "'scale', 'group_sd.id[Intercept]', 'group_sd.id[t]', 'group_corr.id' apart"
    with pytest.raises(bw.InputError, match=re.escape(culprits)):
        reml("y ~ t + (t | id)", rows)

    # With the noise stated, the slopes' variance is that of the differences, less the noise's share.
    cured = reml("y ~ t + (t | id)", rows, bw.Noise(), noise_sd=0.5)
    differences = np.diff(rows["y"].to_numpy().reshape(20, 2))
    assert cured.hyper["group_sd.id"].mean[1] ** 2 == pytest.approx(differences.var(ddof=1) - 2 * 0.5**2, rel=1e-5)


def test_a_category_that_is_constant_in_each_level():
    rows = subjects(20, 3)
    with pytest.raises(bw.InputError, match=r"cannot tell 'group_sd.id\[Intercept\]'.*'group_corr.id' apart"):
        reml("y ~ kind + (kind | id)", rows)
    with pytest.raises(bw.InputError, match=r"'group_corr.id'"):
        reml("y ~ kind + (0 + kind | id)", rows)

    cured = reml("y ~ kind + (1 | id)", rows)
    assert cured.hyper["scale"].mean ** 2 == pytest.approx(rows.groupby("id")["y"].var().mean(), rel=1e-5)


@pytest.mark.parametrize(("formula", "n_each"), [("y ~ t + (t | id)", 2), ("y ~ kind + (kind | id)", 3)])
def test_under_integration_it_is_one_warning(formula, n_each):
    with pytest.warns(bw.FitWarning, match="Little but their priors") as caught:
        bw.Model(formula, noise=bw.Noise(scale=bw.Auto())).fit(subjects(12, n_each), rng=0)
    assert len(caught) == 1


def test_one_row_a_study():
    rows = subjects(30, 1)
    assert unidentified("y ~ (1 | id)", rows, noise_sd="sd") == []
    assert unidentified("y ~ (1 | id)", rows, noise_sd=2) == ["scale", "group_sd.id[Intercept]"]
    both = bw.Noise(scale=bw.Flat(), extra_sd=bw.Flat())
    assert unidentified("y ~ (1 | id)", rows, both, noise_sd="sd") == ["extra_sd", "group_sd.id[Intercept]"]


def test_the_structure_of_the_noise_counts():
    rows = subjects(20, 2)
    shared_error = sparse.kron(sparse.eye_array(20), [[1, 0.5], [0.5, 1]])
    both = bw.Noise(scale=bw.Flat(), extra_sd=bw.Flat())
    assert unidentified("y ~ (1 | id)", rows, noise_cov=shared_error) == []
    assert len(unidentified("y ~ (1 | id)", rows, both, noise_cov=shared_error)) == 3

    assert unidentified("y ~ t + (1 | id)", rows, noise_group="t") == []
    assert unidentified("y ~ t + (t || id)", rows, noise_group="t") == ["scale[1.0]", "group_sd.id[t]"]
    sloped = bw.Noise(scale=bw.Flat(), scale_slope=bw.Flat())
    assert unidentified("y ~ t + (1 | id)", rows, sloped, noise_covariates="t") == []
    assert "scale_slope[t]" in unidentified("y ~ t + (t || id)", rows, sloped, noise_covariates="t")

    one_useless_row = rows["sd"].mask(rows.index == 0, 1e9)
    assert unidentified("y ~ t + (1 | id)", rows, sloped, noise_covariates="t", noise_sd=one_useless_row) == []


def test_random_small_designs_against_the_rank_of_the_dense_matrices():
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(60):
        n = rng.integers(5, 12)
        a, b, t = (rng.permutation(np.arange(n) % rng.integers(2, most)) for most in (n + 1, n + 1, 4))
        X = np.c_[np.ones(n), t]
        same_a = np.equal.outer(a, a)
        patterns = [np.eye(n), same_a, same_a * np.add.outer(t, t), same_a * np.outer(t, t), np.equal.outer(b, b)]
        contrasts = linalg.null_space(X.T)
        rank = np.linalg.matrix_rank([(contrasts.T @ V @ contrasts).ravel() for V in patterns], tol=1e-9)

        names = unidentified("y ~ t + (t | a) + (1 | b)", {"a": a, "b": b, "t": t, "y": rng.normal(size=n)})
        assert bool(names) == (rank < 5)
        verdicts.append(bool(names))
    assert 10 < sum(verdicts) < 50


def test_many_rows_are_settled_by_a_few_unless_those_fail(monkeypatch):
    sizes = []
    test = identification._dependent_names
    monkeypatch.setattr(
        identification, "_dependent_names", lambda data, *rest: sizes.append(data.n_rows) or test(data, *rest)
    )

    assert unidentified("y ~ t + (t | id)", subjects(10_000, 3)) == []
    assert max(sizes) <= 1000

    pairs = subjects(10_000, 2)
    assert "scale" in unidentified("y ~ t + (t | id)", pairs)
    one_third_visit = pd.concat([pairs, pairs[3:4].assign(t=2.0)], ignore_index=True)
    assert unidentified("y ~ t + (t | id)", one_third_visit) == []


@pytest.mark.parametrize(
    ("terms", "shift"),
    list(
        itertools.product(
            ["(t | id)", "(t || id)", "(1 | kind/id)", "(1 | id) + (1 | t)", "C(id) + (0 + t | id)"], [0, 2e5]
        )
    ),
)
def test_sound_unbalanced_designs_pass(terms, shift):
    rows = subjects(12, 4)
    rows = rows[rows["t"] <= rows["id"] % 4]
    assert_allclose(sorted(set(rows.groupby("id").size())), [1, 2, 3, 4])
    assert unidentified(f"y ~ t + {terms}", rows.assign(t=rows["t"] + shift)) == []
