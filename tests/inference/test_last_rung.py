"""NUTS on the package's own density, and what a fit says when no rung reaches the posterior."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import special

import bayes_wreg as bw
from bayes_wreg._inference import ladder, nuts
from bayes_wreg._inference.learned import Fault


def noise_groups(n_groups, rows_per_group):
    rng = np.random.default_rng(0)
    groups = np.arange(n_groups * rows_per_group) % n_groups
    return groups, 1 + np.exp(0.5 * rng.normal(size=n_groups))[groups] * rng.normal(size=len(groups))


def posterior_of_noise_groups(groups, y):
    """The means and sds of the common mean and of each scale, under a log-normal(0, 1) prior.

    Given the mean, the scales are independent, so a grid of two dimensions serves for any number of them.
    """
    mean = y.mean() + np.linspace(-8, 8, 401)[:, None, None] * y.std() / np.sqrt(len(y))
    log_scale = np.linspace(-5, 5, 201)
    counts, sums, squares = (np.bincount(groups, y**power)[:, None] for power in range(3))
    scatter = squares - 2 * mean * sums + counts * mean**2
    log_density = -counts * log_scale - scatter * np.exp(-2 * log_scale) / 2 - log_scale**2 / 2

    weights = special.softmax(special.logsumexp(log_density, axis=2).sum(axis=1))
    given_mean = special.softmax(log_density, axis=2)
    first, second = (np.r_[weights @ mean.ravel() ** k, weights @ (given_mean @ np.exp(k * log_scale))] for k in (1, 2))
    return first, np.sqrt(second - first**2)


MODEL = bw.Model(noise=bw.Noise(scale=bw.LogNormal(0, 1)))


@pytest.mark.parametrize(("n_groups", "rows_per_group", "draws"), [(100, 8, 100), (200, 20, 1000)])
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The posterior of scale has tails")
def test_many_noise_groups(n_groups, rows_per_group, draws):
    groups, y = noise_groups(n_groups, rows_per_group)
    post = MODEL.fit(np.ones(len(y)), y, noise_group=groups, draws=draws, rng=0)
    assert "Sampled by NUTS" in repr(post)

    mean, sd = posterior_of_noise_groups(groups, y)
    summary = post.summary()
    assert (np.abs(summary["mean"] - mean) < 4.5 * post.diagnostics()["mcse"]).all()
    assert summary["sd"].isna().mean() < 0.02  # Of so many heavy tails, one may have a draw that outweighs the rest.
    assert np.mean(summary["sd"] / sd) == pytest.approx(1, abs=0.02)


@pytest.fixture
def importance_fails(monkeypatch):
    sample = ladder.sample

    def failing(density, *arguments, **options):
        return sample(density, *arguments, **options)[0], Fault("they stuck", density.space.names[-1:])

    monkeypatch.setattr(ladder, "sample", failing)


def small_fit(seed=0):
    groups, y = noise_groups(4, 30)
    return MODEL.fit(np.ones(len(y)), y, noise_group=groups, draws=100, chains=2, rng=seed)


@pytest.mark.usefixtures("importance_fails")
def test_the_same_seed_gives_the_same_draws():
    first, again, other = (small_fit(seed).summary() for seed in (0, 0, 1))
    assert first.equals(again)
    assert not first.equals(other)


@pytest.mark.usefixtures("importance_fails")
def test_nuts_gives_up_by_a_count_of_gradients(monkeypatch, capfd):
    monkeypatch.setattr(nuts, "_STEPS_PER_DRAW", 0)
    monkeypatch.setattr(nuts, "_SLACK", 50)
    with pytest.raises(bw.FitError, match=r"they stuck. The trouble is with 'scale\[3\]'. Give it a narrower prior"):
        small_fit()
    assert capfd.readouterr() == ("", "")


@pytest.mark.usefixtures("importance_fails")
@pytest.mark.parametrize("equation", ["y = m + a*(x > w)", "y = a*sin(w*x) + b*cos(w*x)"], ids=["jump", "aliases"])
def test_nuts_is_not_tried_where_a_gradient_cannot_help(monkeypatch, equation):
    monkeypatch.setattr(ladder, "sample_by_nuts", lambda *_: pytest.fail("NUTS was started"))
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(0, 6, 10), 400 + rng.uniform(0, 6, 10)]
    model = bw.Model(equation, parameters={"w": bw.Uniform(0.5, 3)}, prior_sd=bw.LogNormal(0, 1))
    with pytest.raises(bw.FitError, match="they stuck"):
        model.fit({"x": x, "y": np.sin(1.3 * x) + rng.normal(0, 0.4, 20)}, draws=100, rng=0)


@pytest.mark.usefixtures("importance_fails")
@pytest.mark.parametrize("size", [0, 3])
def test_a_random_term_is_blamed_only_if_the_data_do_not_need_it(monkeypatch, size):
    monkeypatch.setattr(ladder, "sample_by_nuts", lambda *_: None)
    x = np.linspace(0, 10, 20)
    y = size * np.sin(x) + 0.3 * (-1) ** np.arange(20)
    model = bw.Model("y ~ 1", kernel=bw.kernels.RBF(bw.LogNormal(0.5, 0.3), bw.LogNormal(-1, 2), columns="x"))
    with pytest.raises(bw.FitError) as raised:
        model.fit({"x": x, "y": y}, draws=100, rng=0)
    assert ("do not need the term whose size is 'kernel.amplitude'" in str(raised.value)) == (size == 0)


@pytest.mark.slow
def test_the_last_rung_compiles_no_pymc_model_and_prints_nothing():
    script = """if True:
        import sys, numpy as np, bayes_wreg as bw
        y = np.random.default_rng(0).normal(size=960)
        post = bw.Model().fit(np.ones(960), y, noise_group=np.arange(960) % 120, draws=100, rng=0)
        assert post._fit.learned.method == "nuts" and "pytensor" not in sys.modules"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
