"""`check`: the primal, the dual, an optimiser's MAP and PyMC's draws, side by side, with a verdict."""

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
_EXACT = 1e-3
"""How far apart, in posterior sds, two computations without Monte Carlo error may be."""
_SLOW = 1e11
"""The number of components times the cube of the system's size, beyond which the other form is left out."""
_REFERENCE_DRAWS = 20_000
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
    error. Sds are compared on the log scale and correlations on Fisher's. The limit on |z| is a Bonferroni bound at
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
        return {"formatters": {name: each.format for name, each in formats.items()}, "max_rows": 40}

    def __repr__(self) -> str:
        return for_stdout("\n".join([f"Check: {self.status}", self.table.to_string(**self._formats()), *self._remarks]))

    def _repr_html_(self) -> str:
        remarks = "".join(f"<li>{html.escape(remark)}</li>" for remark in self._remarks)
        table = self.table.to_html(**self._formats())
        return f"<div><p><b>Check: {html.escape(self.status)}</b></p>{table}<ul>{remarks}</ul></div>"


@dataclass(frozen=True)
class _Variable:
    """One variable of the trace: its axes there, and its rows in the table."""

    name: str
    axes: Mapping[str, Sequence[Any]]
    rows: Sequence[str]
    key: Query | str

    def of(self, fit: Fit) -> Distribution:
        return Predictive(fit, self.key) if isinstance(self.key, Query) else hyper_distributions(fit)[self.key]


def check(fit: Fit, *, trace: Any = None, draws: int = 1000, chains: int = 4, rng: Seed = None) -> Check:
    """Compare `fit` with `trace`, or else with a fresh run of NUTS on the plain PyMC model."""
    import pandas as pd

    from bayes_wreg.pymc._explicit import joint_model
    from bayes_wreg.pymc._sampling import sample

    draws, chains, random = count(draws, "draws", traces.MIN_DRAWS), count(chains, "chains"), generator(rng)
    fit.rows("check")
    if fit.linearised:
        fault = "check cannot test an optimised equation: its error bars are linearised, and the draws would not be."
        raise InputError(fault, cure='Leave out method="optimize".', argument="method")
    for term in fit.problem.terms:
        term.require_checkable()
    problem, learned, variables = fit.problem, fit.learned, _variables(fit)
    # An estimate on a boundary is 0 or infinite. The posterior, and so this model, is that of a point very near it.
    fixed = problem.split(learned.centre) if learned.is_single else {}
    model = joint_model(problem, fixed)
    if trace is None:
        trace = sample(
            model,
            draws=draws,
            chains=chains,
            rng=random,
            progress=False,
            curved=bool(problem.rows.groupings),
            start=chain_start(fit.solver, learned.centre),
        )
    tree = traces.as_tree(trace)
    samples = [traces.draws_of(tree, variable.name, variable.axes) for variable in variables]

    notes = [f"Optimised values are held fixed: {listed(list(fixed))}."] if fixed else []
    with quietly():  # A moment that does not exist is reported below, not once for each form.
        own = [variable.of(fit) for variable in variables]
        claims = [_claim(distribution) for distribution in own]
        exact = _forms(fit, variables, own, notes) | _map(fit, model, variables, notes)
        references = [None if learned.is_single else _reference(each, random) for each in own]
    parts = [compare(*each) for each in zip(samples, claims, references, strict=True)]

    rows = np.array([row for variable in variables for row in variable.rows], dtype=object)
    joined = np.concatenate(samples, axis=-1)
    columns = exact | {"mcmc_mean": joined.mean(axis=(0, 1)), "mcmc_sd": joined.std(axis=(0, 1))}
    columns |= {name: _joined(parts, name) for name in ("z_mean", "z_sd", "r_hat", "ess_bulk")}
    table = pd.DataFrame(columns, index=list(rows)).reindex(columns=_COLUMNS)

    if (compressed := _joined(parts, "compressed")).any():
        notes.append(f"Heavy tails: z for {listed(rows[compressed])} compares an asinh transform, whose moments exist.")
    bound = limit(parts)
    status, reasons = _verdict(
        _disagreements(exact, _joined(claims, "mean"), _joined(claims, "sd"), rows),
        _doubts(parts, rows, traces.divergences(tree)),
        _departures(parts, variables, rows, bound),
        _agreement(parts, bound),
    )
    return Check(status, table, tree, (*reasons, *notes), bound)


def _joined(records: Sequence[Any], field: str) -> Array:
    return np.concatenate([getattr(record, field) for record in records])


def _variables(fit: Fit) -> list[_Variable]:
    found = [_Variable(each.name, each.axes, each.entry_names, each.query) for each in fit.problem.latents]
    if not fit.learned.is_single:
        found += [_Variable(each.trace_name, each.axes, each.entry_names, each.name) for each in fit.problem.parameters]
    return found


def _claim(distribution: Distribution) -> Moments:
    mean_error, sd_error = distribution._monte_carlo_error()
    mean, sd = np.ravel(distribution.mean), np.ravel(distribution.sd)
    return Moments(mean, sd, np.reshape(distribution.cov, (len(sd), len(sd))), mean_error, sd_error)


