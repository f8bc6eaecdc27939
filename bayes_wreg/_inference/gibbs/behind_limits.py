"""Moves of the whole curve behind limits. The measured rows propose a curve, and the limits accept or reject it.

Without its limits, the posterior of the curve is a Gaussian. Each move here draws from that Gaussian, so what is left
to weigh is the likelihood of the limits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.gibbs.joint import Joint
from bayes_wreg._inference.gibbs.moves import Move, State, accepts
from bayes_wreg._inference.proposal import Proposal
from bayes_wreg._inference.search.trusted_rows import JointMode, search_given
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._solvers.conditional import ONE_DRAW, THE_MEAN, Conditioned

_FAINT = 1e-6
"""The multiplier that a limit keeps, so that the Gaussian exists even where only limits hold a flat coefficient."""


class _BehindLimits(Move):
    """The two factors of the posterior: the Gaussian of the measured rows, and the likelihood of the limits."""

    def __init__(self, joint: Joint) -> None:
        likelihood = joint.model.problem.likelihood
        self.joint = joint
        self.limited = likelihood.limited
        self.at_limits = likelihood.of(likelihood.stated.rows_alone(self.limited))

    def _measured_rows(self, u: Array, residuals: Array, rng: np.random.Generator | None) -> Completed:
        multipliers = self.joint.completed(u, residuals, rng).multipliers
        multipliers[:, self.limited] = _FAINT
        return Completed(multipliers)

    def _without_limits(self, state: State, rng: np.random.Generator) -> Callable[[Array], Conditioned]:
        """The Gaussians, as a function of the chains' points."""
        return self.joint.model.given(self._measured_rows(state.u, state.residuals, rng))

    def _variance(self, u: Array) -> Array:
        return self.at_limits.variance(self.joint.model.problem.split(self.joint.density.space.natural(u)))

    def _log_likelihood_at(self, u: Array) -> Callable[[Array], Array]:
        """That of the limits, over the faint Gaussian that stands in for them, as a function of their residuals."""
        values = self.joint.model.problem.split(self.joint.density.space.natural(u))
        faint_precision = _FAINT / self._variance(u)

        def log_likelihood(residuals: Array) -> Array:
            return (self.at_limits.log_density(values, residuals) + faint_precision * residuals**2 / 2).sum(axis=-1)

        return log_likelihood


class JumpBehindLimits(_BehindLimits):
    """An equation's parameters, with a curve that suits them.

    A peak whose top is hidden by limits may be of almost any height, if it is the narrower for it. The measurements
    drawn behind the limits would hold it at one height, and the ridge bends too much for a jump of θ and w together.
    """

    def __init__(self, joint: Joint, mode: JointMode) -> None:
        super().__init__(joint)
        self.entries = np.flatnonzero(~joint.of_likelihood)
        rows = self._measured_rows(mode.u[None], mode.residuals[None], None)[0]
        search = search_given(joint, mode.u, rows).search
        self.proposal = None if search is None else Proposal.at_modes(search.centres(np.random.default_rng(0))[0])

    def __call__(self, state: State, rng: np.random.Generator) -> State:
        proposal = self.proposal
        if proposal is None:
            return state
        posteriors = self._without_limits(state, rng)
        log_likelihood = self._log_likelihood_at(state.u)

        def weighed(u: Array) -> tuple[Conditioned, Array]:
            points, log_prior = self.joint.with_prior(u)
            conditioned = posteriors(points)
            return conditioned, log_prior + conditioned.log_marginal - proposal.log_density(u[:, self.entries])

        trial = state.u.copy()
        trial[:, self.entries] = proposal.draw(len(trial), rng)
        weight = weighed(state.u)[1] + log_likelihood(state.residuals[:, self.limited])
        conditioned, trial_weight = weighed(trial)
        drawn = conditioned.draw(ONE_DRAW, rng)
        trial_weight += log_likelihood(drawn.residuals[0][:, self.limited])

        is_accepted = accepts(trial_weight - weight, rng)
        return state.replaced_where(is_accepted, State(trial, drawn.coordinates[0], drawn.residuals[0]))

    def adapt(self, history: list[State], rng: np.random.Generator) -> None:
        """The states have felt the limits, which the search did not."""
        if self.proposal is not None:
            u = np.concatenate([state.u[:, self.entries] for state in history])
            self.proposal = self.proposal.refitted(u, np.full(len(u), 1 / len(u)))


