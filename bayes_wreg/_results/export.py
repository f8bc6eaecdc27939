"""A posterior as draws in an `xarray.DataTree`, for ArviZ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from bayes_wreg._common import Array, Seed, choice, count, generator, require_memory
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError
from bayes_wreg._infer import Options, infer
from bayes_wreg._linalg.compensated import Double, times
from bayes_wreg._parts.problem import Problem
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.hyper import values_at

GROUPS = ("posterior", "log_likelihood", "posterior_predictive", "observed_data", "prior")
_PER_ROW = ("log_likelihood", "posterior_predictive", "observed_data")

_Variables = dict[str, tuple[Mapping[str, Sequence[Any]], Array]]
"""By name: the axes with their labels, and the values."""


def _has_prior(fit: Fit) -> bool:
    prior, is_single = fit.problem.coefficients, fit.learned.is_single
    proper = is_single or all(each.is_proper for each in fit.problem.parameters)
    return proper and not prior.flat.any() and bool(len(prior.mean) or not is_single)


def _chosen_groups(fit: Fit, groups: Sequence[str] | str | None, total: int) -> list[str]:
    data = fit.problem.data
    if groups is None:
        has_rows = isinstance(data, Observations)
        chosen = [
            name for name in GROUPS if (has_rows or name not in _PER_ROW) and (name != "prior" or _has_prior(fit))
        ]
    else:
        chosen = [choice(name, "Each of groups", GROUPS) for name in ([groups] if isinstance(groups, str) else groups)]
    if "prior" in chosen and not _has_prior(fit):
        raise InputError(
            "There is no prior group to draw: a prior is flat, or absent.",
            cure="Give proper priors, or leave it out.",
            argument="groups",
        )
    for name in set(chosen) & set(_PER_ROW):
        fit.rows(f"The {name} group")
    wide, size = (
        sum(name in chosen for name in _PER_ROW[:2]),
        sum(len(each.entry_names) for each in fit.problem.latents),
    )
    require_memory(
        total * ((wide + 3.0 * bool(wide)) * data.n_rows + 3.0 * size),
        f"Exporting {total:,} draws of {data.n_rows:,} rows and {len(data.design.coef_names):,} coefficients",
        'Pass groups=["posterior"] or fewer draws; post.loo() needs no draws.',
    )
    return chosen


def _ordered_components(fit: Fit, draws: int, chains: int, rng: np.random.Generator) -> tuple[Fit, Array]:
    """A component for each draw. Chains keep their order, and are run afresh if the fit's are too short or too few."""
    learned = fit.learned
    if learned.chains and (chains > learned.chains or draws > len(learned.weights) // learned.chains):
        method = "nuts" if learned.method == "nuts" else "auto"
        learned = infer(fit.solver, Options(fit.solver.form, method, rng, draws, chains, None))
        fit = replace(fit, learned=learned)
    if not learned.chains:
        return fit, fit.choose(chains * draws, rng)
    return fit, np.arange(len(learned.weights)).reshape(learned.chains, -1)[:chains, :draws].ravel()


def _hyperparameters(fit: Fit, points: Array) -> _Variables:
    # An optimised value has no draws: a constant would be reported as known exactly.
    values, parameters = fit.problem.split(points), () if fit.learned.is_single else fit.problem.parameters
    return {each.trace_name: (each.axes, values[each.name]) for each in parameters}


def _prior(fit: Fit, total: int, rng: np.random.Generator) -> _Variables:
    problem, points = fit.problem, np.tile(fit.learned.centre, (total, 1))
    for each in () if fit.learned.is_single else problem.parameters:
        points[:, problem.entries[each.name]] = each.draw(rng, total)
    w, names = problem.coefficients.draw(problem.split(points), total, rng), problem.data.design.coef_names
    return ({"w": ({"coef": names}, w)} if names else {}) | _hyperparameters(fit, points)


def _curve(problem: Problem, drawn: Mapping[str, Array], total: int) -> Array:
    """Draws of the mean at the fitted rows."""
    data, w = problem.rows, drawn.get("w", np.empty((total, 0)))
    curve = times(data.X, Double(w[0]), "w" in drawn).hi + times(data.X, Double((w - w[0]).T), precise=False).hi.T
    curve += data.offset
    for term in problem.terms:
        curve = term.curve(drawn, data, curve)
    return curve


def _dataset(variables: _Variables, leading: Mapping[str, Array]) -> xr.Dataset:
    arrays, labels = {}, dict(leading)
    for name, (axes, values) in variables.items():
        labels |= {dim: np.asarray(each) for dim, each in axes.items()}
        arrays[name] = ((*leading, *axes), values.reshape([len(labels[dim]) for dim in (*leading, *axes)]))
    return xr.Dataset(arrays, labels, {"inference_library": "bayes_wreg", "sample_dims": list(leading)})


def to_datatree(fit: Fit, draws: int, chains: int, rng: Seed, groups: Sequence[str] | str | None) -> xr.DataTree:
    draws, chains = count(draws, "draws"), count(chains, "chains")
    total, problem = draws * chains, fit.problem
    chosen = _chosen_groups(fit, groups, total)
    # A stream for each group, so that choosing groups does not change the draws in any.
    main_rng, noise_rng, prior_rng = np.random.default_rng(generator(rng).integers(2**63)).spawn(3)
    obs: Any = {"obs": problem.data.rows} if isinstance(problem.data, Observations) else {}

    tree: dict[str, _Variables] = {}
    if set(chosen) - {"observed_data", "prior"}:
        fit, components = _ordered_components(fit, draws, chains, main_rng)
        points = values_at(fit.learned, components, main_rng)
        ends = np.cumsum([len(each.entry_names) for each in problem.latents])
        parts = np.hsplit(fit.draw(problem.latent_query, components, main_rng), ends[:-1])
        drawn = {each.name: part for each, part in zip(problem.latents, parts, strict=True)}
        tree["posterior"] = {each.name: (each.axes, drawn[each.name]) for each in problem.latents}
        tree["posterior"] |= _hyperparameters(fit, points)
    if {"log_likelihood", "posterior_predictive"} & set(chosen):
        curve, likelihood = _curve(problem, drawn, total), problem.likelihood
    if "log_likelihood" in chosen:
        # Where rows correlate, G is factored for each distinct point, so the nodes stand in for the draws around them.
        at = points if likelihood.stated.covariance.uncorrelated.all() else fit.learned.points[components]
        tree["log_likelihood"] = {"y": (obs, likelihood.log_density(problem.split(at), problem.rows.response - curve))}
    if "posterior_predictive" in chosen:
        tree["posterior_predictive"] = {"y": (obs, curve + likelihood.draw(problem.split(points), total, noise_rng))}
    if "observed_data" in chosen:
        tree["observed_data"] = {"y": (obs, problem.rows.response)}
    if "prior" in chosen:
        tree["prior"] = _prior(fit, total, prior_rng)
    leading = {"chain": np.arange(chains), "draw": np.arange(draws)}
    return xr.DataTree.from_dict(
        {name: _dataset(tree[name], {} if name == "observed_data" else leading) for name in chosen}
    )
