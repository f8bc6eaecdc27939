"""`bayes-wreg demo`: two worked examples, each fitted, checked against PyMC and summarised by ArviZ."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import arviz_stats
from matplotlib.figure import Figure

import bayes_wreg as bw

_SEED = 1
"""Every run of the demo prints the same numbers."""

_WIDTH = 110
"""Paragraphs are wrapped to about the width of the tables between them."""


def run(folder: Path) -> bool:
    """Print both examples and write their figures to `folder`. True if both checks passed."""
    folder.mkdir(parents=True, exist_ok=True)
    _say(
        "Each example is fitted without MCMC, then checked against PyMC's sampler on the same model. "
        "PyMC compiles each model first, which can take a minute on the first run."
    )
    statuses = {"the two crews": _two_crews(folder), "the BCG trials": _bcg(folder)}
    _heading("Result")
    _say(" ".join(f"The check of {name}: {status}." for name, status in statuses.items()))
    print(f"The figures are in {folder}. To fit a table of your own: bayes-wreg fit --help")
    return all(status == "pass" for status in statuses.values())


def _two_crews(folder: Path) -> str:
    """Print the example with known noise, and return the status of its check."""
    _heading("1. Two crews measure one curve (simulated)")
    _say(
        "An expert takes 10 readings with sd 0.01, and an apprentice 30 with sd 2. "
        "A polynomial of degree 5 weighs each reading by its precision, 1/sd²."
    )
    _show_code(
        "data = bw.datasets.two_crews()",
        "model = bw.Model(basis=bw.basis.Polynomial(5), prior_precision=0.1)",
        'post = model.fit(data["x"], data["y"], noise_sd=data["sd"])',
    )
    data = bw.datasets.two_crews()
    model = bw.Model(basis=bw.basis.Polynomial(5), prior_precision=0.1)
    post = model.fit(data["x"], data["y"], noise_sd=data["sd"])
    _say(
        "post.check() gets the answer four ways: in closed form from a system with a row per coefficient (primal) or "
        "per reading (dual), from an optimiser (map), and from PyMC's draws (mcmc). z is how far the draws are from "
        "the closed form, in Monte Carlo standard errors."
    )
    status = _report(post, folder, "two-crews")

    last_expert_x = data.loc[data["crew"] == "expert", "x"].max()
    sd_at_0, sd_at_1 = post.predict([0.0, 1.0]).sd
    _say(
        f"The curve's sd is {sd_at_0:.2g} at x = 0, but {sd_at_1:.2g} at x = 1: "
        f"the expert's readings end at x = {last_expert_x:.2f}."
    )
    return status


def _bcg(folder: Path) -> str:
    """Print the meta-analysis, which learns extra scatter, and return the status of its check."""
    _heading("2. Thirteen trials of the BCG vaccine (Colditz et al., 1994)")
    _say(
        "y is each trial's log risk ratio for tuberculosis, sd its standard error, and ablat its distance from the "
        "equator in degrees. Trials differ by more than their standard errors, so the model learns extra scatter."
    )
    _show_code(
        "noise = bw.Noise(extra_sd=bw.HalfNormal(1))",
        'model = bw.Model("y ~ ablat", prior_sd={"Intercept": 5, "ablat": 0.1}, noise=noise)',
        'post = model.fit(bw.datasets.bcg(), noise_sd="sd")',
    )
    noise = bw.Noise(extra_sd=bw.HalfNormal(1))
    model = bw.Model("y ~ ablat", prior_sd={"Intercept": 5, "ablat": 0.1}, noise=noise)
    post = model.fit(bw.datasets.bcg(), noise_sd="sd")
    _say("post.check() again. The closed form is now averaged over extra_sd, which PyMC samples with the rest.")
    status = _report(post, folder, "bcg")

    latitudes = [15, 50]
    curve = post.predict({"ablat": latitudes})
    ratios = [
        f"{math.exp(mean):.2f} (95% interval {math.exp(low):.2f} to {math.exp(high):.2f}) at {latitude}°"
        for latitude, mean, (low, high) in zip(latitudes, curve.mean, curve.interval(), strict=True)
    ]
    _say(f"The risk of the vaccinated over that of the unvaccinated is {' and '.join(ratios)}.")
    return status


def _report(post: bw.Posterior, folder: Path, name: str) -> str:
    """Print the check and ArviZ's summary, write the figures, and return the check's status."""
    check = post.check(rng=_SEED)
    print(check, end="\n\n")
    _say("ArviZ's summary of post.to_datatree():")
    tree = post.to_datatree(rng=_SEED, groups=["posterior"])
    print(arviz_stats.summary(tree, ci_prob=0.95, round_to=4).to_string(), end="\n\n")
    _save(bw.plots.fit, post, folder / f"{name}-fit.png")
    _save(bw.plots.residuals, post, folder / f"{name}-residuals.png")
    _save(bw.plots.check, check, folder / f"{name}-check.png")
    return check.status


def _save(plot: Callable[..., Any], subject: Any, path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    plot(subject, ax=figure.subplots())
    figure.savefig(path, dpi=130)


def _heading(title: str) -> None:
    print(f"{title}\n{'=' * len(title)}\n")


def _say(text: str) -> None:
    print(textwrap.fill(text, _WIDTH), end="\n\n", flush=True)


def _show_code(*lines: str) -> None:
    print(textwrap.indent("\n".join(lines), "    "), end="\n\n")
