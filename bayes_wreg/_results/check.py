"""`check`: the primal, the dual, an optimiser's MAP and PyMC's draws, side by side, and whether they agree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_wreg._common import Array, Seed, count, generator
from bayes_wreg._errors import InputError, listed, quietly
from bayes_wreg._infer import chain_start
from bayes_wreg._results import check_report, traces
from bayes_wreg._results.agreement import Agreement, Moments, compare, limit
from bayes_wreg._results.check_forms import closed_forms
from bayes_wreg._results.check_map import map_estimate
from bayes_wreg._results.check_variables import Compared, Variable, variables_of
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.printing.printout import Printout

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_MAX_R_HAT = 1.01
_MIN_ESS = 400
"""With `_MAX_R_HAT`, the usual bounds for chains that can be trusted (Vehtari et al. 2021)."""
_REFERENCE_DRAWS = 20_000
"""How many independent draws of the fit are used to find heavy tails, and to stand in for their moments."""
_COLUMNS = ["primal_mean", "dual_mean", "map", "mcmc_mean", "primal_sd", "dual_sd", "mcmc_sd"]
_COLUMNS += ["z_mean", "z_sd", "r_hat", "ess_bulk"]


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """The outcome of `Posterior.check`. Print it for the reasons.

    Attributes
    ----------
    status : str
        "pass", "fail", or "inconclusive" when the chains cannot be trusted.
    table : pandas.DataFrame
        A row for each coefficient, each point of a kernel's curve, and each integrated value. `z_mean` and `z_sd` are
        the draws' departures from the fit, in Monte Carlo standard errors.
    trace : xarray.DataTree
        The draws.

    Notes
    -----
    Every mean, sd and correlation of the draws is compared with the fit's, in units of its Monte Carlo standard
    error. Sds are compared on the log scale and correlations on Fisher's. The limit on `|z|` is a Bonferroni bound at
    0.001 over all the comparisons, from a Student-t because the standard errors are estimates too. So a right answer
    fails at most about once in 1,000 runs, and with the default 4,000 draws an sd that is off by 15% fails.

    The columns of `table` are:

    - `primal_mean`, `primal_sd`, `dual_mean`, `dual_sd`: the closed form. Both forms are averaged over the same learned
      values. A form that does not apply, or would be too large or slow, is NaN, and the printout says why.
    - `map`: the estimate of `method="optimize"`, or NaN where that does not apply.
    - `mcmc_mean`, `mcmc_sd`: the draws' moments.
    - `z_mean`, `z_sd`: draws minus fit, in Monte Carlo standard errors.
    - `r_hat`, `ess_bulk`: ArviZ's diagnostics.

    With learned values, the MAP is the highest mode of their posterior with the coefficients integrated out, in the
    units in which their priors are stated. The coefficients are at their mode given those values. That is not the joint
    mode, which `pm.find_MAP` seeks in the plain model. The MAP's distance from the mean fails no check. The check does
    fail if an optimiser on the PyMC model with `marginalize=True` finds a higher point, from the MAP or from the draws.
    """

    status: str
    table: pd.DataFrame
    trace: xr.DataTree
    _notes: Sequence[str]
    _footer: Sequence[str]
    _compared: Compared
    _is_off: Array
    """The mask of the rows whose draws differ from the fit by more than chance."""
    _is_in_summary: Array
    """The mask of the coefficients and the learned values."""

    def _leading_rows(self, most: int) -> Array:
        """The positions of the rows that matter most: any that fail, the learned values, and the coefficients."""
        is_wanted = self._is_off | self._is_in_summary
        largest_z = self.table[["z_mean", "z_sd"]].abs().fillna(np.inf).max(axis=1).to_numpy()
        order = np.lexsort([self._compared.is_gaussian, ~is_wanted, -np.where(self._is_off, largest_z, 0)])
        return np.sort(order[: min(most, is_wanted.sum() or most)])

    def _printout(self) -> Printout:
        rows = self._leading_rows(check_report.MOST_ROWS)
        return check_report.printout(self.status, self.table, self._compared, rows, self._notes, self._footer)

    def __repr__(self) -> str:
        return self._printout().text()

    def _repr_html_(self) -> str:
        return self._printout().html()


def check(fit: Fit, *, trace: Any = None, draws: int = 1000, chains: int = 4, rng: Seed = None) -> Check:
    """Compare `fit` with `trace`, or else with a fresh run of NUTS on the plain PyMC model."""
    import pandas as pd

    from bayes_wreg.pymc._explicit import joint_model

    draws = count(draws, "draws", traces.MIN_DRAWS)
    chains = count(chains, "chains")
    random = generator(rng)
    _require_checkable(fit)

    # An estimate on a boundary is 0 or infinite. The posterior, and so this model, is that of a point very near it.
    fixed = fit.problem.split(fit.learned.centre) if fit.learned.is_single else {}
    model = joint_model(fit.problem, fixed)
    tree = traces.as_tree(_run_nuts(fit, model, draws, chains, random) if trace is None else trace)

    with quietly():  # A moment that does not exist is reported below, not once for each form.
        compared, agreements = _compare_with_draws(fit, tree, random)
        forms = closed_forms(fit, compared)
        mode = map_estimate(fit, compared)
    rows = compared.rows
    columns = forms.columns | mode.columns | _mcmc_columns(compared.draws, agreements)
    table = pd.DataFrame(columns, index=list(rows)).reindex(columns=_COLUMNS)

    z_limit = limit(agreements)
    convergence_faults = _convergence_faults(agreements, rows, traces.divergences(tree))
    status, reasons = _status_and_reasons(
        forms.faults + mode.faults,
        convergence_faults,
        _departures(agreements, compared.variables, rows, z_limit),
        _furthest_comparison(agreements, z_limit),
    )
    held = [f"Optimised values are held fixed: {listed(list(fixed))}."] if fixed else []
    notes = [*reasons, *held, *mode.notes]
    footer = [*mode.footer, *forms.footer, *_heavy_tails(agreements, rows)]

    is_off = ~(table[["z_mean", "z_sd"]].abs() <= z_limit).all(axis=1).to_numpy() & (not convergence_faults)
    is_coefficient = compared.by_row([variable.name == fit.problem.w_name for variable in compared.variables])
    return Check(status, table, tree, notes, footer, compared, is_off, is_coefficient | ~compared.is_gaussian)


def _compare_with_draws(fit: Fit, tree: Any, rng: np.random.Generator) -> tuple[Compared, list[Agreement]]:
    variables = variables_of(fit)
    draws = [traces.draws_of(tree, variable.name, variable.axes) for variable in variables]
    distributions = [variable.distribution(fit) for variable in variables]
    claims = [_moments(distribution) for distribution in distributions]
    references = [None if fit.learned.is_single else _reference_draws(part, rng) for part in distributions]

    rows = np.array([row for variable in variables for row in variable.rows], dtype=object)
    moments = (_joined(claims, "mean"), _joined(claims, "sd"))
    compared = Compared(variables, distributions, draws, rows, *moments, is_made_of_draws=fit.learned.cdf is None)
    return compared, list(map(compare, draws, claims, references))


def _require_checkable(fit: Fit) -> None:
    fit.rows("check")
    if fit.linearised:
        fault = "check cannot test an optimised equation: its error bars are linearised, and the draws would not be."
        raise InputError(fault, cure='Leave out method="optimize".', argument="method")
    fit.problem.mean.require_checkable()


def _run_nuts(fit: Fit, model: Any, draws: int, chains: int, rng: np.random.Generator) -> Any:
    from bayes_wreg.pymc._sampling import sample

    return sample(
        model,
        draws=draws,
        chains=chains,
        rng=rng,
        progress=False,
        curved=bool(fit.problem.effects),
        start=chain_start(fit.solver, fit.learned.centre),
    )


def _joined(records: Sequence[Any], field: str) -> Array:
    """One field of each variable's record, end to end like the rows of the table."""
    return np.concatenate([getattr(record, field) for record in records])


