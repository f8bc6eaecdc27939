"""`to_pymc(marginalize=True)` and `method="nuts"`."""

import numpy as np
import pymc as pm
import pytest

import bayes_wreg as bw
from bayes_wreg.pymc import _sampling

RNG = np.random.default_rng(0)
X, Y, SD = RNG.normal(size=(9, 2)), RNG.normal(size=9), RNG.uniform(0.2, 1, 9)


class RowNoise(pm.gp.cov.BaseCovariance):
    def full(self, X, Xs=None):
        return np.diag(SD**2)


def test_density_is_the_evidence_at_the_learned_values():
    cov = np.diag(SD**2) + 0.1
    model = bw.Model(prior_sd=bw.HalfNormal(1), prior_mean=0.3, noise=bw.Noise(scale=0.7, extra_sd=bw.HalfNormal(1)))
    graph = model.to_pymc(X, Y, noise_cov=cov, marginalize=True)
    fixed = bw.Model(prior_sd=1.7, prior_mean=0.3, noise=bw.Noise(scale=0.7, extra_sd=0.4)).fit(X, Y, noise_cov=cov)
    found = graph.compile_logp(graph["y"])({"prior_sd_log__": np.log(1.7), "extra_sd_log__": np.log(0.4)})
    assert found == pytest.approx(fixed.log_evidence, rel=1e-12)


def test_a_kernel_fit_agrees_with_pymc_s_own_gp():
    new = RNG.normal(size=(4, 2))
    with pm.Model() as theirs:
        cov = 1.3**2 * pm.gp.cov.ExpQuad(2, ls=np.array([0.7, 1.9])) + 0.6**2 * pm.gp.cov.Linear(2, c=0)
        gp = pm.gp.Marginal(cov_func=cov)
        gp.marginal_likelihood("y", X, Y, sigma=RowNoise(), jitter=0.0)
        mean, variance = gp.predict(new, point={}, diag=True, jitter=0.0)
    evidence = theirs.compile_logp()({})

    post = bw.Model(kernel=bw.kernels.RBF([0.7, 1.9], 1.3) + bw.kernels.Linear(0.6)).fit(X, Y, noise_sd=SD)
    np.testing.assert_allclose(post.predict(new).mean, mean, rtol=1e-8)
    np.testing.assert_allclose(post.predict(new).sd ** 2, variance, rtol=1e-8)
    assert post.log_evidence == pytest.approx(evidence, rel=1e-10)

    learned = bw.kernels.RBF([0.7, bw.LogNormal(0, 1)], 1.3)
    for model in (
        bw.Model(kernel=learned + bw.kernels.Linear(0.6)),
        bw.Model(kernel=learned, basis=lambda inputs: inputs, prior_sd=0.6),
    ):
        graph = model.to_pymc(X, Y, noise_sd=SD, marginalize=True)
        point = {graph.value_vars[0].name: np.log([1.9])}
        assert graph.compile_logp(graph["y"])(point) == pytest.approx(evidence, rel=1e-10)


def test_student_t_is_refused():
    with pytest.raises(bw.InputError, match="Student-t"):
        bw.Model(noise=bw.Noise(dof=4)).to_pymc(X, Y, noise_sd=SD, marginalize=True)


@pytest.mark.slow
def test_nuts_and_recovered_coefficients_equal_auto(monkeypatch):
    """The check's own tests hold "auto" to the joint model on these data, so all three agree."""
    crews = bw.datasets.two_crews()
    data = {"X": crews["x"], "y": crews["y"], "noise_group": crews["crew"]}
    model = bw.Model(basis=bw.basis.Polynomial(5), prior_precision=bw.Auto(), noise=bw.Noise(scale=bw.Auto()))
    runs, run = [], _sampling.run

    def recorded(program, **settings):
        runs.append((program, settings, run(program, **settings)))
        return runs[-1][-1]

    monkeypatch.setattr(_sampling, "run", recorded)
    auto, nuts = model.fit(**data, rng=0), model.fit(**data, method="nuts", rng=0, progress=False)
    program, settings, trace = runs[-1]
    assert not trace["sample_stats"]["diverging"].any()
    np.testing.assert_array_equal(run(program, **settings)["posterior"]["scale"], trace["posterior"]["scale"])

    recovered = bw.pymc.recover_coef(trace, model=model.to_pymc(**data, marginalize=True), rng=0)
    assert list(recovered["posterior"]["y_coef"]["coef"]) == auto.coef_names
    bw.testing.assert_matches_samples(auto, recovered)
    np.testing.assert_allclose((nuts.coef.mean - auto.coef.mean) / auto.coef.sd, 0, atol=0.1)
    for name in ("prior_precision", "scale"):
        np.testing.assert_allclose((nuts.hyper[name].mean - auto.hyper[name].mean) / auto.hyper[name].sd, 0, atol=0.15)
