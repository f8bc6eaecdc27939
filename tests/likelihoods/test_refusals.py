"""What `input_sd`, `below` and `above` refuse, and how they say so."""

import numpy as np
import pandas as pd
import pytest

import bayes_wreg as bw

TABLE = pd.DataFrame(
    {"x": [1.0, 2, 3, 4, 5, 6], "z": [1, 0, 2, 5, 3, 3], "y": [1.0, 3, 2, 6, 7, 9], "g": list("aabbcc")}
)
FIRST = np.arange(6) == 0
ERRORS = {"input_sd": {"x": 0.1}}


def refusal(formula="y ~ x", model=None, table=TABLE, **arguments):
    with pytest.raises(bw.InputError) as caught:
        bw.Model(formula, **(model or {})).fit(table, **{"noise_sd": 1, **arguments})
    assert caught.value.cure
    return caught.value


@pytest.mark.parametrize(
    ("formula", "inside"),
    [
        ("y ~ log(x)", "log(x)"),
        ("y ~ x + I(x**2)", "I(x ** 2)"),
        ("y ~ x * z", "x:z"),
        ("y ~ C(x)", "C(x)"),
        ("y ~ x + offset(x)", "offset(x)"),
        ("I(y - x) ~ x", "I(y - x)"),
    ],
)
def test_an_input_with_errors_inside_a_transform(formula, inside):
    error = refusal(formula, **ERRORS)
    assert error.argument == "input_sd"
    assert inside.replace(" ", "") in str(error).replace(" ", "")


@pytest.mark.parametrize(
    ("input_sd", "words", "rows"),
    [
        (0.1, "must be a dict", []),
        ("x", "must be a dict", []),
        ({"X": 0.1}, "Did you mean 'x'", []),
        ({"y": 0.1}, "not an input", []),
        ({"g": 0.1}, "holds labels", []),
        ({"x": "x_err"}, "x_err", []),
        ({"x": [0.1, 0.2]}, "each of the 6 rows", []),
        ({"x": [0.1, -0.1, 0, 0, 0, 0]}, "negative", [1]),
        ({"x": [0.1, 0, np.inf, 0, 0, 0]}, "infinite", [2]),
        ({"x": [0.1, 0, 0, np.nan, 0, 0]}, "missing", [3]),
    ],
)
def test_bad_errors_in_x(input_sd, words, rows):
    error = refusal("y ~ x + g", input_sd=input_sd)
    assert (words in str(error), error.argument, error.rows) == (True, "input_sd", rows)


@pytest.mark.parametrize(
    ("below", "words", "rows"),
    [
        (True, "each of the 6 rows", []),
        ([0, 3], "each of the 6 rows", []),
        ([0, 0, 0.5, 0, 0, 0], "True or False", [2]),
        ([True, None, False, False, False, False], "missing", [1]),
        ("nothing", "nothing", []),
    ],
)
def test_bad_flags(below, words, rows):
    error = refusal(below=below)
    assert (words in str(error), error.argument, error.rows) == (True, "below", rows)


def test_a_row_both_below_and_above():
    assert refusal(below=[1, 0, 0, 1, 0, 0], above=[0, 1, 0, 1, 0, 0]).rows == [3]


def test_flags_in_another_order_than_the_table():
    with pytest.raises(bw.InputError, match="different pandas indexes"):
        bw.Model("y ~ x").fit(TABLE, noise_sd=1, below=pd.Series(FIRST)[::-1])


