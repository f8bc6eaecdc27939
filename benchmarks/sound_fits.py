"""How often a sound fit is refused, or warns. The target for each kind is no refusal, and warnings in at most 5%.

Each data set is drawn from the model that is then fitted, with default priors. Sizes vary, and the units of x and y
each range over six decades. `sound_fits.py [COUNT] [KIND ...]` fits COUNT of each kind named, in place of 200 of all.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from measure import print_table
from simulations import print_messages, run_all

import bayes_wreg as bw

AUTO = bw.Auto()
MOST_WARNED = 0.05


def log_uniform(rng, lower, upper, size=None):
    return np.exp(rng.uniform(np.log(lower), np.log(upper), size))


class Study:
    """Rows along a line. Everything is drawn in units of x's range and of the typical noise; `table` converts it."""

    def __init__(self, rng, fewest_rows, most_rows):
        self.rows = round(log_uniform(rng, fewest_rows, most_rows))
        self.x_unit = log_uniform(rng, 1e-3, 1e3)
        self.y_unit = log_uniform(rng, 1e-3, 1e3)

        self.x = np.sort(rng.uniform(0, 1, self.rows))
        self.line = rng.normal(0, 20) + rng.normal(0, 10) * self.x
        self.sd = log_uniform(rng, 0.5, 2, self.rows)
        self.noise = rng.normal(size=self.rows)

    def table(self, y, **columns):
        return pd.DataFrame({"x": self.x_unit * self.x, "y": self.y_unit * y, "sd": self.y_unit * self.sd, **columns})


def grouped_study(rng, fewest_levels, most_levels):
    """A study, and the level of each row. Levels have 4 to 12 rows on average, and at least 2."""
    levels = round(log_uniform(rng, fewest_levels, most_levels))
    study = Study(rng, 4 * levels, 12 * levels)
    spare_rows = rng.integers(levels, size=study.rows - 2 * levels)
    return study, rng.permutation(np.r_[np.arange(levels), np.arange(levels), spare_rows])


def effects(rng, level):
    """Each row's share of a random effect whose sd is from half to three times the noise."""
    return rng.normal(0, log_uniform(rng, 0.5, 3), level.max() + 1)[level]


# Each kind gives a model, its table, and the other arguments of `fit`.


def stated_errors(rng):
    study = Study(rng, 5, 500)
    return bw.Model("y ~ x"), study.table(study.line + study.sd * study.noise), {"noise_sd": "sd"}


def learned_scale(rng):
    study = Study(rng, 6, 500)
    return bw.Model("y ~ x", noise=bw.Noise(scale=AUTO)), study.table(study.line + study.noise), {}


def extra_sd(rng):
    study = Study(rng, 6, 100)
    y = study.line + np.hypot(study.sd, rng.uniform(0, 3)) * study.noise
    return bw.Model("y ~ x", noise=bw.Noise(extra_sd=AUTO)), study.table(y), {"noise_sd": "sd"}


def noise_groups(rng):
    instruments = rng.integers(2, 6)
    study = Study(rng, 6 * instruments, 50 * instruments)
    instrument = rng.permutation(study.rows) % instruments
    y = study.line + log_uniform(rng, 0.3, 3, instruments)[instrument] * study.noise
    table = study.table(y, instrument=instrument)
    return bw.Model("y ~ x", noise=bw.Noise(scale=AUTO)), table, {"noise_group": "instrument"}


def noise_covariates(rng):
    study = Study(rng, 20, 300)
    centred = study.x - study.x.mean()
    y = study.line + np.exp(rng.uniform(-2, 2) * centred) * study.noise
    model = bw.Model("y ~ x", noise=bw.Noise(scale=AUTO, scale_slope=AUTO))
    return model, study.table(y, centred=study.x_unit * centred), {"noise_covariates": "centred"}


def student_t(rng):
    """Half of the fits know the degrees of freedom, and half learn them."""
    study = Study(rng, 15, 200)
    dof = rng.uniform(3, 10)
    model = bw.Model("y ~ x", noise=bw.Noise(scale=AUTO, dof=dof if rng.random() < 0.5 else AUTO))
    return model, study.table(study.line + rng.standard_t(dof, study.rows)), {}


def learned_prior(rng):
    study = Study(rng, 20, 200)
    inputs = {f"x{index}": rng.normal(size=study.rows) for index in range(rng.integers(4, 16))}
    coefficients = rng.normal(0, log_uniform(rng, 0.3, 3), len(inputs))
    y = study.line[0] + coefficients @ np.array(list(inputs.values())) + study.noise
    table = study.table(y, **{name: study.x_unit * column for name, column in inputs.items()})
    return bw.Model(f"y ~ {' + '.join(inputs)}", prior_sd=AUTO, noise=bw.Noise(scale=AUTO)), table, {}


def group_intercepts(rng):
    study, level = grouped_study(rng, 4, 40)
    y = study.line + effects(rng, level) + study.noise
    return bw.Model("y ~ x + (1 | g)", noise=bw.Noise(scale=AUTO)), study.table(y, g=level), {}


def group_slopes(rng):
    study, level = grouped_study(rng, 6, 40)
    y = study.line + effects(rng, level) + 2 * effects(rng, level) * study.x + study.noise
    return bw.Model("y ~ x + (x | g)", noise=bw.Noise(scale=AUTO)), study.table(y, g=level), {}


def process(rng, study, correlation):
    """A Gaussian process at the rows, whose amplitude is 2 to 10 times the noise, about a constant."""
    curve = rng.multivariate_normal(np.zeros(study.rows), correlation, method="eigh")
    y = study.line[0] + log_uniform(rng, 2, 10) * curve + study.sd * study.noise
    return study.table(y)


