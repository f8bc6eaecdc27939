"""`check`: the primal, the dual, an optimiser's MAP and PyMC's draws, side by side, and whether they agree."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_wreg._common import EPS, Array, Seed, count, for_stdout, generator
from bayes_wreg._errors import InputError, listed, quietly
from bayes_wreg._infer import chain_start
from bayes_wreg._problem.query import Query
from bayes_wreg._results import traces
from bayes_wreg._results.agreement import Agreement, Moments, compare, limit
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.hyper import hyper_distributions
from bayes_wreg._results.predictive import Predictive

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_MAX_R_HAT = 1.01
_MIN_ESS = 400
"""With `_MAX_R_HAT`, the usual bounds for chains that can be trusted (Vehtari et al. 2021)."""
_EXACT = 1e-3
"""How far apart, in posterior sds, two computations without Monte Carlo error may be."""
_SLOW = 1e11
"""The number of components times the cube of the system's size, beyond which the other form is left out."""
_REFERENCE_DRAWS = 20_000
"""How many independent draws of the fit are used to find heavy tails, and to stand in for their moments."""
_ROUNDING = 64 * EPS
"""The relative difference that rounding alone may leave between two exact computations."""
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

    - `primal_mean`, `primal_sd`, `dual_mean`, `dual_sd`: the closed form. A form that does not apply, or would be too
      large or slow, is NaN, and the printout says why.
    - `map`: the optimiser's result; NaN where the posterior is a mixture.
    - `mcmc_mean`, `mcmc_sd`: the draws' moments.
    - `z_mean`, `z_sd`: draws minus fit, in Monte Carlo standard errors.
    - `r_hat`, `ess_bulk`: ArviZ's diagnostics.
    """

    status: str
    table: pd.DataFrame
    trace: xr.DataTree
    _remarks: tuple[str, ...] = ()
    _limit: float = np.nan
    """The largest |z| that passes."""

    def _formats(self) -> dict[str, Any]:
        formats = dict.fromkeys(_COLUMNS, "{:.5g}") | {"z_mean": "{:.2f}", "z_sd": "{:.2f}"}
        formats |= {"r_hat": "{:.3f}", "ess_bulk": "{:.0f}"}
        return {"formatters": {name: template.format for name, template in formats.items()}, "max_rows": 40}

    def __repr__(self) -> str:
        return for_stdout("\n".join([f"Check: {self.status}", self.table.to_string(**self._formats()), *self._remarks]))

    def _repr_html_(self) -> str:
        remarks = "".join(f"<li>{html.escape(remark)}</li>" for remark in self._remarks)
        table = self.table.to_html(**self._formats())
        return f"<div><p><b>Check: {html.escape(self.status)}</b></p>{table}<ul>{remarks}</ul></div>"


@dataclass(frozen=True)
class _Variable:
    """One variable of the trace: its axes there, and its rows in the table.

    Its `key` is a query if it is Gaussian within each component, and otherwise the name of a hyperparameter.
    """

    name: str
    axes: Mapping[str, Sequence[Any]]
    rows: Sequence[str]
    key: Query | str

    def distribution(self, fit: Fit) -> Distribution:
        return Predictive(fit, self.key) if isinstance(self.key, Query) else hyper_distributions(fit)[self.key]


def check(fit: Fit, *, trace: Any = None, draws: int = 1000, chains: int = 4, rng: Seed = None) -> Check:
    """Compare `fit` with `trace`, or else with a fresh run of NUTS on the plain PyMC model."""
    import pandas as pd

    from bayes_wreg.pymc._explicit import joint_model

    draws = count(draws, "draws", traces.MIN_DRAWS)
    chains = count(chains, "chains")
    random = generator(rng)
    _require_checkable(fit)
    learned = fit.learned
    variables = _variables(fit)

    # An estimate on a boundary is 0 or infinite. The posterior, and so this model, is that of a point very near it.
    fixed = fit.problem.split(learned.centre) if learned.is_single else {}
    notes = [f"Optimised values are held fixed: {listed(list(fixed))}."] if fixed else []
    model = joint_model(fit.problem, fixed)
    tree = traces.as_tree(_run_nuts(fit, model, draws, chains, random) if trace is None else trace)
    samples = [traces.draws_of(tree, variable.name, variable.axes) for variable in variables]

    with quietly():  # A moment that does not exist is reported below, not once for each form.
        distributions = [variable.distribution(fit) for variable in variables]
        claims = [_moments(distribution) for distribution in distributions]
        exact = _closed_form_columns(fit, variables, distributions, notes) | _map_column(fit, model, variables, notes)
        references = [None if learned.is_single else _reference_draws(part, random) for part in distributions]
    agreements = list(map(compare, samples, claims, references))

    rows = np.array([row for variable in variables for row in variable.rows], dtype=object)
    table = pd.DataFrame(exact | _mcmc_columns(samples, agreements), index=list(rows)).reindex(columns=_COLUMNS)
    compressed = _joined(agreements, "compressed")
    if compressed.any():
        notes.append(f"Heavy tails: z for {listed(rows[compressed])} compares an asinh transform, whose moments exist.")

    z_limit = limit(agreements)
    status, reasons = _status_and_reasons(
        _disagreements(exact, _joined(claims, "mean"), _joined(claims, "sd"), rows),
        _convergence_faults(agreements, rows, traces.divergences(tree)),
        _departures(agreements, variables, rows, z_limit),
        _furthest_comparison(agreements, z_limit),
    )
    return Check(status, table, tree, (*reasons, *notes), z_limit)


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


def _variables(fit: Fit) -> list[_Variable]:
    """All that is compared: the coefficients, the terms' values, and any hyperparameters that were integrated out."""
    problem = fit.problem
    variables = [_Variable(latent.name, latent.axes, latent.entry_names, latent.query) for latent in problem.latents]
    if not fit.learned.is_single:
        for parameter in (parameter for parameter in problem.parameters if parameter.is_shown):
            variables.append(_Variable(parameter.trace_name, parameter.axes, parameter.entry_names, parameter.name))
    return variables