def _moments(distribution: Distribution) -> Moments:
    mean_error, sd_error = distribution._monte_carlo_error()
    mean = np.ravel(distribution.mean)
    sd = np.ravel(distribution.sd)
    return Moments(mean, sd, np.reshape(distribution.cov, (len(sd), len(sd))), mean_error, sd_error)


def _reference_draws(distribution: Distribution, rng: np.random.Generator) -> Array:
    return distribution.sample(_REFERENCE_DRAWS, rng=rng).reshape(_REFERENCE_DRAWS, -1)


def _mcmc_columns(samples: list[Array], agreements: list[Agreement]) -> dict[str, Array]:
    draws = np.concatenate(samples, axis=-1)
    moments = {"mcmc_mean": draws.mean(axis=(0, 1)), "mcmc_sd": draws.std(axis=(0, 1))}
    return moments | {name: _joined(agreements, name) for name in ("z_mean", "z_sd", "r_hat", "ess_bulk")}


def _heavy_tails(agreements: list[Agreement], rows: Array) -> list[str]:
    compressed = rows[_joined(agreements, "compressed")]
    if not len(compressed):
        return []
    return [f"Heavy tails: the draws of {listed(compressed, 3)} are compared after an asinh transform."]


def _convergence_faults(agreements: list[Agreement], rows: Array, divergences: int | None) -> list[str]:
    """Why the chains cannot be trusted."""
    varies = ~_joined(agreements, "constant")
    unmixed = varies & ~(_joined(agreements, "r_hat") <= _MAX_R_HAT)
    few = varies & ~(np.minimum(_joined(agreements, "ess_bulk"), _joined(agreements, "ess_tail")) >= _MIN_ESS)
    faults = []
    if divergences:
        faults.append(
            f"The sampler diverged in {divergences:,} of its draws, so it may have missed part of the posterior."
        )
    if unmixed.any():
        faults.append(f"R-hat is above {_MAX_R_HAT} for {listed(rows[unmixed])}. Try more draws.")
    if few.any():
        faults.append(f"The bulk or tail ESS is below {_MIN_ESS} for {listed(rows[few])}. Try more draws.")
    return faults


