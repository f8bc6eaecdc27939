"""What an equation refuses, and what it warns of."""

import numpy as np
import pytest

import bayes_wreg as bw

TAU = {"tau": bw.LogUniform(0.1, 100)}
DECAY = "counts = base + a * exp(-t / tau)"


@pytest.mark.parametrize(
    ("equation", "arguments", "message"),
    [
        (DECAY, {}, r"not linear in 'tau'.*parameters=\{'tau': bw.Uniform"),
        ("counts = a * b * t + c", {}, "not linear in 'b',"),
        ("counts = a * exp(-T / tau)", {"parameters": TAU}, "did you mean the column 't'"),
        (DECAY, {"parameters": {"Tau": 1}}, "'Tau', which the equation does not use. Did you mean 'tau'"),
        (DECAY, {"parameters": TAU | {"t": 1}}, "'t', which is also a column"),
        (
            "counts = a * exp(-t / scale)",
            {"parameters": {"scale": TAU["tau"]}, "noise": bw.Noise(scale=bw.Auto())},
            "'scale', which is also a learned value",
        ),
        ("counts * tau = a * t", {"parameters": TAU}, "on the left"),
        ("counts = a * counts", {}, "both sides"),
        ("count = a * t", {}, "Did you mean 'counts'"),
        ("counts = t * sd", {}, "nothing to fit"),
        ("counts = a * t = b", {}, "cannot be read"),
        ("counts = 2 a", {}, "cannot be read"),
        ("counts = ", {}, "cannot be read"),
        ("1 = a * t", {}, "no name"),
        ("counts = a * t^2", {}, r"Write a power as \*\*"),
        ("counts = a * open(t)", {}, "calls only"),
        ("counts = a * t.__class__", {}, "cannot hold"),
        ("counts = a * bs(t, df=4)", {}, "several columns"),
        ("counts = a * center(t / tau)", {"parameters": TAU}, "takes columns, but the table has no 'tau'"),
        ("counts ~ exp(t)", {"parameters": TAU}, "is for an equation"),
        (None, {"parameters": TAU}, "is for an equation"),
        (DECAY, {"parameters": ["tau"]}, "must be a dict"),
        *((DECAY, {"parameters": {"tau": bad}}, "proper prior") for bad in (bw.Flat(), bw.Auto(), (0, 1), bw.Uniform)),
        (DECAY, {"parameters": {"tau": np.nan}}, "finite number"),
        (DECAY, {"parameters": TAU, "prior_sd": bw.Auto()}, "Auto.*equation"),
        (DECAY, {"parameters": TAU, "prior_sd": {"tau": 1}}, "not in the model"),
        ("counts = a * log(t - tau)", {"parameters": TAU}, r"NaN.* in row 0 .* whole range of 'tau'"),
        ("counts = a * log(-tau - k)", {"parameters": TAU | {"k": bw.Uniform(0, 1)}}, "whole range of 'tau', 'k'"),
        ("counts = a * log(t)", {}, "NaN or infinite in row 0"),
        ("counts = (a + b) * exp(-t / tau)", {"parameters": TAU}, "do not identify the coefficients 'a', 'b'"),
    ],
)
def test_a_bad_equation_is_refused(table, equation, arguments, message):
    with pytest.raises(bw.InputError, match=message):
        bw.Model(equation, **arguments).fit(table, noise_sd="sd")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bw.Uniform(1, 1), "upper must be above 1"),
        (lambda: bw.Uniform(0, np.inf), "finite"),
        (lambda: bw.LogUniform(0, 1), "lower must be above 0"),
        (lambda: bw.Noise(scale=bw.LogUniform(1, 2)), "a range is for the parameters of an equation"),
        (lambda: bw.Noise(scale_slope=bw.Uniform(-1, 1)), "a range is for"),
        (lambda: bw.kernels.RBF(bw.Uniform(1, 2), 1), "a range is for"),
        (lambda: bw.Model(prior_sd=bw.Uniform(1, 2)), "a range is for"),
    ],
)
def test_a_bad_range_is_refused(make, message):
    with pytest.raises(bw.InputError, match=message):
        make()


def test_what_cannot_work_is_refused_by_name(decay, table):
    for ask, message in [
        (lambda: decay().fit(table, noise_sd="sd", form="dual"), "does not apply to an equation"),
        (lambda: decay().summarize(table, noise_sd="sd"), "An equation with learned parameters .* needs the rows"),
        (lambda: decay().to_pymc(table, noise_sd="sd", marginalize=True), "marginalize=False"),
        (lambda: decay().fit(table, noise_sd="sd", method="optimize").check(), "linearised"),
        (lambda: decay(prior_sd=9.0).fit(table, noise_sd="sd", method="optimize").log_evidence, "were optimised"),
        (lambda: decay().fit({"t": [0, 1], "counts": [3, 2]}, noise_sd=1, method="optimize"), "no linearised error"),
        (lambda: decay(noise=bw.Noise(scale=bw.Auto())).fit(table | {"counts": np.exp(-table["t"])}), "perfectly"),
    ]:
        with pytest.raises(bw.InputError, match=message):
            ask()


