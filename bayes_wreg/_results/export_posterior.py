"""For an export: joint draws of all that is unknown, and the means, likelihoods and responses that follow from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._infer import Options, infer
from bayes_wreg._likelihoods.likelihood import MEAN
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.query import COEFFICIENTS, Query
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.hyper import values_at

_BLOCK = 2**18
"""The values, over draws and rows, that are computed at once."""


@dataclass(frozen=True, eq=False)
class PosteriorDraws:
    """B joint draws, one chain after another.

    Attributes:
        fit: The fit that they come from. Its chains were run afresh if the user's were too short or too few.
        components: (B,) the Gaussian component of each draw.
        widening: (B, 1) the factors of `Fit.widening`, which are 1 unless the posterior is Student's t.
        points: (B, K) the hyperparameters.
        latents: By name, the coefficients and the terms' values, such as random effects.
    """

    fit: Fit
    components: Array
    widening: Array
    points: Array
    latents: dict[str, Array]

    def _in_blocks(self, n_values: int, compute: Callable[[PosteriorDraws], Array]) -> Array:
        """(B, n_values), from a few draws at a time, so that only the result is large."""
        block_size = _BLOCK // max(1, n_values)
        if not self.fit.problem.likelihood.stated.covariance.uncorrelated.all():
            block_size = max(block_size, n_values)  # Each block factors the noise's covariance again.

        result = np.empty((len(self.points), n_values))
        for part in slices(len(result), block_size):
            latents = {name: values[part] for name, values in self.latents.items()}
            some = PosteriorDraws(self.fit, self.components[part], self.widening[part], self.points[part], latents)
            result[part] = compute(some)
        return result

    def mean_at(self, data: Observations) -> Array:
        """(B, M) the mean at some rows at which the latents fix it, as they do at the fitted ones."""
        return self._in_blocks(data.n_rows, lambda some: some._mean_from_latents(data))

    def log_likelihood(self) -> Array:
        """(B, N) the log density of each fitted row's response."""
        return self._in_blocks(self.fit.problem.data.n_rows, PosteriorDraws._log_likelihood)

    def replicated_response(self, rng: np.random.Generator) -> Array:
        """(B, N) new measurements of the fitted rows."""
        return self._in_blocks(self.fit.problem.data.n_rows, lambda some: some._replicated_response(rng))

    @cached_property
    def _fitted_mean(self) -> Array:
        return self._mean_from_latents(self.fit.problem.rows)

    def predicted_mean(self, data: Observations, rng: np.random.Generator) -> Array:
        """The mean at new rows. Where the latents do not fix it, it is drawn from the same components."""
        problem = self.fit.problem
        if all(term.latents_predict for term in problem.terms):
            return self.mean_at(data)
        return self.fit.draw(problem.query(data), self.components, rng, self.widening)

    def measured_at(self, data: Observations, mean: Array, rng: np.random.Generator) -> Array:
        """Measurements at new rows, which have this `mean`."""
        noise = self.fit.problem.likelihood.of(data.noise)
        return self.fit.with_noise_added(mean.copy(), noise, self.points, self.widening, rng)

    def _log_likelihood(self) -> Array:
        problem = self.fit.problem
        points = self.points
        if not problem.likelihood.stated.covariance.uncorrelated.all():
            # The noise covariance is factored for each distinct point, so the nodes stand in for the draws near them.
            points = self.fit.learned.points[self.components]

        values, shift = self._given_inputs(points)
        residuals = (problem.rows.response - self._fitted_mean - shift) / self.widening
        return problem.likelihood.log_density(values, residuals) - np.log(self.widening)

    def _replicated_response(self, rng: np.random.Generator) -> Array:
        values, shift = self._given_inputs(self.points)
        noise = self.fit.problem.likelihood.draw(values, len(self.points), rng)
        return self._fitted_mean + shift + self.widening * noise

    def _given_inputs(self, points: Array) -> tuple[Values, Array | float]:
        """The noise's values, and the shift in each row's mean, once any errors in x are allowed for."""
        w = self.fit.problem.whole_w(self.latents, len(points))
        values, shift = self.fit.given_inputs(self.fit.problem.split(points), self.components, w)
        return {**values, MEAN: self._fitted_mean}, shift

    def _mean_from_latents(self, data: Observations) -> Array:
        fit = self.fit
        best_fit = (fit.learned.centre, fit.central.mean(COEFFICIENTS)) if fit.linearised else None
        return fit.problem.curve(self.points, self.latents, data, best_fit)


def draw_posterior(fit: Fit, draws: int, chains: int, rng: np.random.Generator) -> PosteriorDraws:
    """Choose a component for each draw, then draw the hyperparameters and the latents from it."""
    fit = _with_enough_draws(fit, draws, chains, rng)
    problem = fit.problem
    components = _ordered_components(fit, draws, chains, rng)
    widening = fit.widening(draws * chains, rng)
    points = values_at(fit.learned, components, rng)

    drawn = fit.draw(_joint_query(fit), components, rng, widening)
    if n_linearised := len(fit.linearised):
        points[:, -n_linearised:] = drawn[:, :n_linearised]
        drawn = drawn[:, n_linearised:]

    ends = np.cumsum([len(latent.entry_names) for latent in problem.latents], dtype=int)
    latent_draws = np.hsplit(drawn, ends)[:-1]
    latents = {latent.name: values for latent, values in zip(problem.latents, latent_draws, strict=True)}
    return PosteriorDraws(fit, components, widening, points, latents)


def _joint_query(fit: Fit) -> Query:
    """An optimised equation's linearised parameters, and then the latents."""
    query = fit.problem.latent_query
    if not fit.linearised:
        return query
    n_coefs = len(fit.problem.coefficients.mean)
    n_parameters = len(fit.linearised)
    return Query(np.eye(n_parameters, n_coefs + n_parameters, n_coefs)).followed_by(query, n_coefs)


def _with_enough_draws(fit: Fit, draws: int, chains: int, rng: np.random.Generator) -> Fit:
    """The fit, sampled afresh if its chains are too short or too few."""
    learned = fit.learned
    if not learned.chains or (chains <= learned.chains and draws <= len(learned.weights) // learned.chains):
        return fit
    method = "nuts" if learned.method == "nuts" else "auto"
    return replace(fit, learned=infer(fit.solver, Options(fit.solver.form, method, rng, draws, chains, None)))


def _ordered_components(fit: Fit, draws: int, chains: int, rng: np.random.Generator) -> Array:
    """A component for each draw. Chains keep their order, so that ArviZ can diagnose them."""
    learned = fit.learned
    if not learned.chains:
        return fit.choose(chains * draws, rng)
    by_chain = np.arange(len(learned.weights)).reshape(learned.chains, -1)
    return by_chain[:chains, :draws].ravel()
