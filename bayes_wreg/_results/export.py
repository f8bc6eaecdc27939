"""A posterior as draws in an `xarray.DataTree`, for ArviZ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from bayes_wreg._common import Array, Seed, choice, count, generator, require_memory, slices
from bayes_wreg._data.groupings import UnseenLevelError
from bayes_wreg._data.observe import observe_new
from bayes_wreg._data.records import Observations
from bayes_wreg._data.stated_errors import can_state_noise
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._infer import Options, infer
from bayes_wreg._likelihoods.likelihood import log_gaussian, log_normal
from bayes_wreg._linalg.compensated import Double, times
from bayes_wreg._priors.families import Flat
from bayes_wreg._priors.parameter import Parameter, own_name, trace_labels
from bayes_wreg._problem.query import COEFFICIENTS
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.hyper import values_at
from bayes_wreg._results.predictive import Predictive
from bayes_wreg._results.variables import Variables, by_term, dataset, free_name, input_variables

_DRAWN_PER_ROW = ("log_likelihood", "posterior_predictive", "prior_predictive")
_PER_ROW = (*_DRAWN_PER_ROW, "observed_data", "constant_data")
_DEFAULT = (
    "posterior",
    "log_likelihood",
    "posterior_predictive",
    "observed_data",
    "prior",
    "log_prior",
    "constant_data",
)


def _improper(fit: Fit, group: str) -> InputError | None:
    """Why nothing can be drawn from the prior, if so."""
    names, flat = fit.problem.data.design.coef_names, fit.problem.coefficients.flat
    fault = f"There is no {group} group to draw, since the prior is flat for "
    if group == "prior_predictive" and fit.learned.population_mean is not None:
        return InputError(f"{fault}the mean of the true inputs.", cure="Leave it out.", argument="input_sd")
    if flat.any():
        culprits = [name for name, is_flat in zip(names, flat, strict=True) if is_flat]
        cure = ("Give each a proper one with ", Argument("prior_sd"), f", as in prior_sd={{{culprits[0]!r}: 10, …}}.")
        return InputError(f"{fault}{listed(culprits)}.", cure=cure, argument="prior_sd")
    if not fit.learned.is_single and (culprits := [each.name for each in fit.problem.parameters if not each.is_proper]):
        cure = ("Give ", Argument(culprits[0]), " a proper one, such as bw.HalfNormal(1).")
        return InputError(f"{fault}{listed(culprits)}.", cure=cure, argument=culprits[0])
    return None


def _chosen_groups(fit: Fit, groups: Sequence[str] | str | None, total: int, further_rows: int) -> list[str]:
    data = fit.problem.data
    priors = {prior for each in fit.problem.parameters for prior in each.priors}
    has_unknowns = bool(data.design.coef_names) or bool(_drawn(fit))
    if groups is None:
        absent = {*(() if isinstance(data, Observations) else _PER_ROW)}
        absent |= {"prior"} if not has_unknowns or _improper(fit, "prior") else set()
        if fit.problem.coefficients.flat.all() and (fit.learned.is_single or priors <= {Flat()}):
            absent.add("log_prior")  # It is constant, which ArviZ cannot take.
        chosen = [name for name in _DEFAULT if name not in absent]
    else:
        asked = [groups] if isinstance(groups, str) else groups
        chosen = [choice(name, "Each of groups", (*_DEFAULT, "prior_predictive")) for name in asked]
    for name in chosen:
        if name.startswith("prior") and (error := _improper(fit, name)):
            raise error
        if name in ("prior", "log_prior") and not has_unknowns:
            fault = f"There is no {name} group to draw: the model has no coefficient or integrated value."
            raise InputError(fault, cure="Leave it out.", argument="groups")
        if name in _PER_ROW:
            fit.rows(f"The {name} group")
    wide = sum(name in chosen for name in _DRAWN_PER_ROW)
    size = further_rows + sum(len(each.entry_names) for each in fit.problem.latents)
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


def _drawn(fit: Fit) -> list[Parameter]:
    # A value that is plugged in has no draws: a constant would be reported as known exactly.
    return [each for each in fit.problem.parameters if each.in_mean or not fit.learned.is_single]


def _hyperparameters(fit: Fit, points: Array) -> Variables:
    values = fit.problem.split(points)
    return {each.trace_name: (each.axes, values[each.name]) for each in _drawn(fit)}


def _prior(fit: Fit, total: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Draws of the hyperparameters and of w."""
    problem, points = fit.problem, np.tile(fit.learned.centre, (total, 1))
    for each in _drawn(fit):
        points[:, problem.entries[each.name]] = each.draw(rng, total)
    return points, problem.coefficients.draw(problem.split(points), total, rng)


