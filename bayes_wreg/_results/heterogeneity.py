"""How far rows differ beyond their stated errors: Cochran's Q, and the I² of Higgins and Thompson (2002)."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from bayes_wreg._common import Array, for_stdout
from bayes_wreg._errors import InputError, Rows
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._likelihoods.normal import Normal
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._problem.problem import Problem
from bayes_wreg._results.distribution import Distribution, Estimate
from bayes_wreg._results.draws import Draws
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.hyper import Integrated, values_at
from bayes_wreg._results.printing.answers import captioned
from bayes_wreg._solvers.plan import plan

_DRAWS = 100_000
"""They give a mean to 0.3% of its sd."""


@dataclass(frozen=True, eq=False, repr=False)
class Heterogeneity:
    """The result of `Posterior.heterogeneity`.

    Attributes
    ----------
    q, dof, p_value
        Cochran's Q, which is χ² about the least-squares fit under the stated errors alone; the rows less the
        coefficients; and the chance of a larger Q if there were no extra scatter.
    i2
        The share, from 0 to 1, of a typical row's variance that is extra scatter.
    shares
        For each grouping and for "extra_sd", its part of `i2`.
    """

    q: float
    dof: int
    p_value: float
    i2: Distribution
    shares: dict[str, Distribution]

    def __repr__(self) -> str:
        p = f"p = {self.p_value:.2g}" if self.p_value > 1e-300 else "p < 1e-300"
        q = f"Q = {self.q:.5g} on {self.dof:,} degrees of freedom ({p})"
        shares = [f"\n  of which {name} has {_percentage(share)}" for name, share in self.shares.items()]
        return for_stdout(f"{q}; I² = {_percentage(self.i2)}{''.join(shares) if len(shares) > 1 else ''}")


def _percentage(share: Distribution) -> str:
    low, high = share.interval()
    return f"{share.mean:.1%}" if np.isnan(low) else f"{share.mean:.1%} (95% interval {low:.1%} to {high:.1%})"


def _require_meta_analysis(problem: Problem) -> None:
    """Refuse any fit but that of a meta-analysis: stated errors, and the same extra scatter for all rows."""
    noise = problem.likelihood.noise
    data = problem.rows
    problem.require_gaussian("heterogeneity", 'See hyper["extra_sd"] instead.')
    has_kernel = not all(term.has_levels for term in problem.terms)
    is_curved = has_kernel or bool(data.design.smooths) or not problem.mean.has_fixed_columns
    faults = {
        "states no errors": data.noise.argument is None,
        "has no extra_sd and no group term": not (noise._has_extra or data.groupings),
        "has an extra_sd for each noise_group": data.noise.groups is not None,
        "also scales the errors": noise.scale != 1 or noise._has_slope,
        "has random slopes": any(grouping.names != ("Intercept",) for grouping in data.groupings),
        "also has a kernel, a smooth or an equation's parameters": is_curved,
        "has no more rows than coefficients": data.n_rows <= len(data.design.coef_names),
    }
    fault = next((text for text, holds in faults.items() if holds), None)
    if fault:
        raise InputError(
            f"heterogeneity is for stated errors with an extra_sd or groups of intercepts, but this fit {fault}.",
            cure="Fit bw.Model('y ~ 1', noise=bw.Noise(extra_sd=bw.Auto())), or one with moderators, with noise_sd.",
        )

    exact = data.noise.row_variance == 0
    if exact.any():
        raise InputError(
            "Q is infinite, since the stated error is zero in ", Rows(data.rows[exact]), ".", cure="State one."
        )


def heterogeneity(fit: Fit) -> Heterogeneity:
    """The result of `Posterior.heterogeneity`."""
    data = fit.rows("heterogeneity")
    _require_meta_analysis(fit.problem)

    # Q belongs to weighted least squares: flat priors, and the stated errors alone.
    flat = np.zeros(len(data.design.coef_names))
    least_squares = Problem(data, Coefficients(flat, flat), (), Normal(Noise(), data.noise, ()))
    solution = plan(least_squares).solve_rows(np.empty(0))
    q = float(solution.chi2)
    dof = least_squares.dof

    # A typical row's variance is dof / tr P, where Q = yᵀPy. The leave-one-out variances are 1 / Pₙₙ.
    typical_variance = dof / np.sum(1 / solution.leave_one_out()[1])
    if fit.problem.terms:
        i2, shares = _i2_by_level(fit, typical_variance)
    else:
        i2 = _i2(fit, typical_variance)
        shares = {"extra_sd": i2}

    for name, share in shares.items():
        captioned(share, fit, f"The part of I² that is due to {name}")
    captioned(i2, fit, "I²: the share of a typical row's variance that is beyond its stated error")
    return Heterogeneity(q, dof, float(chdtrc(dof, q)), i2, shares)


def _i2_by_level(fit: Fit, typical_variance: float) -> tuple[Distribution, dict[str, Distribution]]:
    """I², and the part of it that each grouping and `extra_sd` has. Integrated values are drawn, with a fixed seed."""
    problem = fit.problem
    learned = fit.learned
    rng = np.random.default_rng(0)
    if learned.is_single:
        points = (learned.centre if learned.estimate is None else learned.estimate)[None]
    else:
        points = learned.points if learned.chains else values_at(learned, fit.choose(_DRAWS, rng), rng)

    values = problem.split(points)
    sds = {prior.grouping.name: prior.root(values)[..., 0, 0] for prior in problem.terms[0].effects}
    if problem.likelihood.noise._has_extra:
        sds["extra_sd"] = values.get("extra_sd", problem.likelihood.noise.extra_sd)
    variances = np.array([np.broadcast_to(sd, len(points)) ** 2 for sd in sds.values()])
    shares = variances / (variances.sum(axis=0) + typical_variance)

    def distribution(draws: Array) -> Distribution:
        return Estimate(draws[0]) if learned.is_single else Draws(draws)

    return distribution(shares.sum(axis=0)), dict(zip(sds, map(distribution, shares), strict=True))


def _i2(fit: Fit, typical_variance: float) -> Distribution:
    """The distribution of I² = τ² / (τ² + typical variance), where τ is `extra_sd`."""
    problem = fit.problem
    learned = fit.learned

    def i2_at(tau: Array) -> Array:
        return tau**2 / (tau**2 + typical_variance)

    if "extra_sd" not in problem.entries:
        return Estimate(i2_at(np.array(problem.likelihood.noise.extra_sd)))
    if learned.estimate is not None:
        return Estimate(i2_at(problem.split(learned.estimate)["extra_sd"]))

    # I² rises with τ, so it has τ's distribution function on a moved grid.
    entry = problem.entries["extra_sd"]
    grid = cdf = None
    if learned.grid is not None and learned.cdf is not None:
        grid = i2_at(learned.grid[entry])
        cdf = learned.cdf[entry]
    moved = replace(learned, points=i2_at(learned.points[:, entry]), grid=grid, cdf=cdf, orders=None)
    moved = replace(moved, weighted_sds=None)
    extra_sd = next(parameter for parameter in problem.parameters if parameter.name == "extra_sd")
    return Integrated(moved, replace(extra_sd, name="i2"), np.arange(1))
