"""Leave-one-out under Gaussian noise, with hyperparameters that are integrated out.

It is exact within each component. Leaving row n out divides a component's weight by p(yₙ | the other rows), so the
components are reweighted row by row. Jeffreys' prior on an equation's coefficients is made from the rows, so it changes
too. Where the components do not cover the posterior without the row, that posterior is integrated afresh, and
p(yₙ | the others) is a ratio of two evidences.
"""

from __future__ import annotations

import numpy as np
from scipy.special import log_ndtr, logsumexp

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, quietly
from bayes_wreg._inference.ladder import log_integral
from bayes_wreg._likelihoods.likelihood import log_normal
from bayes_wreg._progress import Progress
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.left_out import MOST_REFITS, LeftOut, log_fitted, normal_score, solver_without
from bayes_wreg._results.loo_components import Block, all_blocks
from bayes_wreg._results.loo_probes import probe

_MOST_SUSPECTS = 16
"""The most rows that are refitted only as a precaution."""
_OUTER_EDGE = 1e-6
"""Nodes with under this share of the largest weight are at the edge of a quadrature grid."""
_INNER_EDGE = 1e-4
_INNER_EDGE_DISCOUNT = 0.06
"""The outer band can be narrower than the nodes' spacing, so nodes under `_INNER_EDGE` count too, by this factor."""
_MOST_AT_EDGE = 3e-3
"""The share of a row's importance weights that may lie at the edge. With more, some may lie beyond the grid."""
_LEAST_EFFICIENCY = 0.25
"""The share of draws that must stay effective under a row's importance weights."""


class _LogSums:
    """For each row, the logs of some sums over the components.

    Attributes:
        prior: The sum of the components' weights under the prior that the other rows give.
        weights, squares: The sum of the importance weights that leave the row out, and of their squares.
        at_edge: The sum of those at the edge of the grid.
        fitted: The sum of the fit's own weights times the row's density.
        below, above: The sums of the importance weights times the predictive probability on either side of the
            measurement. They are taken only `with_z`.
    """

    def __init__(self, fit: Fit, with_z: bool) -> None:
        totals = np.full((7, fit.problem.data.n_rows), -np.inf)
        self.n_components = 0
        for block in all_blocks(fit):
            for total, terms in zip(totals, self._log_terms(fit, block, with_z), strict=False):
                np.logaddexp(total, logsumexp(terms, axis=0), out=total)
            self.n_components += len(block.weights)
        self.prior, self.weights, self.squares, self.at_edge, self.fitted, self.below, self.above = totals

    @staticmethod
    def _log_terms(fit: Fit, block: Block, with_z: bool) -> list[Array]:
        """The log (B, N) of each component's term in each sum, in the order of the attributes."""
        posterior = np.broadcast_to(np.log(block.weights)[:, None], block.residual.shape)
        prior = posterior + fit.solver.log_flat_prior_without_rows(block.points)
        importance = prior - log_normal(block.residual, block.variance)

        share = block.weights[:, None] / fit.learned.weights.max()
        edge_factor = np.select([share < _OUTER_EDGE, share < _INNER_EDGE], [1.0, _INNER_EDGE_DISCOUNT])
        at_edge = importance + np.log(edge_factor)

        fitted = posterior + log_fitted(block.residual, block.variance, block.noise_variance)
        terms = [prior, importance, 2 * importance, at_edge, fitted]
        if not with_z:
            return terms
        z = block.residual / np.sqrt(block.variance)
        return [*terms, importance + log_ndtr(z), importance + log_ndtr(-z)]

    def shortfall(self, are_draws: bool) -> Array:
        """How far reweighting falls short for each row, on a log scale. It can be trusted where this is negative."""
        if are_draws:
            log_effective_size = 2 * self.weights - self.squares
            return np.log(_LEAST_EFFICIENCY * self.n_components) - log_effective_size
        return self.at_edge - self.weights - np.log(_MOST_AT_EDGE)


def reweighted(fit: Fit, with_z: bool) -> LeftOut:
    """Leave each row out by importance weights on the components, and by a refit where those will not do."""
    sums = _LogSums(fit, with_z)
    log_density = sums.prior - sums.weights
    is_alone = np.isnan(log_density)

    probed = probe(fit)
    shortfall = np.fmax(sums.shortfall(are_draws=bool(fit.learned.chains)), probed.shortfall)
    shortfall[is_alone] = -np.inf
    unreliable = shortfall > 0

    needs_refit = unreliable | (probed.is_suspect & ~is_alone)
    worst_first = np.argsort(-shortfall)
    most_refits = np.clip(np.count_nonzero(unreliable), _MOST_SUSPECTS, MOST_REFITS)
    refits = worst_first[needs_refit[worst_first]][:most_refits]

    log_evidence = fit.learned.log_evidence
    if len(refits) and np.isnan(log_evidence):
        log_evidence = log_integral(fit.solver)
    log_prior = fit.solver.log_flat_prior(fit.learned.points) if len(refits) else 0.0
    with Progress("Refitting", total=len(refits)) as progress:
        for row in refits:
            refitted = log_evidence + _log_ratio_without(fit, row, log_prior)
            if np.isfinite(refitted):
                log_density[row] = refitted
                unreliable[row] = False
            progress.advance()

    # The smaller tail's mass lies where the row fits, so the components cover it even where they miss the total.
    total = sums.prior - log_density
    return LeftOut(log_density, sums.fitted, normal_score(sums.below - total, sums.above - total), unreliable)


def _log_ratio_without(fit: Fit, row: int, log_prior: Array | float) -> float:
    """What to add to the fit's log evidence to get log p(yₙ | the others), or NaN if the refit fails.

    That is minus the log evidence of the other rows, with a correction that gives both evidences those rows' prior.
    `log_prior` is the fit's own `log_flat_prior` at its points.
    """
    points = fit.learned.points
    try:
        with quietly():  # What binding warns of would be about rows that the user never fitted.
            solver = solver_without(fit, row)
            log_evidence = log_integral(solver)
    except InputError:
        return np.nan
    prior_change = solver.log_flat_prior(points) - log_prior
    prior_change = np.nan_to_num(prior_change + np.zeros(len(points)), nan=-np.inf)
    return float(logsumexp(prior_change, b=fit.learned.weights) - log_evidence)
