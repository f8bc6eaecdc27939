"""A fit of one of `part_problems.py` against its oracle: every coefficient, learned value and prediction."""

import numpy as np

from tests.audit import grid, importance
from tests.audit.density import CURVES, Density
from tests.audit.reference import Reference, UnresolvedError
from tests.audit.report import ERRORS, MOMENTS, SHARE, Report

ORACLE_SHARE = 1 / 4
"""The oracle's own error may be at most this share of a tolerance. It is never added to the tolerance."""
NEGLIGIBLE_CURVE = 1e-4
"""An equation's prediction whose sd is under this share of y's, as in a peak's far wing, is judged to that share."""
MARGIN = 3
"""The oracle is refined until each difference lies so many of its errors from the tolerance, on either side."""


def references(density, is_wanted, fine, seed):
    """Ever better references, by the simplest means that suits."""
    if density.size == 0:
        _, means, variances = density(np.zeros((0, 1)))
        yield Reference(np.hstack([means, np.sqrt(variances)]).T, np.zeros(is_wanted.shape))
        return

    if grid.suits(density):
        yield from grid.references(density, is_wanted, fine)
    yield from importance.references(density, is_wanted, fine, seed)


def quantities(problem, post, names):
    """The distribution of each of `names`, and the Monte Carlo errors (2, M) of their means and sds.

    Those are the errors by which a fit rounds what it prints. `diagnostics` has none for an sd or a prediction.
    """
    curve = post.predict(problem.new_rows)
    curves = {name: curve[index] for index, name in enumerate(CURVES)}
    distributions = {name: curves[name] if name in curves else post[name] for name in names}

    errors = np.hstack([part._monte_carlo_error() for part in (post.coef, *post.hyper.values(), curve)])
    order = [*post.diagnostics().index, *CURVES]
    return distributions, errors[:, [order.index(name) for name in names]]


def widths_without_sd(distributions, moments):
    """Where there is a mean but no sd, the mean is judged by the width of the central 68%. Elsewhere this is NaN."""
    return [
        np.ptp(distribution.interval(0.68)) / 2 if np.isfinite(mean) and not np.isfinite(sd) else np.nan
        for distribution, (mean, sd) in zip(distributions.values(), moments.T, strict=True)
    ]


def judge(report, names, moments, fit_errors, widths, least_sds, references):
    """Compare each finite moment with the first of the `references` that decides the matter, or else with the last."""
    is_wanted = np.isfinite(moments)
    for reference in references:
        tolerances = np.fmax(SHARE * np.where(is_wanted[1], reference.moments[1], widths), ERRORS * fit_errors)
        tolerances = np.where(reference.moments[1] < least_sds, np.fmax(tolerances, least_sds), tolerances)
        excess = np.abs(moments - reference.moments) - tolerances
        is_precise = reference.errors <= ORACLE_SHARE * tolerances
        is_clearly_right = is_precise & (excess < -MARGIN * reference.errors)
        is_clearly_off = excess > MARGIN * reference.errors
        if is_clearly_right[is_wanted].all() or (is_precise & is_clearly_off)[is_wanted].any():
            break

    is_settled = is_precise | is_clearly_off
    for where in map(tuple, np.argwhere(is_wanted & is_settled)):
        what = f"{MOMENTS[where[0]]} of {names[where[1]]}"
        report.compare(what, moments[where], reference.moments[where], tolerances[where])
    return is_settled[is_wanted].all()


def compare_with_oracle(report, problem, post, seed, fine):
    settings = problem.settings_in(post.model)
    density = Density(problem, settings)
    answer, _ = report.ask("summary", lambda: quantities(problem, post, density.names))
    if answer is None:
        return

    distributions, fit_errors = answer
    moments = report.ask_moments(distributions)
    if moments is None:
        return

    widths, _ = report.ask("summary", lambda: widths_without_sd(distributions, moments))
    report.is_sampled = bool(np.any(fit_errors > 0))

    least_sd = NEGLIGIBLE_CURVE * problem.y.std() if problem.mean.parameters else 0.0
    least_sds = np.where(np.isin(density.names, CURVES), least_sd, 0.0)

    def is_settled_by(density, report):
        oracle = references(density, np.isfinite(moments), fine, seed)
        return judge(report, density.names, moments, fit_errors, widths, least_sds, oracle)

    is_settled = is_settled_by(density, report)
    if not report.faults and not is_settled:
        raise UnresolvedError

    # A fit may ignore a faint pole, but need not: the moments of the whole posterior are right too.
    if report.faults and fine and density.may_have_pole.any():
        whole = Report()
        if is_settled_by(Density(problem, settings, ignores_faint_poles=False), whole) and not whole.faults:
            report.faults = []
