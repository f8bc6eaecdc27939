"""A fit of one of `noise_problems.py` against its grid: the moments, the evidence and `loo`."""

import numpy as np
from scipy import stats

import bayes_wreg as bw
from tests.audit.noise_grid import posterior
from tests.audit.noise_problems import NEW
from tests.audit.report import ERRORS, NATS, SHARE

SAMPLED_NATS = 0.2
"""For a leave-one-out density from draws, which has no stated error: four errors of 400 effective draws."""


def rows_to_leave_out(case, seed):
    """Each takes a grid of its own. In two dimensions that is slow, so: the most precise, the farthest, and any one."""
    if len(case.priors) == 1 and case.kind != "student":
        return range(len(case.y))
    return [case.sd.argmin(), np.argmax(np.abs(case.y - np.median(case.y)) / case.sd), seed % len(case.y)]


def quantities(case, post):
    """The distribution of each number that `posterior` integrates, by name and in its order."""
    curve = post.predict(NEW)
    distributions = {f"coefficient {index}": post.coef[index] for index in range(case.columns)}
    distributions |= {f"curve {index}": curve[index] for index in range(len(NEW))}

    for name in case.priors:
        hyperparameter, _, index = name.rstrip("]").partition("[")
        distributions[name] = post.hyper[hyperparameter][int(index)] if index else post.hyper[hyperparameter]
    return distributions


def monte_carlo_errors(case, post):
    """The error of each mean in `quantities`, and the least effective sample size: 0 and inf if nothing was drawn."""
    diagnostics = post.diagnostics()
    coefficient_errors = diagnostics["mcse"].to_numpy()[: case.columns]
    curve_errors = np.vander(NEW, case.columns, increasing=True) @ coefficient_errors

    # A slope's row is named after its covariate.
    by_name = diagnostics["mcse"].rename(lambda name: "scale_slope[0]" if name.startswith("scale_slope") else name)
    mean_errors = [*coefficient_errors, *curve_errors, *by_name[list(case.priors)]]
    return mean_errors, diagnostics["ess"].fillna(np.inf).min()


def compare_moments(report, distributions, moments, right_moments, mean_errors, draws):
    for index, (name, distribution) in enumerate(distributions.items()):
        mean, sd = moments[:, index]
        right_mean, right_sd = right_moments[:, index]

        # Where there is no sd, the mean is judged by the width of the central 68%.
        if np.isfinite(mean):
            width = right_sd if np.isfinite(sd) else np.ptp(distribution.interval(0.68)) / 2
            report.compare(f"mean of {name}", mean, right_mean, np.fmax(SHARE * width, ERRORS * mean_errors[index]))

        if np.isfinite(sd):
            relative_error = 0.0
            if np.isfinite(draws):
                kurtosis = stats.kurtosis(distribution.sample(20_000, rng=0), fisher=False)
                relative_error = np.sqrt((kurtosis - 1) / (4 * draws))
            report.compare(f"sd of {name}", sd, right_sd, right_sd * max(SHARE, ERRORS * relative_error))


def has_evidence(case):
    """It needs proper priors, and is not computed under Student-t noise."""
    has_flat_coefficients = not (case.fixed | case.priors).keys() & {"prior_sd", "prior_precision"}
    has_improper_prior = any(isinstance(prior, bw.Flat | bw.LogFlat) for prior in case.priors.values())
    return not (has_flat_coefficients or has_improper_prior or case.kind == "student")


def compare_loo(report, case, post, seed, log_evidence, tolerance, fine):
    loo, messages = report.ask("loo", post.loo)
    if loo is None:
        return

    unreliable_rows = {row for message in messages for row in getattr(message, "rows", ())}
    report.events |= {f"loo unreliable: row {row}" for row in unreliable_rows}

    rows = np.arange(len(case.y))
    for row in sorted(set(rows_to_leave_out(case, seed)) - unreliable_rows):
        log_evidence_without = posterior(case, rows[rows != row], None, fine)[0]
        report.compare(f"loo {row}", float(loo.elpd_i[row]), log_evidence - log_evidence_without, tolerance)


def compare_with_grid(report, case, post, seed, fine):
    distributions = quantities(case, post)
    moments = report.ask_moments(distributions)
    if moments is None:
        return

    (mean_errors, draws), _ = report.ask("summary", lambda: monte_carlo_errors(case, post))
    report.is_sampled = bool(np.isfinite(draws))
    log_evidence, *right_moments = posterior(case, np.arange(len(case.y)), np.isfinite(moments), fine)
    compare_moments(report, distributions, moments, np.array(right_moments), mean_errors, draws)

    if has_evidence(case):
        evidence, _ = report.ask("evidence", lambda: post.log_evidence)
        if evidence is not None:
            report.compare("evidence", evidence, log_evidence, max(NATS, ERRORS / np.sqrt(draws)))

    compare_loo(report, case, post, seed, log_evidence, SAMPLED_NATS if np.isfinite(draws) else NATS, fine)