class MoveBehindLimits(_BehindLimits):
    """The curve, along the directions in which little but limits holds it.

    Elliptical slice sampling (Murray, Adams and MacKay 2010, AISTATS) takes the Gaussian for its prior. It needs no
    step size, so it serves alike whether the limits leave the curve one noise sd of room or a thousand. It rests where
    it would gain nothing.
    """

    _STEPS = 4
    _SHRINKS = 24
    """Each rejection about halves the angle, so these reach a step of 1/1,000, which `_FAINT` can call for."""
    _USUAL_SHRINKS = 6
    _LOOSE = 4.0
    _LOOSE_BESIDE_JUMPS = 50.0
    """The move is worth its cost if, without the limits, the curve at one of them has this many noise variances."""
    _PROBES = 16

    is_needed: bool | None = None

    def _mean_and_draws(self, state: State, count: int, rng: np.random.Generator) -> Array:
        """Residuals (1 + count, B, N): the mean of the Gaussian, and then draws from it."""
        conditioned = self._without_limits(state, rng)(self.joint.density.space.natural(state.u))
        return conditioned.draw(np.r_[0.0, np.ones(count)], rng).residuals

    def adapt(self, history: list[State], rng: np.random.Generator) -> None:
        state = history[-1]
        drawn = self._mean_and_draws(state, self._PROBES, rng)[1:, :, self.limited]
        looseness = np.median((drawn.var(axis=0) / self._variance(state.u)).max(axis=1))
        self.is_needed = bool(looseness > (self._LOOSE_BESIDE_JUMPS if self.joint.model.is_explicit else self._LOOSE))

    def __call__(self, state: State, rng: np.random.Generator) -> State:
        if self.is_needed is None:
            self.adapt([state], rng)
        if not self.is_needed:
            return state

        log_likelihood = self._log_likelihood_at(state.u)
        mean, *draws = self._mean_and_draws(state, self._STEPS, rng)
        departure = state.residuals - mean
        chains = np.arange(len(mean))
        for drawn, angles in zip(draws, self._angles(len(mean), rng), strict=True):
            other_axis = drawn - mean
            ellipse = (mean[:, self.limited], departure[:, self.limited], other_axis[:, self.limited])
            height = log_likelihood(ellipse[0] + ellipse[1]) - rng.exponential(size=len(mean))
            for tried in (angles[: self._USUAL_SHRINKS], angles):
                points = ellipse[0] + np.cos(tried)[..., None] * ellipse[1] + np.sin(tried)[..., None] * ellipse[2]
                is_on_slice = log_likelihood(points) > height
                if is_on_slice.any(axis=0).all():
                    break
            angle = np.where(is_on_slice.any(axis=0), angles[is_on_slice.argmax(axis=0), chains], 0.0)[:, None]
            departure = np.where(angle != 0, np.cos(angle) * departure + np.sin(angle) * other_axis, departure)
        return replace(state, residuals=np.where(np.isfinite(departure), mean + departure, state.residuals))

    def _angles(self, n_chains: int, rng: np.random.Generator) -> Array:
        """(steps, shrinks, B): the angles to try in turn. The present state is at 0.

        After each rejection the bracket shrinks toward 0, so all of them are known beforehand.
        """
        shares = rng.random((self._SHRINKS, self._STEPS, n_chains))
        angles = np.empty(shares.shape)
        angles[0] = high = 2 * np.pi * shares[0]
        low = high - 2 * np.pi
        for shrink in range(1, self._SHRINKS):
            angle = angles[shrink] = low + (high - low) * shares[shrink]
            low = np.where(angle < 0, angle, low)
            high = np.where(angle < 0, high, angle)
        return angles.swapaxes(0, 1)


class Stretch(Move):
    """The noise and the curve together, by one factor. The curve stretches away from the fit at face value.

    That leaves each limit's margin about the same number of sds. Where limits hold the curve on one side only, the
    posterior has a long ridge in that direction.
    """

    _STRIDE = 0.8
    """In the log of the factor."""

    def __init__(self, joint: Joint) -> None:
        self.joint = joint
        space = joint.density.space
        at_face_value = joint.model.given(Completed(np.ones((1, joint.model.problem.data.n_rows))))
        gaussian = at_face_value(space.natural(np.zeros((1, space.size))))
        self.anchor = gaussian.draw(THE_MEAN, np.random.default_rng(0)).coordinates[0]

    def __call__(self, state: State, rng: np.random.Generator) -> State:
        space = self.joint.density.space
        log_factors = self._STRIDE * rng.standard_normal((len(state.u), 1))
        u = state.u + log_factors * space.of_noise
        coordinates = self.anchor + np.exp(log_factors) * (state.coordinates - self.anchor)

        present, trial = np.split(self.joint(np.block([[state.u, state.coordinates], [u, coordinates]])), 2)
        is_accepted = accepts(trial - present + coordinates.shape[1] * log_factors[:, 0], rng)
        residuals = self.joint.model.residuals(space.natural(u), coordinates)
        return state.replaced_where(is_accepted, State(u, coordinates, residuals))
