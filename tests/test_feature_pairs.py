"""Walk docs/reference/features.md: each pair of features gives an oracle's numbers, or is listed as refused."""

import re
import warnings
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special, stats

import bayes_wreg as bw
from tests.outcomes import distort, recorded_warnings, warning_kind
from tests.pair_oracle import Oracle, Regression, linearised_equation

RNG = np.random.default_rng(0)
N = 20
TABLE = pd.DataFrame({"x": np.linspace(0.5, 3, N), "sd": RNG.uniform(0.3, 0.5, N), "group": ["a", "b"] * (N // 2)})
TABLE["y"] = TABLE["x"] + 1.2 * TABLE["sd"] * RNG.normal(size=N)
PRIOR = bw.LogNormal(-0.5, 0.5)
FUNCTIONS = {"half": lambda x: x / 2}

# What each feature adds to the arguments of Model, Noise and fit.
FEATURES = {
    "formula": ({"formula": "y ~ 0 + x"}, {}, {}),
    "basis": ({"basis": bw.basis.Polynomial(1)}, {}, {}),
    "kernel": ({"kernel": bw.kernels.RBF(1, 0.3, columns="x")}, {}, {}),
    "full prior": ({"prior_cov": None}, {}, {}),
    "learned prior": ({"prior_precision": PRIOR}, {}, {}),
    "full noise": ({}, {}, {"noise_sd": None, "noise_cov": np.diag(TABLE["sd"] ** 2) + 0.01}),
    "learned scale": ({}, {"scale": PRIOR}, {}),
    "extra scatter": ({}, {"extra_sd": PRIOR}, {}),
    "noise groups": ({}, {"scale": PRIOR}, {"noise_group": TABLE["group"]}),
    "covariates": ({}, {"scale_slope": bw.Normal(0, 0.2)}, {"noise_covariates": TABLE["x"]}),
    "Student-t": ({}, {"dof": 8}, {}),
    "optimize": ({}, {"scale": PRIOR}, {"method": "optimize"}),
    "dual form": ({}, {}, {"form": "dual"}),
    "summaries": ({}, {}, {}),
    "sparse noise": ({}, {}, {"noise_sd": None, "noise_cov": sparse.kron(np.eye(N // 2), [[0.2, 0.05], [0.05, 0.2]])}),
    "group terms": ({"formula": "y ~ 0 + x + (1 | group)", "group_sd": 0.3}, {}, {}),
    "equation": ({"formula": "y = a * (x - x0)", "parameters": {"x0": bw.Uniform(-4, 4)}}, {}, {}),
    "errors in x": ({}, {}, {"input_sd": {"x": 0.1}}),
    "limits": ({}, {}, {"below": np.arange(N) < 2}),
    "relative noise": ({}, {"relative_sd": 0.15}, {}),
    "indexed": ({"formula": "y = a[group] * x"}, {}, {}),
    "pooled": ({"formula": "y = a * x + b[1 | group]", "group_sd": 0.3}, {}, {}),
    "own function": ({"formula": "y ~ 0 + half(2 * x)", "functions": FUNCTIONS}, {}, {}),
}
SLOW = {"Student-t", "limits", "errors in x", "equation", "group terms", "noise groups", "sparse noise"}
SLOW |= {"relative noise", "indexed", "pooled", "own function"}

EXPECTED_WARNINGS = {}
"""The kinds of warning, by (feature, other feature or question). A feature paired with itself stands alone."""

SAMPLING = {"rng": 1, "chains": 16, "draws": 500}
SHARE = 0.01
"""The tolerance where nothing is drawn: of an sd, of a log density, or of any other number of order 1."""
ERRORS = 4
"""The tolerance where something is drawn, in Monte Carlo errors."""
SCORED_DRAWS = 2000
"""How many of its draws a sampled fit takes its χ² from."""
LEAST_DRAWS = 1000
"""The effective sample size that a fit must have, so that its own errors cannot excuse a wrong number."""


def combined_formula(features):
    """It is an equation if a feature needs one, or if a pair works only in one."""
    x = "(x - x0)" if "equation" in features else "x"
    if "own function" in features:
        x = f"half(2 * {x})"
    groups = " + (1 | group)" if "group terms" in features else ""
    if not (features & {"equation", "indexed", "pooled"} or needs_an_equation_for_errors_in_x(features)):
        return f"y ~ 0 + {x}{groups}"

    slope = "a[group]" if "indexed" in features else "a"
    intercept = " + b[1 | group]" if "pooled" in features else ""
    return f"y = {slope} * {x}{intercept}{groups}"


def needs_an_equation_for_errors_in_x(features):
    return "errors in x" in features and bool(features & {"own function", "relative noise"})


def n_coefficients(features):
    """Of a formula or an equation."""
    return 1 + ("indexed" in features) + ("pooled" in features)


def arguments(features):
    """Those of Model, Noise and fit."""
    model = {}
    noise = {}
    fit = {"noise_sd": TABLE["sd"]}
    for feature in sorted(features, key=list(FEATURES).index):
        for collected, added in zip((model, noise, fit), FEATURES[feature], strict=True):
            collected.update(added)

    if "formula" in model or needs_an_equation_for_errors_in_x(set(features)):
        model["formula"] = combined_formula(set(features))
    if "kernel" in model and "formula" not in model:
        model.setdefault("basis", bw.basis.Polynomial(1))
    size = 2 if "basis" in model else n_coefficients(features)
    if "prior_cov" in model:
        model["prior_cov"] = np.eye(size) + 1
    elif "prior_precision" not in model:
        model["prior_sd"] = [2.0] * size
    return model, noise, fit


@dataclass(frozen=True)
class Curve(Regression):
    """Also with a slope for each group, with an intercept after the slopes, or with noise that follows the mean."""

    is_indexed: bool = False
    is_pooled: bool = False
    relative_sd: float = 0.0

    @property
    def sizes(self):
        """The true x has a mean in each level of an indexed unknown."""
        return super().sizes | ({"input_mean": 2} if self.is_indexed and self.input_sd else {})

    def values_at(self, coordinates, sizes):
        values = super().values_at(coordinates, sizes)
        if sizes.get("input_mean") == 2:
            values["input_mean"] = values["input_mean"][:, self.group]
        if "x0" in values:
            values["x0"] = values["x0"][:, :1]  # Its coordinate is the product with the first slope alone.
        return values

    def design(self, values, x, group=None):
        if not (self.is_indexed or self.is_pooled):
            return super().design(values, x)
        group = self.group if group is None else group
        shifted = x - values.get("x0", np.zeros((1, 1)))
        slopes = [shifted * (group == 0), shifted * (group == 1)] if self.is_indexed else [shifted]
        return np.stack(slopes + [np.ones_like(shifted)] * self.is_pooled, axis=2)

    def linear_part(self, values, x, group):
        line = (self.design(values, x, group) * values["w"][:, None]).sum(axis=2)
        return line + values["effects"][:, group] if self.group_sd else line

    def noise_sd(self, values, x, group, stated_sd):
        sd = super().noise_sd(values, x, group, stated_sd)
        return np.hypot(sd, self.relative_sd * self.linear_part(values, x, group)) if self.relative_sd else sd

    def from_true_inputs(self, values):
        if not (self.is_indexed or self.is_pooled):
            return super().from_true_inputs(values)
        slope = values["w"][:, self.group * self.is_indexed]
        shift, added_sd = super().from_true_inputs(values | {"w": np.ones((1, 1))})
        return slope * shift, slope * added_sd

    def row_log_likelihoods(self, values):
        """Relative noise follows the mean at the true x, so that x is integrated out by Gauss-Hermite quadrature."""
        if not (self.relative_sd and self.input_sd):
            return super().row_log_likelihoods(values)
        shift, true_sd = super().from_true_inputs(values | {"w": np.ones((1, 1))})
        nodes, weights = special.roots_hermitenorm(9)
        means = values["w"] * (self.x - shift + nodes[:, None, None] * true_sd)
        densities = stats.norm.logpdf(self.y, means, np.hypot(self.stated_sd, self.relative_sd * means))
        return special.logsumexp(densities, axis=0, b=weights[:, None, None] / weights.sum())


def regression(features):
    """The same model for the oracle, with each prior written again in SciPy's terms."""
    model, noise, fit = arguments(features)
    positive = stats.lognorm(0.5, scale=np.exp(-0.5))
    priors = {name: positive for name in ("prior_precision", "scale", "extra_sd") if name in model | noise}
    if "covariates" in features:
        priors["scale_slope"] = stats.norm(0, 0.2)
    if "equation" in features:
        priors["x0"] = stats.uniform(-4, 8)
    if "errors in x" in features:
        priors["input_scatter.x"] = stats.lognorm(1, scale=TABLE["x"].std(ddof=0))

    identity = np.eye(2 if "basis" in model else n_coefficients(features))
    prior_covariance = model.get("prior_cov", identity if "learned prior" in features else 4 * identity)
    return Curve(
        x=TABLE["x"].to_numpy(),
        y=TABLE["y"].to_numpy(),
        group=np.arange(N) % 2,
        stated_covariance=sparse.csr_array(fit.get("noise_cov", np.diag(TABLE["sd"] ** 2))).toarray(),
        prior_covariance=prior_covariance,
        priors=priors,
        noise_by_group="noise groups" in features,
        kernel=(lambda distance: 0.3**2 * np.exp(-(distance**2) / 2)) if "kernel" in features else None,
        group_sd=model.get("group_sd", 0.0) * np.sqrt(("group terms" in features) + ("pooled" in features)),
        dof=noise.get("dof"),
        input_sd=0.1 if "errors in x" in features else 0.0,
        below=fit.get("below", False),
        is_indexed="indexed" in features,
        is_pooled="pooled" in features,
        relative_sd=noise.get("relative_sd", 0.0),
    )


@dataclass(frozen=True)
class Fitted:
    features: frozenset
    post: bw.Posterior
    data: tuple
    noise: dict
    """The arguments that state the rows' noise."""
    imperfections: dict
    """Their limits, and errors in x."""
    regression: Regression

    @cached_property
    def oracle(self):
        return Oracle(self.regression.optimised() if "optimize" in self.features else self.regression)

    @cached_property
    def draws(self):
        """The least effective sample size, which is infinite if nothing was drawn."""
        draws = self.post.diagnostics()["ess"].fillna(np.inf).min()
        assert draws > LEAST_DRAWS
        return draws

    @property
    def tolerance(self):
        """Of an average over the posterior of something whose sd is 1."""
        return max(SHARE, ERRORS / np.sqrt(self.draws))


def fit_with(*features):
    model_arguments, noise_arguments, row_arguments = arguments(features)
    options = {name: row_arguments.pop(name) for name in ("method", "form") if name in row_arguments} | SAMPLING
    imperfections = {name: row_arguments.pop(name) for name in ("input_sd", "below") if name in row_arguments}
    data = (TABLE,) if "formula" in model_arguments else (TABLE["x"], TABLE["y"])

    model = bw.Model(**model_arguments, noise=bw.Noise(**noise_arguments))
    if "summaries" in features:
        post = model.fit(model.summarize(*data, **row_arguments), **imperfections, **options)
    else:
        post = model.fit(*data, **row_arguments, **imperfections, **options)
    return Fitted(frozenset(features), post, data, row_arguments, imperfections, regression(features))


fit_alone = cache(fit_with)


@dataclass(frozen=True)
class Comparison:
    """Some numbers of the package's, beside the oracle's."""

    what: str
    value: np.ndarray
    right: np.ndarray
    tolerance: np.ndarray

    @property
    def holds(self):
        has_same_size = np.size(self.value) == np.size(self.right) > 0
        return has_same_size and bool(np.all(np.abs(np.ravel(self.value) - self.right) <= self.tolerance))


def moment_comparisons(what, mean, sd, right_mean, right_sd, kurtosis=3.0, *, draws):
    mean_tolerance = max(SHARE, ERRORS / np.sqrt(draws))
    sd_tolerance = np.maximum(SHARE, ERRORS * np.sqrt((kurtosis - 1) / (4 * draws)))
    yield Comparison(f"mean of {what}", mean, right_mean, mean_tolerance * right_sd)
    yield Comparison(f"sd of {what}", sd, right_sd, sd_tolerance * right_sd)


def unknowns(fitted):
    """The coefficients and the learned values: from `summary`, which must also be what `coef` and `hyper` give."""
    post = fitted.post
    distributions = {"w": post.coef, **post.hyper}
    assert distributions.keys() == {"w", *fitted.regression.priors}
    for moment in ("mean", "sd"):
        separately = np.hstack([getattr(distribution, moment) for distribution in distributions.values()])
        np.testing.assert_allclose(post.summary()[moment], separately, rtol=1e-12)

    if {"optimize", "equation"} <= fitted.features:
        estimates, sds = linearised_equation(fitted.regression)
        yield Comparison("scale", post.hyper["scale"].mean, estimates["scale"], SHARE * estimates["scale"])
        for name in ("w", "x0"):
            moments = (distributions[name].mean, distributions[name].sd)
            yield from moment_comparisons(name, *moments, estimates[name], sds[name], draws=np.inf)
        return

    for name, distribution in distributions.items():
        if name in fitted.oracle.regression.fixed:
            estimate = fitted.oracle.regression.fixed[name][0]
            yield Comparison(name, distribution.mean, estimate, SHARE * np.abs(estimate))
        else:
            moments = (distribution.mean, distribution.sd)
            yield from moment_comparisons(name, *moments, *fitted.oracle.moments(name), draws=fitted.draws)


def family(fitted):
    """Of a result in units of its sd, where the oracle has a normal one."""
    return stats.t(N - len(fitted.post.coef_names)) if "optimize" in fitted.features else stats.norm()


def predict_observed(fitted):
    predicted = fitted.post.predict_observed(fitted.data[0], **fitted.noise)
    rows = (fitted.regression.x, fitted.regression.group, fitted.regression.stated_sd)
    right_moments = fitted.oracle.measurement_moments(*rows)
    yield from moment_comparisons("new rows", predicted.mean, predicted.sd, *right_moments, draws=fitted.draws)

    for probability, ends in zip((0.025, 0.975), predicted.interval().T, strict=True):
        scores = special.ndtri(fitted.oracle.measurement_cdf(ends, *rows))
        yield Comparison("the interval's end", scores, np.full(N, family(fitted).ppf(probability)), fitted.tolerance)


def log_evidence(fitted):
    yield Comparison("log evidence", fitted.post.log_evidence, fitted.oracle.log_evidence, fitted.tolerance)


def leverage(fitted):
    right = fitted.oracle.leverage()
    yield Comparison("leverage", fitted.post.leverage, right, fitted.tolerance * right.mean())


def loo(fitted):
    result = fitted.post.loo()
    right = fitted.oracle.loo()
    yield Comparison("each row's elpd", result.elpd_i.values, right, fitted.tolerance)
    yield Comparison("elpd", result.elpd, right.sum(), np.sqrt(N) * fitted.tolerance)


def with_plugged_in_scores(fitted, scores):
    """The rows but those five for which an optimised fit learns its noise again."""
    return np.sort(np.argsort(-np.abs(scores))[5 if "optimize" in fitted.features else 0 :])


def goodness_of_fit(fitted):
    result = fitted.post.goodness_of_fit()
    if fitted.features & {"Student-t", "errors in x", "limits", "relative noise"}:
        mean, variance = fitted.oracle.squared_score_moments()
        n_fitted = N - result.dof
        error = np.sqrt(variance / min(fitted.draws, SCORED_DRAWS))
        yield Comparison("the mean of Σz²", result.chi2 + n_fitted, mean, ERRORS * error)
        yield Comparison("the unknowns that the rows fix", n_fitted, variance / 2, 0.5 + fitted.tolerance * variance)
    else:
        right = fitted.oracle.chi2()
        yield Comparison("χ²", result.chi2, right, SHARE * right)
    if "summaries" not in fitted.features:
        scores = fitted.oracle.loo_scores()
        rows = with_plugged_in_scores(fitted, scores)
        yield Comparison("z", result.z[rows], scores[rows], fitted.tolerance)


def invert(fitted):
    reading = 1.5
    bounds = (-3, 8)
    stated_sd = 0.2
    group = ["a"] if "noise_group" in fitted.noise else None
    x = fitted.post.invert(reading, bounds=bounds, given={"group": "a"}, noise_sd=stated_sd, noise_group=group)
    right_moments = fitted.oracle.inverse_moments(reading, bounds, stated_sd)
    yield from moment_comparisons("x", x.mean, x.sd, *right_moments, draws=fitted.draws)


def exported(fitted, groups=None):
    """With draws of Student's t shrunk to the classical sd."""
    tree = fitted.post.to_datatree(chains=SAMPLING["chains"], draws=SAMPLING["draws"], rng=1, groups=groups)
    mean = fitted.post.coef.mean
    tree["posterior"]["w"] = mean + (tree["posterior"]["w"] - mean) / family(fitted).std()
    return tree


def exported_draws(fitted):
    """The effective sample size of an export, whose draws add their own error to the fit's."""
    return 1 / (1 / fitted.draws + 1 / (SAMPLING["chains"] * SAMPLING["draws"]))


def to_datatree(fitted):
    posterior = exported(fitted)["posterior"]
    for name in ("w", *fitted.oracle.regression.priors):
        moments = (posterior[name].mean(["chain", "draw"]).values, posterior[name].std(["chain", "draw"]).values)
        yield from moment_comparisons(name, *moments, *fitted.oracle.moments(name), draws=exported_draws(fitted))


def update(fitted):
    post = fitted.post.update(*fitted.data, **fitted.noise, **fitted.imperfections, **SAMPLING)
    yield from unknowns(replace(fitted, post=post, regression=fitted.regression.twice()))


def save(fitted):
    with TemporaryDirectory() as folder:
        fitted.post.save(Path(folder) / "fit.nc")
        loaded = bw.load(Path(folder) / "fit.nc", functions=FUNCTIONS)
    pd.testing.assert_frame_equal(loaded.summary(), fitted.post.summary(), rtol=1e-9)
    yield from unknowns(replace(fitted, post=loaded))


def plot_of_fit(fitted):
    """The curves are the lines with more vertices than there are rows. Groups that differ have one each."""
    curves = [line.get_xydata() for line in bw.plots.fit(fitted.post).lines if len(line.get_xydata()) > N]
    assert len(curves) == (2 if fitted.features & {"group terms", "indexed", "pooled"} else 1)
    for group, curve in enumerate(curves):
        x, height = curve[:: len(curve) // N].T
        mean, sd = fitted.oracle.curve_moments(x, np.full(len(x), group))
        yield Comparison("the curve", height, mean, fitted.tolerance * sd)


def plot_of_residuals(fitted):
    """The markers of the measured rows. Under Student-t noise they are plain residuals over the stated sds."""
    rows = fitted.regression
    is_measured = ~np.broadcast_to(rows.below, N)
    lines = bw.plots.residuals(fitted.post).lines
    markers = np.vstack([line.get_xydata() for line in lines if line.get_linestyle() == "None"])
    markers = markers[np.isin(markers[:, 0], rows.x[is_measured])]

    if "Student-t" in fitted.features:
        right = (rows.y - fitted.oracle.curve_moments(rows.x, rows.group)[0]) / rows.stated_sd
    else:
        right = fitted.oracle.loo_scores()
    compared = with_plugged_in_scores(fitted, right[is_measured])
    drawn = markers[markers[:, 0].argsort(), 1]
    yield Comparison("residuals", drawn[compared], right[is_measured][compared], fitted.tolerance)


def check(fitted):
    """Both sides of the table, for the coefficients. The draws are the fit's own, so the verdict cannot be "fail"."""
    result = fitted.post.check(trace=exported(fitted, "posterior"))
    assert result.status != "fail"

    table = result.table.iloc[: len(fitted.post.coef_names)]
    form = "primal" if table["primal_mean"].notna().all() else "dual"
    for side, draws in ((form, fitted.draws), ("mcmc", exported_draws(fitted))):
        moments = (table[f"{side}_mean"].to_numpy(), table[f"{side}_sd"].to_numpy())
        yield from moment_comparisons(f"w by {side}", *moments, *fitted.oracle.moments("w"), draws=draws)


USES = {
    "predict_observed": predict_observed,
    "log_evidence": log_evidence,
    "leverage": leverage,
    "loo": loo,
    "goodness_of_fit": goodness_of_fit,
    "invert": invert,
    "to_datatree": to_datatree,
    "update": update,
    "save": save,
    "plots.fit": plot_of_fit,
    "plots.residuals": plot_of_residuals,
    "check": check,
}


def comparisons(row, column):
    try:
        if column in USES:
            return list(USES[column](fit_alone(row)))
        return list(unknowns(fit_alone(row) if row == column else fit_with(row, column)))
    finally:
        plt.close("all")


def outcome(row, column):
    """The answer "yes" or "no", or else what is wrong. Only an InputError is a "no": other errors are raised."""
    with recorded_warnings() as messages:
        try:
            faults = [comparison for comparison in comparisons(row, column) if not comparison.holds]
        except bw.InputError:
            return "no"

    kinds = {warning_kind(message) for message in messages}
    if kinds != EXPECTED_WARNINGS.get((row, column), set()):
        return f"warned of {sorted(kinds)}"
    return f"wrong: {faults}" if faults else "yes"


def documented():
    """For each feature on the page, the other features and the uses that it refuses."""
    text = (Path(__file__).parents[1] / "docs" / "reference" / "features.md").read_text(encoding="utf-8")
    _, _, *rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in text.splitlines() if line.startswith("|")]
    return {
        name.strip(): {entry.strip(" `") for entry in f"{features},{uses}".split(",")} - {""}
        for name, _, features, uses, _ in rows
    }


def columns(feature):
    names = list(FEATURES)
    return [feature, *names[: names.index(feature)], *USES]


def test_the_table_is_complete():
    assert list(documented()) == list(FEATURES)
    for feature, refused in documented().items():
        assert refused - set(USES) == {other for other, theirs in documented().items() if feature in theirs}, feature


@pytest.mark.parametrize(
    "feature",
    [pytest.param(feature, marks=pytest.mark.slow) if feature in SLOW else feature for feature in FEATURES],
)
def test_each_row_of_the_table(feature):
    refused = documented()[feature]
    outcomes = {column: outcome(feature, column) for column in columns(feature)}
    surprises = {column: text for column, text in outcomes.items() if text != ("no" if column in refused else "yes")}
    assert not surprises, "\n".join(f"{column}: {text}" for column, text in surprises.items())


@pytest.mark.parametrize("moment", ["mean", "sd"])
@pytest.mark.parametrize("pair", [("learned scale", "kernel"), ("equation", "optimize"), ("group terms", "covariates")])
def test_a_pair_that_is_five_percent_off_fails(pair, moment, monkeypatch):
    distort(monkeypatch, moment, 1.05)
    assert f"{moment} of w" in outcome(*pair)


@pytest.mark.parametrize("question", USES)
def test_each_number_of_an_answer_that_is_five_percent_off_fails(question):
    for comparison in comparisons("learned scale", question):
        assert not replace(comparison, value=1.05 * comparison.right).holds, comparison.what
        assert not replace(comparison, value=np.nan * comparison.right).holds, comparison.what


def test_an_unlisted_warning_fails(monkeypatch):
    fit = bw.Model.fit

    def warn_and_fit(*arguments, **options):
        warnings.warn(bw.FitWarning("Poor draws."), stacklevel=1)
        return fit(*arguments, **options)

    monkeypatch.setattr(bw.Model, "fit", warn_and_fit)
    assert outcome("learned scale", "formula") == "warned of ['Poor draws.']"
