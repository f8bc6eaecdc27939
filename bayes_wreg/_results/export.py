"""A posterior as draws in an `xarray.DataTree`, for ArviZ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayes_wreg._common import Array, Seed, choice, count, generator, require_memory
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError
from bayes_wreg._fitting import Options, infer
from bayes_wreg._inference.augmented import log_student
from bayes_wreg._inference.mixture import Mixture
from bayes_wreg._inference.problem import Problem
from bayes_wreg._linalg.compensated import Double, times
from bayes_wreg._results.hyper import values_at
from bayes_wreg._results.loo import log_normal
from bayes_wreg._results.predictive import draw_noise
from bayes_wreg._solvers.base import COEFFICIENTS, Query

if TYPE_CHECKING:
    from bayes_wreg._posterior import Posterior

GROUPS = ("posterior", "log_likelihood", "posterior_predictive", "observed_data", "prior")
_PER_ROW = ("log_likelihood", "posterior_predictive", "observed_data")


def _has_prior(post: Posterior) -> bool:
    spec = post._problem.spec
    proper = post._learned.is_single or all(prior._proper for unknown in spec.unknowns for prior in unknown.priors)
    return proper and not spec.prior.flat.any() and bool(post.coef_names or not post._learned.is_single)


def _chosen_groups(post: Posterior, groups: Sequence[str] | str | None, total: int) -> list[str]:
    if groups is None:
        has_rows = isinstance(post._problem.data, Observations)
        chosen = [
            name for name in GROUPS if (has_rows or name not in _PER_ROW) and (name != "prior" or _has_prior(post))
        ]
    else:
        chosen = [choice(name, "Each of groups", GROUPS) for name in ([groups] if isinstance(groups, str) else groups)]
    if "prior" in chosen and not _has_prior(post):
        raise InputError(
            "There is no prior group to draw: a prior is flat, or absent. Give proper priors, or leave it out."
        )
    for name in set(chosen) & set(_PER_ROW):
        post._rows(f"The {name} group")
    wide = sum(name in chosen for name in _PER_ROW[:2]) + (post.model.kernel is not None)
    require_memory(
        total * ((wide + 3.0 * bool(wide)) * post.n_rows + 3.0 * len(post.coef_names)),
        f"Exporting {total:,} draws of {post.n_rows:,} rows and {len(post.coef_names):,} coefficients",
        'Pass groups=["posterior"] or fewer draws; post.loo() needs no draws.',
    )
    return chosen


def _ordered_components(post: Posterior, draws: int, chains: int, rng: np.random.Generator) -> tuple[Mixture, Array]:
    """A component for each draw. Chains keep their order, and are run afresh if the fit's are too short or too few."""
    mixture, learned = post._mixture, post._learned
    if not learned.chains:
        return mixture, mixture.choose(chains * draws, rng)
    if chains > learned.chains or draws > len(learned.weights) // learned.chains:
        learned = infer(
            post._problem, Options(post.form, "nuts" if learned.method == "nuts" else "auto", rng, draws, chains, None)
        )
        mixture = Mixture(post._problem, learned)
    if not learned.chains:
        return mixture, mixture.choose(chains * draws, rng)
    return mixture, np.arange(len(learned.weights)).reshape(learned.chains, -1)[:chains, :draws].ravel()


def _log_likelihood(problem: Problem, points: Array, residuals: Array) -> Array:
    spec, stated = problem.spec, problem.rows.noise
    if not stated.is_full:
        values = spec.split(points)
        variance, dof = spec.noise_variance(values, stated), spec.dof(values)
        return (
            log_normal(residuals, variance)
            if dof is None
            else log_student(residuals, variance, np.asarray(dof)[..., None])
        )
    result = np.empty_like(residuals)
    distinct, which = np.unique(np.column_stack([points, np.zeros(len(points))]), axis=0, return_inverse=True)
    for index, point in enumerate(distinct):
        G, here = problem.noise_precision(point[:-1]), which.ravel() == index
        result[here] = log_normal(G.times(residuals[here].T).T / G.diagonal, 1 / G.diagonal)
    return result