def _reference(distribution: Distribution, rng: np.random.Generator) -> Array:
    return distribution.sample(_REFERENCE_DRAWS, rng=rng).reshape(_REFERENCE_DRAWS, -1)


def _forms(fit: Fit, variables: list[_Variable], own: list[Distribution], notes: list[str]) -> dict[str, Array]:
    """The means and sds in each form that can be had."""
    columns: dict[str, Array] = {}
    components = len(fit.active)
    for form, size in (("primal", len(fit.problem.coefficients.mean)), ("dual", fit.problem.data.n_rows)):
        # Components that are solved in batches are solved in the primal, whatever the fit's form.
        is_own = form == ("primal" if fit.solver.batched else fit.solver.form)
        try:
            solved = fit if is_own else fit.in_form(form)
            if not is_own and components * float(size) ** 3 > _SLOW:
                times = f" for each of {components:,} components" if components > 1 else ""
                notes.append(f"The {form} form is left out as too slow: it solves a {size:,}×{size:,} system{times}.")
                continue
            found = own if is_own else [variable.of(solved) for variable in variables]
            columns |= {f"{form}_{m}": np.concatenate([np.ravel(getattr(d, m)) for d in found]) for m in ("mean", "sd")}
        except InputError as reason:
            notes.append(f"The {form} form is left out: {str(reason).removesuffix(reason.cure).strip()}")
    return columns


def _map(fit: Fit, model: Any, variables: list[_Variable], notes: list[str]) -> dict[str, Array]:
    from bayes_wreg.pymc._mode import mode

    if not fit.learned.is_single:
        notes.append("There is no MAP to compare: this posterior is a mixture, whose mode is not its mean.")
    elif (found := mode(model, [variable.name for variable in variables])) is None:
        notes.append("The MAP is left out: rounding in the plain PyMC model keeps the optimiser from settling.")
    else:
        return {"map": np.concatenate(list(found.values()), axis=None)}
    return {}


def _disagreements(exact: dict[str, Array], mean: Array, sd: Array, rows: Array) -> list[str]:
    found = []
    for column, values in exact.items():
        expected = sd if column.endswith("_sd") else mean
        allowed = _EXACT * np.where(np.isnan(sd), np.abs(expected), sd) + 64 * EPS * np.abs(expected)
        apart = (np.abs(values - expected) > allowed) | (np.isnan(values) != np.isnan(expected))
        if apart.any():
            found.append(f"{column} differs from the fit by over {_EXACT:g} posterior sds for {listed(rows[apart])}.")
    return found


def _doubts(parts: list[Agreement], rows: Array, divergences: int | None) -> list[str]:
    """Why the chains cannot be trusted."""
    varies = ~_joined(parts, "constant")
    unmixed = varies & ~(_joined(parts, "r_hat") <= _MAX_R_HAT)
    few = varies & ~(np.minimum(_joined(parts, "ess_bulk"), _joined(parts, "ess_tail")) >= _MIN_ESS)
    found = []
    if divergences:
        found.append(
            f"The sampler diverged in {divergences:,} of its draws, so it may have missed part of the posterior."
        )
    if unmixed.any():
        found.append(f"R-hat is above {_MAX_R_HAT} for {listed(rows[unmixed])}. Try more draws.")
    if few.any():
        found.append(f"The bulk or tail ESS is below {_MIN_ESS} for {listed(rows[few])}. Try more draws.")
    return found


def _departures(parts: list[Agreement], variables: list[_Variable], rows: Array, bound: float) -> list[str]:
    """Where the draws and the fit differ by more than chance."""
    pairs = [
        f"{variable.rows[first]} with {variable.rows[second]}"
        for part, variable in zip(parts, variables, strict=True)
        for first, second in part.pairs
    ]
    found = []
    for what, names in (("mean", rows), ("sd", rows), ("correlation", np.array(pairs, dtype=object))):
        z = np.abs(_joined(parts, f"z_{what}"))
        if (off := ~(z <= bound)).any():
            found.append(
                f"The draws' {what} differs from the fit's for {listed(names[off])}: "
                f"by up to {z[off].max():.1f} Monte Carlo standard errors, where the limit is {bound:.1f}."
            )
    return found


def _agreement(parts: list[Agreement], bound: float) -> str:
    worst = max(np.abs(_joined(parts, f"z_{what}")).max(initial=0) for what in ("mean", "sd", "correlation"))
    return (
        f"Of {sum(part.n_comparisons for part in parts):,} means, sds and correlations, the furthest is "
        f"{worst:.1f} Monte Carlo standard errors from the draws; the limit is {bound:.1f}."
    )


def _verdict(disagreements: list[str], doubts: list[str], departures: list[str], agreed: str) -> tuple[str, list[str]]:
    """Poor chains excuse a departure of the draws, but no disagreement between exact computations."""
    if doubts:
        return "fail" if disagreements else "inconclusive", disagreements + doubts
    return ("fail", disagreements + departures) if disagreements or departures else ("pass", [agreed])