def _prior_predictive(fit: Fit, points: Array, w: Array, rng: np.random.Generator) -> Array:
    problem, data = fit.problem, fit.problem.rows
    y, values = w @ data.dense_X.T + data.offset, problem.split(points)
    for term in problem.terms:
        y = y if term.is_random else term.curve({**values, problem.w_name: w}, data, y)
    y = y + problem.likelihood.draw(values, len(w), rng)
    if any(term.is_random for term in problem.terms):
        for rows in slices(len(w), len(w) if (points == points[0]).all() else 1):
            y[rows] += fit.solver.draw_terms(points[rows.start], len(y[rows]), rng)
    return y


def _log_prior(fit: Fit, points: Array, w: Array | None) -> Variables:
    """Of w given the hyperparameters, and of each of those. A flat prior has density 1."""
    problem, prior = fit.problem, fit.problem.coefficients
    found: Variables = {}
    if w is not None and prior.values.ndim == 1:
        precision = np.where(prior.flat, 1.0, prior.diagonal(problem.split(points)))
        each = np.where(prior.flat, 0.0, log_normal(w - prior.mean, 1 / precision))
        found[problem.w_name] = {"coef": problem.data.design.coef_names}, each
    elif w is not None:
        H, proper, away = prior.fixed, np.flatnonzero(~prior.flat), w - prior.mean
        logdet = np.linalg.slogdet(prior.values[np.ix_(proper, proper)])[1] * (1 if prior.is_covariance else -1)
        found[problem.w_name] = {}, log_gaussian(logdet, np.sum(away * H.times(away.T).T, axis=1), len(proper))
    for one in _drawn(fit):
        found[one.trace_name] = {}, one.log_prior(points[:, problem.entries[one.name]])
    return found


def _new_rows(fit: Fit, X: Any) -> tuple[Observations, bool]:
    """The rows to predict at, and whether their noise is known."""
    design, stated = fit.problem.data.design, fit.problem.data.noise
    rows = observe_new(design.source(X, response=False))
    try:
        fit.problem.query(rows)
    except UnseenLevelError as error:
        cure = "Draw those rows with post.predict(table, new_levels=True).sample(size)."
        raise InputError(*error._fault, cure=cure, argument="predictions") from None
    try:
        return observe_new(design.source(X, response=False), dict(stated.columns), stated), True
    except InputError:
        if stated.argument in stated.columns and can_state_noise(X, stated.columns):
            raise
        return rows, False


def _linear_part(data: Observations, w: Array) -> Array:
    curve = times(data.X, Double(w[0]), w.size > 0).hi + times(data.X, Double((w - w[0]).T), precise=False).hi.T
    return curve + data.offset


def _unknowns(fit: Fit, components: Array, widening: Array, rng: np.random.Generator) -> tuple[Array, dict[str, Array]]:
    """Joint draws of the hyperparameters, and of each of the problem's `latents`."""
    problem, points = fit.problem, values_at(fit.learned, components, rng)
    query = problem.latent_query
    if fit.linearised:
        query = Predictive(fit).query_of([*problem.data.design.coef_names, *fit.linearised])
    *parts, theta = np.hsplit(
        fit.draw(query, components, rng, widening),
        np.cumsum([len(each.entry_names) for each in problem.latents], dtype=int),
    )
    points[:, points.shape[1] - theta.shape[1] :] = theta
    return points, {each.name: part for each, part in zip(problem.latents, parts, strict=True)}


def _curve(fit: Fit, data: Observations, points: Array, drawn: Mapping[str, Array]) -> Array:
    """Draws of the mean: at the fitted rows, or at any rows unless a term has latents."""
    problem, w = fit.problem, drawn.get(fit.problem.w_name, points[:, :0])
    if fit.linearised:
        centre, mean_w = problem.split(fit.learned.centre), fit.central.mean(COEFFICIENTS)
        return problem.terms[0].tangent(centre, problem.split(points), w, mean_w, data)
    curve, drawn = _linear_part(data, w), {**problem.split(points), **drawn}
    for term in problem.terms:
        curve = term.curve(drawn, data, curve)
    return curve