@pytest.mark.parametrize(
    ("formula", "sides", "names", "rows"),
    [
        ("y ~ x + g", {"below": TABLE["g"] == "c"}, "'g[T.c]'", [4, 5]),
        ("y ~ x + g", {"above": TABLE["g"] == "a"}, "'Intercept', 'g[T.b]', 'g[T.c]'", [0, 1]),
        ("y ~ 1", {"below": [True] * 6}, "'Intercept'", [0, 1, 2, 3, 4, 5]),
        ("y ~ x", {"below": TABLE["x"] < 3, "above": TABLE["x"] > 3}, "'Intercept', 'x'", [0, 1, 3, 4, 5]),
    ],
)
def test_limits_that_leave_a_flat_coefficient_unbounded(formula, sides, names, rows):
    error = refusal(formula, **sides)
    assert f"nothing bounds {names} but" in str(error)
    assert error.rows == rows


def test_limits_on_both_sides_do_bound_it():
    post = bw.Model("y ~ 1").fit({"y": [0, 10]}, noise_sd=0.1, above=[1, 0], below=[0, 1], rng=0, draws=500)
    np.testing.assert_allclose([post.coef.mean[0], post.coef.sd[0]], [5, 10 / np.sqrt(12)], rtol=0.1)


@pytest.mark.parametrize(("scale", "measured"), [(bw.Flat(), 3), (bw.LogFlat(), 2)])
def test_limits_do_not_count_towards_bounding_a_flat_scale(scale, measured):
    assert "improper" in str(refusal(model={"noise": bw.Noise(scale=scale)}, below=np.arange(6) >= measured))


@pytest.mark.parametrize("formula", ["I(1 / y) ~ x", "I(-log10(y)) ~ x"])
def test_a_response_that_turns_limits_over(formula):
    assert "falls as 'y' rises" in str(refusal(formula, below=FIRST))


def test_too_few_rows_for_a_flat_slope():
    assert "improper" in str(refusal(table=TABLE[:2], **ERRORS))


def test_an_input_with_errors_that_never_varies():
    assert "to vary" in str(refusal("y ~ 0 + x", table=TABLE.assign(x=2.0), **ERRORS))


@pytest.mark.parametrize("given", [ERRORS, {"below": FIRST}, {"above": FIRST}])
@pytest.mark.parametrize(
    ("formula", "model", "arguments", "words"),
    [
        ("y ~ x", {}, {"noise_sd": None, "noise_cov": np.eye(6) + 0.1}, "full matrix"),
        ("y ~ x", {}, {"method": "optimize"}, "optimize"),
        ("y ~ x", {"prior_sd": [1, 1]}, {"form": "dual"}, "primal"),
    ],
)
def test_pairings_that_are_refused_name_the_argument(given, formula, model, arguments, words):
    message = str(refusal(formula, model, **given, **arguments))
    assert words in message
    assert next(iter(given)) in message


def test_errors_in_x_take_no_groups_kernel_or_basis():
    assert "cannot be combined with input_sd" in str(refusal("y ~ x + (1 | g)", **ERRORS))
    assert "cannot be combined with input_sd" in str(
        refusal(model={"kernel": bw.kernels.RBF(1, 1, columns="z")}, **ERRORS)
    )
    assert "basis" in str(refusal(None, {"basis": bw.basis.Polynomial(2)}, TABLE["x"], y=TABLE["y"], **ERRORS))


@pytest.mark.parametrize("given", [ERRORS, {"below": FIRST}])
def test_summaries_take_neither(given):
    model = bw.Model("y ~ x")
    stats = model.summarize(TABLE, noise_sd=1)
    for call in (lambda: model.fit(stats, **given), lambda: model.fit(stats).update(TABLE, noise_sd=1, **given)):
        with pytest.raises(bw.InputError, match=f"{next(iter(given))} needs the rows"):
            call()
    with pytest.raises(bw.InputError, match="needs the rows"):
        model.fit(TABLE, noise_sd=1, **given, rng=0, draws=200).update(stats)


def test_dropping_limits_for_want_of_an_error_bar_warns():
    with pytest.raises(bw.InputError, match=r"limits in row 0.*bias"):
        bw.Model("y ~ x").fit(TABLE, noise_sd=np.where(FIRST, np.nan, 1), below=FIRST, missing="drop")