def dense_kernel(rng):
    study = Study(rng, 20, 100)
    distance = (study.x[:, None] - study.x) / log_uniform(rng, 0.08, 0.4)
    model = bw.Model("y ~ 1", kernel=bw.kernels.RBF(AUTO, AUTO, columns="x"))
    return model, process(rng, study, np.exp(-(distance**2) / 2)), {"noise_sd": "sd"}


def series(rng):
    """Long enough for the Kalman filter, with 5 to 30 rows in a lengthscale."""
    study = Study(rng, 200, 1000)
    distance = np.abs(study.x[:, None] - study.x) * study.rows / log_uniform(rng, 5, 30)
    if rng.random() < 0.5:
        kernel = bw.kernels.Matern12(AUTO, AUTO, columns="x")
        correlation = np.exp(-distance)
    else:
        kernel = bw.kernels.Matern32(AUTO, AUTO, columns="x")
        correlation = (1 + np.sqrt(3) * distance) * np.exp(-np.sqrt(3) * distance)
    return bw.Model("y ~ 1", kernel=kernel), process(rng, study, correlation), {"noise_sd": "sd"}


def equation(rng):
    """A decay or a saturation, whose bend lies within the rows. Half of the fits learn the noise."""
    study = Study(rng, 12, 100)
    study.x = np.linspace(0, 1, study.rows)
    bend = rng.uniform(0.1, 0.4)
    height = log_uniform(rng, 20, 200)
    if rng.random() < 0.5:
        formula = "y = base + a * exp(-x / bend)"
        curve = study.line[0] + height * np.exp(-study.x / bend)
    else:
        formula = "y = top * x / (bend + x)"
        curve = height * study.x / (bend + study.x)

    parameters = {"bend": bw.LogUniform(0.005 * study.x_unit, 20 * study.x_unit)}
    if rng.random() < 0.5:
        return (
            bw.Model(formula, parameters=parameters, noise=bw.Noise(scale=AUTO)),
            study.table(curve + study.noise),
            {},
        )
    return bw.Model(formula, parameters=parameters), study.table(curve + study.sd * study.noise), {"noise_sd": "sd"}


def limits(rng):
    """From a tenth to six tenths of the rows lie below one limit."""
    study = Study(rng, 20, 200)
    y = study.line + study.noise
    limit = np.quantile(y, rng.uniform(0.1, 0.6))
    table = study.table(y.clip(limit), below=y < limit)
    return bw.Model("y ~ x", noise=bw.Noise(scale=AUTO)), table, {"below": "below"}


def errors_in_x(rng):
    """The true x is normal, as the model has it, and its errors are up to half of its sd."""
    study = Study(rng, 12, 200)
    true_x = rng.normal(rng.uniform(0, 5), 1, study.rows)
    x_sd = rng.uniform(0.05, 0.35) * log_uniform(rng, 0.7, 1.4, study.rows)
    study.x = rng.normal(true_x, x_sd)
    y = study.line[0] + rng.normal(0, 3) * true_x + study.sd * study.noise
    return bw.Model("y ~ x"), study.table(y, x_sd=study.x_unit * x_sd), {"noise_sd": "sd", "input_sd": {"x": "x_sd"}}


def reml(rng):
    """A third each: least squares, a meta-regression, and group intercepts."""
    flat_scale = bw.Noise(scale=bw.Flat())
    model, table, arguments = [learned_scale, extra_sd, group_intercepts][rng.integers(3)](rng)
    if "g" in table:
        model = bw.Model(model.formula, noise=flat_scale, group_sd=bw.Flat())
    else:
        model = bw.Model(model.formula, noise=bw.Noise(extra_sd=bw.Flat()) if arguments else flat_scale)
    return model, table, arguments | {"method": "optimize"}


KINDS = {
    kind.__name__: kind
    for kind in (
        stated_errors,
        learned_scale,
        extra_sd,
        noise_groups,
        noise_covariates,
        student_t,
        learned_prior,
        group_intercepts,
        group_slopes,
        dense_kernel,
        series,
        equation,
        limits,
        errors_in_x,
        reml,
    )
}


def fit_and_print(kind, seed):
    """Printing a fit counts too, since it may warn of a number that does not exist."""
    rng = np.random.default_rng([seed, *kind.encode()])
    model, table, arguments = KINDS[kind](rng)
    return str(model.fit(table, **arguments, rng=rng, progress=False))


def table_row(kind, outcomes):
    refused = sum(outcome.refusal is not None for outcome in outcomes)
    warned = sum(bool(outcome.warnings) for outcome in outcomes)
    is_met = not refused and warned <= MOST_WARNED * len(outcomes)
    seconds = sum(outcome.seconds for outcome in outcomes)
    return [kind, len(outcomes), refused, warned, "met" if is_met else "MISSED", f"{seconds:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The kinds are {', '.join(KINDS)}.")
    parser.add_argument("words", nargs="*", metavar="COUNT or KIND")
    words = parser.parse_args().words
    count = int(words.pop(0)) if words and words[0].isdigit() else 200
    if unknown := set(words) - set(KINDS):
        parser.error(f"no such kind: {', '.join(sorted(unknown))}. The kinds are {', '.join(KINDS)}.")

    rows = []
    for kind in words or KINDS:
        outcomes = run_all(partial(fit_and_print, kind), count)
        rows.append(table_row(kind, outcomes))
        print_messages(kind, outcomes)

    print(flush=True)
    print_table(["kind", "fits", "refused", "warned", "target", "CPU seconds"], rows)
