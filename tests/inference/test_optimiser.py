"""From a list of starts to the modes of a density whose modes are known."""

from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_allclose
from scipy import special, stats

from bayes_wreg._inference.search.modes import Mode, Start, modes_from, without_negligible


class TwoPeaks:
    """A mixture of N(−5, 1) with the mass 0.2 and N(5, 0.5²) with the mass 0.8, undefined beyond 50."""

    jacobian = True
    solver = SimpleNamespace(is_costly=False, widths=1.0)
    space = SimpleNamespace(sd_power=np.zeros(1), is_extreme=lambda u: np.zeros(1, bool))
    means = np.array([-5.0, 5.0])
    sds = np.array([1.0, 0.5])

    def with_gradient(self, u):
        terms = np.log([0.2, 0.8]) + stats.norm.logpdf(u, self.means, self.sds)
        gradient = np.sum(special.softmax(terms, axis=1) * (self.means - u) / self.sds**2, axis=1, keepdims=True)
        return np.where(u[:, 0] > 50, np.nan, special.logsumexp(terms, axis=1)), gradient


def test_each_mode_is_kept_once_and_the_highest_comes_first():
    from_afar = [Start(np.array([u])) for u in (-7.0, -4.0, 6.0, 60.0, 4.0)]
    from_nearby = [Start(np.array([u]), np.eye(1)) for u in (5.0, -5.001)]
    for starts in (from_afar + from_nearby, from_nearby + from_afar):
        high, low = modes_from(TwoPeaks(), starts)
        assert_allclose([high.u, low.u], [[5], [-5]], atol=1e-3)
        assert_allclose([high.sds, low.sds], [[0.5], [1]], rtol=1e-3)
        assert_allclose(high.log_mass - low.log_mass, np.log(4), atol=1e-3)


def test_a_known_mode_is_returned_as_it_is():
    (known,) = modes_from(TwoPeaks(), [Start(np.array([-6.0]))])
    high, low = modes_from(TwoPeaks(), [Start(np.array([-3.0])), Start(np.array([6.0]))], known=[known])
    assert low is known
    assert_allclose(high.u, 5, atol=1e-3)


def test_a_mode_is_dropped_only_if_it_is_both_low_and_light():
    def mode(log_density, sd):
        return Mode(np.zeros(1), log_density, np.array([[sd]]), converged=True)

    modes = [mode(0, 1), mode(-19, 1e-3), mode(-21, 30), mode(-22, 1)]
    assert [kept.log_density for kept in without_negligible(modes)] == [0, -19, -21]