def test_text_is_no_number(table):
    with pytest.raises(bw.InputError, match="Column 'lab' should hold numbers"):
        bw.Model("counts = a * lab").fit(table | {"lab": list("abcde") * 5}, noise_sd="sd")


@pytest.mark.parametrize(("name", "column"), [("Temp", "temp"), ("backgrund", "background"), ("T", "t")])
def test_a_coefficient_that_is_nearly_a_column_is_refused(table, name, column):
    with pytest.raises(bw.InputError, match=f"'{name}' is no column.*Did you mean the column '{column}'"):
        bw.Model(f"counts = {name} + a * t").fit(table | {column: table["t"]}, noise_sd="sd")


def test_the_first_sign_outside_brackets_and_quotes_decides():
    data = {"a=b": [1, 2, 4], "x": [0, 1, 2], "c~d": [3, 1, 2]}
    assert bw.Model("`a=b` ~ poly(x, degree=1)").fit(data, noise_sd=1).coef_names[0] == "Intercept"
    assert bw.Model("{x >= 1} ~ `a=b`").fit(data, noise_sd=1).coef_names[0] == "Intercept"
    assert bw.Model("`c~d` = q * ~(x == 1) + p").fit(data, noise_sd=1).coef_names == ["q", "p"]


@pytest.mark.parametrize("method", ["auto", "optimize"])
@pytest.mark.parametrize(("ends", "which"), [((0.1, 1.5), "upper bound of its range, 1.5"), ((3, 9), "lower bound")])
def test_a_posterior_that_presses_against_a_bound_warns(decay, table, method, ends, which):
    with pytest.warns(bw.FitWarning, match=f"'tau' presses against the {which}"):
        post = decay(parameters={"tau": bw.Uniform(*ends)}).fit(table, noise_sd="sd", method=method)
    assert min(abs(post.hyper["tau"].mean - end) for end in ends) < (0.05 if method == "auto" else 1e-9)


@pytest.mark.parametrize("method", ["auto", "optimize"])
def test_a_best_fit_beyond_float64_is_an_error(decay, table, method):
    with pytest.raises(bw.FitError, match=r"edge of where the equation can be computed.*exp\(-\(t - 2000\)"):
        decay().fit(table | {"t": table["t"] + 2000}, noise_sd="sd", method=method)


def test_a_range_too_ragged_to_search_is_an_error():
    x = np.random.default_rng(0).uniform(0, 1e4, 12)
    model = bw.Model("y = a * sin(k * x)", parameters={"k": bw.Uniform(0, 1e3)})
    with pytest.raises(bw.FitError, match=r"changes so quickly with 'k'.*Narrow the range: [\d.]+ to [\d.]+ would do"):
        model.fit({"x": x, "y": np.sin(3 * x)}, noise_sd=0.01, method="optimize")


def test_a_prediction_where_the_equation_is_undefined_names_the_rows(table):
    model = bw.Model("counts = base + a * (t + 1)**power", parameters={"power": bw.Uniform(-5, 0)})
    post = model.fit(table, noise_sd="sd")
    with pytest.raises(bw.InputError, match="NaN or infinite in part of the range"):
        post.invert(3.0, bounds=(-3, 5), noise_sd=0.1)
    with pytest.raises(bw.InputError, match="NaN or infinite in row 2") as error:
        post.predict({"t": [0, 1, -3]}).interval()
    assert error.value.rows == [2]


def test_missing_rows_are_dropped_and_later_tables_do_not_change_a_role(decay, table, post):
    gappy = {name: np.r_[np.nan if name == "t" else 1, column] for name, column in table.items()}
    assert decay().fit(gappy, noise_sd="sd", missing="drop").coef.mean == pytest.approx(post.coef.mean)
    assert post.predict({"t": [1.0], "a": [0], "tau": [9]}).mean == post.predict({"t": [1.0]}).mean


@pytest.mark.parametrize("name", ["scale", "extra_sd", "dof"])
def test_a_parameter_may_have_the_name_of_a_fixed_part_of_the_noise(name):
    table = {"t": [0, 1, 2, 3, 4], "y": [3.1, 1.8, 1.0, 0.7, 0.4]}
    noise = bw.Noise(dof=30) if name == "dof" else None
    named, plain = (
        bw.Model(f"y = a * exp(-t / {tau})", parameters={tau: bw.LogUniform(0.3, 30)}, noise=noise).fit(
            table, noise_sd=0.1, rng=0, draws=200
        )
        for tau in (name, "tau")
    )
    assert named.coef.sd == pytest.approx(plain.coef.sd)
    assert named.hyper[name].mean == pytest.approx(plain.hyper["tau"].mean)
