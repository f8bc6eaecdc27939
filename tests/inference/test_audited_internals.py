"""The private routes that the generated problems take. `test_audited.py` keeps to the public interface."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw
from bayes_wreg._inference import ladder as learn
from bayes_wreg._linalg.rotations import rotate
from bayes_wreg._solvers.solver import Solver
from tests.audit import assert_agrees_with_grid, generate


def test_draws_do_not_give_an_sd_that_rests_on_a_rare_mode(monkeypatch):
    """The sd is 1,749, and without a mode of mass 3e-5 it would be 350."""
    monkeypatch.setattr(learn, "integrate", lambda *_: None)
    with pytest.warns(bw.FitWarning, match="its sd does not exist or"):
        assert np.isnan(generate(1998).fit(1998).hyper["prior_precision"].sd)


@pytest.mark.parametrize("seed", [1427, 1436, 1742])
def test_very_unequal_weights_stay_in_the_batch(seed, monkeypatch):
    """Each has thousands of nodes at which the Gram matrix cancels."""
    solves, solve = [], Solver.solve_rows
    monkeypatch.setattr(Solver, "solve_rows", lambda *given: solves.append(1) or solve(*given))
    assert_agrees_with_grid(seed)
    assert len(solves) < 200


def test_rotations_are_right_or_say_so():
    rng, count = np.random.default_rng(0), 60
    rows = rng.normal(size=(5, 3, count))
    rows[1, :2, ::2] = rows[0, :2, ::2]
    rows[1, 2, ::4] = rows[0, 2, ::4]
    rows *= 10 ** rng.uniform(-12, 12, (5, 1, count))
    with np.errstate(all="ignore"):
        R, z, kept, sound = rotate(rows)
    assert count / 2 < sound.sum() < count and np.isfinite(z).sum() > count / 2
    for index in range(count):
        with mpmath.workdps(150):
            A = mpmath.matrix(rows[..., index].tolist())
            whole, rest = (mpmath.cholesky(each.T * each) for each in (A, A[:4, :]))
            pivots = [float(whole[j, j]) for j in range(3)]
            last = [
                mpmath.sqrt(whole[2, 2] ** 2 - rest[2, 2] ** 2),
                rest[0, 0] * rest[1, 1] / whole[0, 0] / whole[1, 1],
            ]
        if sound[index]:
            assert_allclose(np.add(R[..., index].diagonal(), [0, 0, 1]), np.add(pivots, [0, 0, 1]), rtol=1e-7)
        if np.isfinite(z[index]):
            assert_allclose([1 + abs(z[index]), kept[index]], [1 + float(last[0]), float(last[1])], rtol=1e-7)
