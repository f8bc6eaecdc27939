"""A posterior as draws in an `xarray.DataTree`, for ArviZ.

This module assembles the tree. `export_groups` decides which groups it has, `export_posterior` draws those that depend
on the posterior, and `export_prior` those that depend on the prior.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from bayes_wreg._common import Seed, choice, count, generator
from bayes_wreg._data.groupings import UnseenLevelError
from bayes_wreg._data.observe import observe_new
from bayes_wreg._data.records import Observations
from bayes_wreg._data.stated_errors import can_state_noise
from bayes_wreg._errors import InputError
from bayes_wreg._priors.parameter import own_name, trace_labels
from bayes_wreg._results.export_groups import choose_groups, require_memory_for
from bayes_wreg._results.export_posterior import PosteriorDraws, draw_posterior
from bayes_wreg._results.export_prior import draw_prior, draw_prior_predictive, log_prior
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.variables import (
    Axes,
    Variables,
    by_term,
    dataset,
    free_name,
    hyperparameter_variables,
    input_variables,
)

_NEED_POSTERIOR_DRAWS = {"posterior", "log_likelihood", "posterior_predictive", "log_prior"}
_HOLD_COEFFICIENTS = {"posterior", "prior", "log_prior"}

Tree = dict[str, Variables]
"""The variables of each group."""


@dataclass(frozen=True)
class _Naming:
    """What the tree calls the response and its mean, and how it labels the fitted rows.

    Under names="formula" the posterior also holds the mean at the fitted rows, which `includes_mean` says.
    """

    response: str
    mean: str
    row_axis: Axes
    includes_mean: bool


@dataclass(frozen=True)
class _NewRows:
    """The rows to predict at. Measurements can be drawn there only if their noise is known."""

    data: Observations
    row_axis: Axes
    noise_is_known: bool


def to_datatree(
    fit: Fit, draws: int, chains: int, rng: Seed, groups: Sequence[str] | str | None, predictions: Any, names: str
) -> xr.DataTree:
    """The result of `Posterior.to_datatree`."""
    draws = count(draws, "draws")
    chains = count(chains, "chains")
    n_draws = draws * chains
    by_formula = choice(names, "names", ("plain", "formula")) == "formula"
    naming = _naming(fit, by_formula)
    new_rows = None if predictions is None else _new_rows(fit, predictions, by_formula)

    chosen = choose_groups(fit, groups)
    require_memory_for(fit, chosen, n_draws, _further_values(fit, naming, new_rows))

    # A stream for each group, so that choosing groups does not change the draws in any.
    posterior_rng, noise_rng, prior_rng, new_rng = np.random.default_rng(generator(rng).integers(2**63)).spawn(4)

    tree = _data_groups(fit, chosen, naming)
    if new_rows is not None or _NEED_POSTERIOR_DRAWS.intersection(chosen):
        posterior = draw_posterior(fit, draws, chains, posterior_rng)
        fit = posterior.fit
        tree |= _posterior_groups(posterior, chosen, naming, noise_rng)
        if new_rows is not None:
            tree |= _prediction_groups(posterior, new_rows, naming, new_rng)
            chosen += ["predictions", "predictions_constant_data"]
    if "prior" in chosen or "prior_predictive" in chosen:
        tree |= _prior_groups(fit, chosen, naming, n_draws, prior_rng)

    if by_formula:
        for group in _HOLD_COEFFICIENTS.intersection(tree):
            tree[group] = by_term(tree[group], fit.problem)

    sample_axes = {"chain": np.arange(chains), "draw": np.arange(draws)}
    datasets = {group: dataset(tree[group], {} if group.endswith("_data") else sample_axes) for group in chosen}
    return xr.DataTree.from_dict(datasets)


def _naming(fit: Fit, by_formula: bool) -> _Naming:
    data = fit.problem.data
    mean = own_name("mu", fit.problem.parameters)
    response = free_name(data.design.response_name, ["obs", mean]) if by_formula else "y"
    if not isinstance(data, Observations):
        return _Naming(response, mean, row_axis={}, includes_mean=False)

    labels: Any = trace_labels(data.labels) if by_formula and data.labels else data.rows
    return _Naming(response, mean, row_axis={"obs": labels}, includes_mean=by_formula)


def _new_rows(fit: Fit, table: Any, by_formula: bool) -> _NewRows:
    """Read the table of `predictions`, with its errors if it states them as the fitted table did."""
    design = fit.problem.data.design
    stated = fit.problem.data.noise

    data = observe_new(design.source(table, response=False))
    try:
        fit.problem.query(data)
    except UnseenLevelError as error:
        cure = "Draw those rows with post.predict(table, new_levels=True).sample(size)."
        raise InputError(*error._fault, cure=cure, argument="predictions") from None

    try:
        data = observe_new(design.source(table, response=False), dict(stated.columns), stated)
        noise_is_known = True
    except InputError:
        if stated.argument in stated.columns and can_state_noise(table, stated.columns):
            raise  # The table has the columns, so the fault is in their values.
        noise_is_known = False

    index = getattr(table, "index", None) if by_formula and hasattr(table, "iloc") else None
    labels: Any = trace_labels(index.tolist()) if index is not None and index.is_unique else data.rows
    return _NewRows(data, {"obs": labels}, noise_is_known)


def _further_values(fit: Fit, naming: _Naming, new_rows: _NewRows | None) -> int:
    """How many means and predictions each draw holds."""
    n_values = fit.problem.data.n_rows if naming.includes_mean else 0
    if new_rows is not None:
        n_values += 2 * new_rows.data.n_rows
    return n_values


def _data_groups(fit: Fit, chosen: list[str], naming: _Naming) -> Tree:
    tree: Tree = {}
    if "observed_data" in chosen:
        tree["observed_data"] = {naming.response: (naming.row_axis, fit.problem.rows.response)}
    if "constant_data" in chosen:
        tree["constant_data"] = input_variables(fit.problem.rows, naming.row_axis)
    return tree


def _posterior_groups(posterior: PosteriorDraws, chosen: list[str], naming: _Naming, rng: np.random.Generator) -> Tree:
    fit = posterior.fit

    unknowns: Variables = {}
    for latent in fit.problem.latents:
        axes = naming.row_axis if "obs" in latent.axes else latent.axes
        unknowns[latent.name] = (axes, posterior.latents[latent.name])
    unknowns |= hyperparameter_variables(fit, posterior.points)
    if naming.includes_mean and "posterior" in chosen:
        unknowns[naming.mean] = (naming.row_axis, posterior.mean_at(fit.problem.rows))

    tree: Tree = {"posterior": unknowns}
    if "log_likelihood" in chosen:
        tree["log_likelihood"] = {naming.response: (naming.row_axis, posterior.log_likelihood())}
    if "posterior_predictive" in chosen:
        tree["posterior_predictive"] = {naming.response: (naming.row_axis, posterior.replicated_response(rng))}
    if "log_prior" in chosen:
        tree["log_prior"] = log_prior(fit, posterior.points, posterior.latents.get(fit.problem.w_name))
    return tree


def _prediction_groups(
    posterior: PosteriorDraws, new_rows: _NewRows, naming: _Naming, rng: np.random.Generator
) -> Tree:
    mean = posterior.predicted_mean(new_rows.data, rng)
    predictions: Variables = {naming.mean: (new_rows.row_axis, mean)}
    if new_rows.noise_is_known:
        predictions[naming.response] = (new_rows.row_axis, posterior.measured_at(new_rows.data, mean, rng))
    return {"predictions": predictions, "predictions_constant_data": input_variables(new_rows.data, new_rows.row_axis)}


def _prior_groups(fit: Fit, chosen: list[str], naming: _Naming, n_draws: int, rng: np.random.Generator) -> Tree:
    problem = fit.problem
    points, w = draw_prior(fit, n_draws, rng)

    names = problem.data.design.coef_names[: problem.data.design.n_shown]
    unknowns: Variables = {problem.w_name: ({"coef": names}, w[:, : len(names)])} if names else {}
    tree: Tree = {"prior": unknowns | hyperparameter_variables(fit, points)}
    if "prior_predictive" in chosen:
        tree["prior_predictive"] = {naming.response: (naming.row_axis, draw_prior_predictive(fit, points, w, rng))}
    return tree