def _moments(distribution: Distribution) -> Moments:
    mean_error, sd_error = distribution._monte_carlo_error()
    mean = np.ravel(distribution.mean)
    sd = np.ravel(distribution.sd)
    return Moments(mean, sd, np.reshape(distribution.cov, (len(sd), len(sd))), mean_error, sd_error)


def _reference_draws(distribution: Distribution, rng: np.random.Generator) -> Array:
    return distribution.sample(_REFERENCE_DRAWS, rng=rng).reshape(_REFERENCE_DRAWS, -1)


def _closed_form_columns(
    fit: Fit, variables: list[_Variable], distributions: list[Distribution], notes: list[str]
) -> dict[str, Array]:
    """The means and sds in the primal and in the dual form. For a form that is left out, `notes` gets the reason."""
    # Components that are solved in batches are solved in the primal, whatever the fit's form.
    fitted_form = "primal" if fit.solver.batched else fit.solver.form
    n_components = len(fit.active)

    columns: dict[str, Array] = {}
    for form, size in (("primal", len(fit.problem.coefficients.mean)), ("dual", fit.problem.data.n_rows)):
        try:
            in_form = distributions
            if form != fitted_form:
                other_fit = fit.in_form(form)
                if n_components * float(size) ** 3 > _SLOW:
                    times = f" for each of {n_components:,} components" if n_components > 1 else ""
                    system = f"{size:,}×{size:,} system{times}"
                    notes.append(f"The {form} form is left out as too slow: it solves a {system}.")
                    continue
                in_form = [variable.distribution(other_fit) for variable in variables]

            means = np.concatenate([np.ravel(distribution.mean) for distribution in in_form])
            sds = np.concatenate([np.ravel(distribution.sd) for distribution in in_form])
            columns |= {f"{form}_mean": means, f"{form}_sd": sds}
        except InputError as reason:
            notes.append(f"The {form} form is left out: {str(reason).removesuffix(reason.cure).strip()}")
    return columns


def _map_column(fit: Fit, model: Any, variables: list[_Variable], notes: list[str]) -> dict[str, Array]:
    """The mode that an optimiser finds in the PyMC model. If it is left out, `notes` gets the reason."""
    from bayes_wreg.pymc._mode import mode

    if not fit.learned.is_single:
        notes.append("There is no MAP to compare: this posterior is a mixture, whose mode is not its mean.")
        return {}

    optimum = mode(model, [variable.name for variable in variables])
    if optimum is None:
        notes.append("The MAP is left out: rounding in the plain PyMC model keeps the optimiser from settling.")
        return {}
    return {"map": np.concatenate(list(optimum.values()), axis=None)}


def _mcmc_columns(samples: list[Array], agreements: list[Agreement]) -> dict[str, Array]:
    draws = np.concatenate(samples, axis=-1)
    moments = {"mcmc_mean": draws.mean(axis=(0, 1)), "mcmc_sd": draws.std(axis=(0, 1))}
    return moments | {name: _joined(agreements, name) for name in ("z_mean", "z_sd", "r_hat", "ess_bulk")}


def _disagreements(exact: dict[str, Array], mean: Array, sd: Array, rows: Array) -> list[str]:
    """Where a computation without Monte Carlo error differs from the fit."""
    faults = []
    for column, values in exact.items():
        expected = sd if column.endswith("_sd") else mean
        allowed = _EXACT * np.where(np.isnan(sd), np.abs(expected), sd) + _ROUNDING * np.abs(expected)
        apart = (np.abs(values - expected) > allowed) | (np.isnan(values) != np.isnan(expected))
        if apart.any():
            faults.append(f"{column} differs from the fit by over {_EXACT:g} posterior sds for {listed(rows[apart])}.")
    return faults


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


def _departures(agreements: list[Agreement], variables: list[_Variable], rows: Array, z_limit: float) -> list[str]:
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
    return (
        f"Of {n_comparisons:,} means, sds and correlations, the furthest is "
        f"{worst:.1f} Monte Carlo standard errors from the draws; the limit is {z_limit:.1f}."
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