def _draw_prior(post: Posterior, total: int, rng: np.random.Generator) -> tuple[Array, Array]:
    problem, spec = post._problem, post._problem.spec
    points = np.tile(post._learned.centre, (total, 1))
    if not post._learned.is_single:
        for index, prior in enumerate(prior for unknown in spec.unknowns for prior in unknown.priors):
            points[:, index] = prior._draw(rng, total)
    z = rng.standard_normal((total, len(spec.prior.mean)))
    if spec.prior.learned:
        with np.errstate(all="ignore"):
            return points, spec.prior.mean + z / np.sqrt(spec.prior.precision(spec.split(points)))
    return points, spec.prior.mean + problem.prior_precision(points[0]).inverse().root_transposed(z.T).T


def to_datatree(post: Posterior, draws: int, chains: int, rng: Seed, groups: Sequence[str] | str | None) -> xr.DataTree:
    draws, chains = count(draws, "draws"), count(chains, "chains")
    chosen = _chosen_groups(post, groups, draws * chains)
    problem, spec, n_coefs = post._problem, post._problem.spec, len(post.coef_names)
    # A stream for each group, so that choosing groups does not change the draws in any.
    main_rng, noise_rng, prior_rng = np.random.default_rng(generator(rng).integers(2**63)).spawn(3)

    labels: dict[str, Any] = {"chain": np.arange(chains), "draw": np.arange(draws), "coef": post.coef_names}
    labels |= {unknown.dim: list(unknown.labels) for unknown in spec.unknowns if unknown.dim and unknown.labels}
    if isinstance(problem.data, Observations):
        labels["obs"] = problem.data.rows

    def dataset(
        variables: dict[str, tuple[str | None, Array]], leading: tuple[str, ...] = ("chain", "draw")
    ) -> xr.Dataset:
        arrays, attrs = {}, {"inference_library": "bayes_wreg", "sample_dims": list(leading)}
        for name, (dim, values) in variables.items():
            dims = (*leading, dim) if dim else leading
            arrays[name] = (dims, values.reshape([len(labels[each]) for each in dims]))
        return xr.Dataset(arrays, {dim: labels[dim] for dims, _ in arrays.values() for dim in dims}, attrs)

    def parameters(points: Array, w: Array) -> dict[str, tuple[str | None, Array]]:
        # An optimised value has no draws: a constant would be reported as known exactly.
        values = {} if post._learned.is_single else spec.split(points)
        learned = {unknown.name: (unknown.dim, values[unknown.name]) for unknown in spec.unknowns if values}
        return ({"w": ("coef", w)} if n_coefs else {}) | learned

    tree: dict[str, Any] = {}
    if set(chosen) - {"observed_data", "prior"}:
        mixture, components = _ordered_components(post, draws, chains, main_rng)
        points = values_at(mixture.learned, components, main_rng)
        if spec.kernel is None:
            w, curve = mixture.draw(COEFFICIENTS, n_coefs, components, main_rng), None
        else:
            both = Query(np.vstack([np.eye(n_coefs), problem.rows.dense_X]), problem.rows.kernel_inputs)
            w, curve = np.hsplit(mixture.draw(both, len(both.X), components, main_rng), [n_coefs])
        tree["posterior"] = dataset(parameters(points, w) | ({} if curve is None else {"f": ("obs", curve)}))
        if {"log_likelihood", "posterior_predictive"} & set(chosen):
            data, nodes = problem.rows, mixture.learned.points[components]
            if curve is None:
                curve = times(data.X, Double(w[0])).hi + times(data.X, Double((w - w[0]).T), precise=False).hi.T
            if "log_likelihood" in chosen:
                at = nodes if data.noise.is_full else points  # A full G is factored once per distinct point.
                tree["log_likelihood"] = dataset({"y": ("obs", _log_likelihood(problem, at, data.y - curve))})
            if "posterior_predictive" in chosen:
                tree["posterior_predictive"] = dataset(
                    {"y": ("obs", curve + draw_noise(spec, data.noise, points, noise_rng))}
                )
    if "observed_data" in chosen:
        tree["observed_data"] = dataset({"y": ("obs", problem.rows.y.copy())}, leading=())
    if "prior" in chosen:
        tree["prior"] = dataset(parameters(*_draw_prior(post, draws * chains, prior_rng)))
    return xr.DataTree.from_dict({name: tree[name] for name in chosen})