def to_datatree(
    fit: Fit, draws: int, chains: int, rng: Seed, groups: Sequence[str] | str | None, predictions: Any, names: str
) -> xr.DataTree:
    draws, chains = count(draws, "draws"), count(chains, "chains")
    total, problem, data = draws * chains, fit.problem, fit.problem.data
    by_formula = choice(names, "names", ("plain", "formula")) == "formula"
    new, noisy = (None, False) if predictions is None else _new_rows(fit, predictions)
    has_mu = by_formula and isinstance(data, Observations)
    chosen = _chosen_groups(fit, groups, total, has_mu * data.n_rows + (0 if new is None else 2 * new.n_rows))
    # A stream for each group, so that choosing groups does not change the draws in any.
    main_rng, noise_rng, prior_rng, new_rng = np.random.default_rng(generator(rng).integers(2**63)).spawn(4)
    obs: Any = {"obs": data.rows} if isinstance(data, Observations) else {}
    if has_mu and (labels := problem.rows.labels):
        obs = {"obs": trace_labels(labels)}
    mu_name = own_name("mu", problem.parameters)
    y = free_name(data.design.response_name, ["obs", mu_name]) if by_formula else "y"

    tree: dict[str, Variables] = {}
    if new is not None or {"posterior", "log_likelihood", "posterior_predictive", "log_prior"} & set(chosen):
        fit, components = _ordered_components(fit, draws, chains, main_rng)
        widening = fit.widening(total, main_rng)
        points, drawn = _unknowns(fit, components, widening, main_rng)
        tree["posterior"] = {
            each.name: (obs if "obs" in each.axes else each.axes, drawn[each.name]) for each in problem.latents
        }
        tree["posterior"] |= _hyperparameters(fit, points)
    if {"log_likelihood", "posterior_predictive", *["posterior"] * has_mu} & set(chosen):
        curve, likelihood = _curve(fit, problem.rows, points, drawn), problem.likelihood
        tree["posterior"] |= {mu_name: (obs, curve)} if has_mu else {}
    if "log_likelihood" in chosen:
        # Where rows correlate, G is factored for each distinct point, so the nodes stand in for the draws around them.
        at = points if likelihood.stated.covariance.uncorrelated.all() else fit.learned.points[components]
        values, shift = fit.given_inputs(problem.split(at), components, drawn.get("w", points[:, :0]))
        residuals = (problem.rows.response - curve - shift) / widening
        tree["log_likelihood"] = {y: (obs, likelihood.log_density(values, residuals) - np.log(widening))}
    if "posterior_predictive" in chosen:
        values, shift = fit.given_inputs(problem.split(points), components, drawn.get("w", points[:, :0]))
        tree["posterior_predictive"] = {y: (obs, curve + shift + widening * likelihood.draw(values, total, noise_rng))}
    if "log_prior" in chosen:
        tree["log_prior"] = _log_prior(fit, points, drawn.get(problem.w_name))
    if "observed_data" in chosen:
        tree["observed_data"] = {y: (obs, problem.rows.response)}
    if "constant_data" in chosen:
        tree["constant_data"] = input_variables(problem.rows, obs)
    if new is not None:
        index = getattr(predictions, "index", None) if by_formula and hasattr(predictions, "iloc") else None
        there: Any = {"obs": new.rows if index is None or not index.is_unique else trace_labels(index.tolist())}
        if all(term.latents_predict for term in problem.terms):
            mu = _curve(fit, new, points, drawn)
        else:
            mu = fit.draw(problem.query(new), components, new_rng, widening)
        tree["predictions"], tree["predictions_constant_data"] = {mu_name: (there, mu)}, input_variables(new, there)
        if noisy:
            tree["predictions"][y] = (
                there,
                mu + widening * problem.likelihood.of(new.noise).draw(problem.split(points), total, new_rng),
            )
        chosen += ["predictions", "predictions_constant_data"]
    if {"prior", "prior_predictive"} & set(chosen):
        points, w = _prior(fit, total, prior_rng)
        tree["prior"] = {problem.w_name: ({"coef": data.design.coef_names}, w)} if w.size else {}
        tree["prior"] |= _hyperparameters(fit, points)
        if "prior_predictive" in chosen:
            tree["prior_predictive"] = {y: (obs, _prior_predictive(fit, points, w, prior_rng))}
    for name in {"posterior", "prior", "log_prior"} & tree.keys() if by_formula else ():
        tree[name] = by_term(tree[name], problem)
    leading = {"chain": np.arange(chains), "draw": np.arange(draws)}
    return xr.DataTree.from_dict(
        {name: dataset(tree[name], {} if name.endswith("_data") else leading) for name in chosen}
    )