def _departures(agreements: list[Agreement], variables: list[Variable], rows: Array, z_limit: float) -> list[str]:
    """Where the draws and the fit differ by more than chance."""
    pairs = [
        f"{variable.rows[first]} with {variable.rows[second]}"
        for agreement, variable in zip(agreements, variables, strict=True)
        for first, second in agreement.pairs
    ]
    faults = []
    for what, names in (("mean", rows), ("sd", rows), ("correlation", np.array(pairs, dtype=object))):
        z = np.abs(_joined(agreements, f"z_{what}"))
        is_off = ~(z <= z_limit)
        if is_off.any():
            faults.append(
                f"The draws' {what} differs from the fit's for {listed(names[is_off])}: "
                f"by up to {z[is_off].max():.1f} Monte Carlo standard errors, where the limit is {z_limit:.1f}."
            )
    return faults


def _furthest_comparison(agreements: list[Agreement], z_limit: float) -> str:
    """The sentence that a passing check prints."""
    n_comparisons = sum(agreement.n_comparisons for agreement in agreements)
    worst = max(np.abs(_joined(agreements, f"z_{what}")).max(initial=0) for what in ("mean", "sd", "correlation"))
    r_hat = np.nanmax(_joined(agreements, "r_hat"), initial=1.0)
    ess = np.nanmin(_joined(agreements, "ess_bulk"), initial=np.inf)
    return (
        f"The draws agree with the fit: the furthest of {n_comparisons:,} means, sds and correlations is off by "
        f"{worst:.1f} Monte Carlo standard errors, where the limit is {z_limit:.1f}. "
        f"R-hat <= {r_hat:.3f} and bulk ESS >= {ess:,.0f}."
    )


def _status_and_reasons(
    disagreements: list[str], convergence_faults: list[str], departures: list[str], if_passed: str
) -> tuple[str, list[str]]:
    """Poor chains excuse a departure of the draws, but no disagreement between exact computations."""
    if convergence_faults:
        status = "fail" if disagreements else "inconclusive"
        return status, disagreements + convergence_faults
    if disagreements or departures:
        return "fail", disagreements + departures
    return "pass", [if_passed]
