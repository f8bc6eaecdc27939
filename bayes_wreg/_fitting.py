"""From a model and checked data to a `Posterior`: what `fit` and `update` share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_wreg._common import Array, Seed, choice, count, generator
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import InputError, listed, warn
from bayes_wreg._inference.learn import Run, learn
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.problem import Problem
from bayes_wreg._inference.summaries import Summaries
from bayes_wreg._linalg.gram import weighted_gram
from bayes_wreg._parts.priors import is_learned
from bayes_wreg._solvers.base import COEFFICIENTS, Solution
from bayes_wreg._solvers.coefficients import CoefficientSolution, overruled
from bayes_wreg._solvers.kernel import KernelSolution

if TYPE_CHECKING:
    from bayes_wreg._model import Model
    from bayes_wreg._posterior import Posterior


def is_lazy(data: Any) -> bool:
    """Whether `data` is a Dask array or frame."""
    return hasattr(type(data), "__dask_graph__") and not hasattr(data, "dims")


@dataclass(frozen=True)
class Options:
    """The arguments of `fit` that are not data."""

    form: str
    method: str
    rng: Seed
    draws: int
    chains: int
    progress: bool | None

    @classmethod
    def checked(cls, form: str, method: str, rng: Seed, draws: int, chains: int, progress: bool | None) -> Options:
        if progress not in (None, True, False):
            raise InputError(f"progress must be True, False or None, not {progress!r}.")
        choice(method, "method", ("auto", "nuts", "optimize"))
        return cls(
            form,
            method,
            rng if rng is None else generator(rng),
            count(draws, "draws"),
            count(chains, "chains"),
            progress,
        )


def _run_nuts(problem: Problem, run: Run) -> tuple[Array, Array | None, int]:
    from bayes_wreg.pymc._explicit import joint_model
    from bayes_wreg.pymc._marginal import marginal_model
    from bayes_wreg.pymc._sampling import sample

    spec, student = problem.spec, problem.spec.noise.dof is not None
    model = (joint_model if student else marginal_model)(spec, problem.rows)
    trace = sample(model, draws=run.draws, chains=run.chains, rng=run.rng, progress=bool(run.progress))
    drawn, total = trace["posterior"], run.draws * run.chains
    points = spec.join({unknown.name: drawn[unknown.name].values for unknown in spec.unknowns}, (total,))
    w = drawn["w"].values.reshape(total, -1) if student else None
    return points, w, int(trace["sample_stats"]["diverging"].values.sum())


def infer(problem: Problem, options: Options) -> Learned:
    if not problem.spec.unknowns and problem.spec.noise.dof is None:
        return Learned()
    nuts = _run_nuts if isinstance(problem.data, Observations) else None
    return learn(
        problem, options.method, Run(options.draws, options.chains, generator(options.rng), options.progress, nuts)
    )


def _ridge_warning(problem: Problem, point: Array, solution: Solution) -> str | None:
    names = problem.data.design.coef_names
    if not problem.spec.prior.is_scalar or len(names) > problem.data.n_rows or problem.spec.noise.dof is not None:
        return None
    linear = solution.linear if isinstance(solution, KernelSolution) else solution
    if isinstance(linear, CoefficientSolution):
        if len(linear.names) > len(names):
            return None
        gram = linear.gram
    else:
        gram = weighted_gram(problem.rows.X, problem.noise_precision(point), problem.rows.y)
    return overruled(gram, linear.mean(COEFFICIENTS), np.sqrt(linear.variance(COEFFICIENTS)), names)


def _far_covariates(problem: Problem) -> str | None:
    """A proper prior on the scale describes the noise where every covariate is zero."""
    noise, stated = problem.spec.noise, problem.data.noise
    if stated.covariates is None or not (is_learned(noise.scale_slope) and getattr(noise.scale, "_proper", False)):
        return None
    far = np.abs(stated.covariates).min(axis=0) > 3 * np.ptp(stated.covariates, axis=0)
    if not far.any():
        return None
    return (
        f"noise_covariates {listed(np.array(stated.covariate_names)[far])} lie far from zero, where scale and its "
        "prior apply, so that prior holds scale_slope near zero. Subtract a typical value from each."
    )


def fit_data(model: Model, data: Observations | Summaries, options: Options, saw_data: bool = False) -> Posterior:
    """`saw_data` says that the model's priors came from an earlier `Auto()`."""
    from bayes_wreg._posterior import Posterior

    resolved = model._resolved(data)
    problem = resolved._problem(data, options.form)
    learned = infer(problem, options)
    post = Posterior(resolved, problem, learned, saw_data or resolved is not model)
    solution = post._mixture.central
    for message in (
        *solution.doubts,
        *problem.matrix_doubts(learned.centre),
        _ridge_warning(problem, learned.centre, solution),
        _far_covariates(problem),
    ):
        if message is not None:
            warn(message)
    return post
