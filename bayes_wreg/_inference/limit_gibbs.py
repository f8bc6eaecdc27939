"""The Gibbs sampler, where many rows may be limits.

The measurements drawn behind the limits hold w where it was, and the more so the less the limits say. So every sweep
also proposes a jump of w and the hyperparameters together, with those measurements integrated out.
"""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.gibbs import Gibbs
from bayes_wreg._inference.importance import Proposal, log_sum_exp, normalised_weights
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._inference.search.trusted_rows import log_joint
from bayes_wreg._structures.limits import CompletedConditionals

_ROUNDS = 8


class LimitGibbs(Gibbs):
    thinnings = (1, 8)

    def __init__(self, density: Marginal, mode: Mode, count: int) -> None:
        super().__init__(density, mode, count)
        assert isinstance(self.model, CompletedConditionals)
        self.directions, self.widening = self.model.loose_directions(self.space.natural(self.basins[0].u))

    def _jump(self, proposal: Proposal, state: Array, rng: np.random.Generator) -> Array:
        """After it, a random step along a loose direction, of any size from the noise's to the prior's."""
        state = super()._jump(proposal, state, rng)
        if not len(self.directions):
            return state
        which, trial = rng.integers(len(self.directions), size=len(state)), state.copy()
        steps = (3 * self.widening[which]) ** np.sqrt(rng.random(len(state))) * rng.standard_normal(len(state))
        trial[:, self.space.size :] += steps[:, None] * self.directions[which]
        old, new = np.split(self._log_joint(np.vstack([state, trial])), 2)
        return np.where((new + rng.exponential(size=len(state)) > old)[:, None], trial, state)

    def _log_joint(self, states: Array) -> Array:
        batches = (states[some] for some in slices(len(states), 2**16 // len(self.model.data.rows)))
        return np.concatenate([log_joint(self.model, self.space, *np.hsplit(b, [self.space.size])) for b in batches])

    @property
    def _jumps(self) -> bool:
        return True

    def _adapted(self, proposal: Proposal, states: Array, rng: np.random.Generator) -> Proposal:
        """Fitted to the warm-up's states, then to its own importance draws, which reach where the chains have not."""
        proposal, count = proposal.refitted(states, np.full(len(states), 1 / len(states))), 1000 + 100 * states.shape[1]
        for _ in range(_ROUNDS):
            drawn = proposal.draw(count, rng)
            weights = normalised_weights(
                np.nan_to_num(self._log_joint(drawn) - log_sum_exp(proposal.log_terms(drawn)), nan=-np.inf)
            )
            proposal = proposal.refitted(drawn, weights)
            if count * squares(weights) < 2:
                break
        return proposal

    def _missed(self, coordinates: Array) -> str | None:
        # One mode cannot be missed, though with many rows the search may have placed it several sds out.
        return super()._missed(coordinates) if len(self.basins) > 1 else None
