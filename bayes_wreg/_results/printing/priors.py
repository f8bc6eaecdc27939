"""The small print below a fit: its priors, what was held fixed, and how it was computed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from typing import Any

import numpy as np

from bayes_wreg._priors.correlations import LKJ
from bayes_wreg._priors.families import Flat, Prior
from bayes_wreg._priors.group_arguments import sd_name
from bayes_wreg._priors.ranges import SearchedWithin
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.printing.digits import brief
from bayes_wreg.kernels import _as_kernel

_METHODS = {
    "fixed": "Solved exactly",
    "optimize": "Optimised",
    "quadrature": "Integrated by quadrature",
    "lattice": "Integrated by quadrature",
    "sampler": "Sampled",
    "nuts": "Sampled by NUTS",
    "gibbs": "Sampled",
}
_FLAT = "flat"
_MOST_NAMES = 3
"""So many unknowns with one prior are named, and the rest are counted."""
_MOST_CLAUSES = 6


def _prior_text(prior: Prior) -> str:
    if isinstance(prior, Flat | SearchedWithin):
        return _FLAT
    return f"{type(prior).__name__}({', '.join(map(brief, astuple(prior)))})"


def _coefficient_priors(fit: Fit) -> Iterator[tuple[str, str]]:
    """Each shown coefficient with its prior, in the spelling that the model has."""
    design = fit.problem.data.design
    prior = fit.problem.coefficients
    spread_name = "precision" if fit.model._spelling == "prior_precision" else "sd"
    learned = {int(column): shared.name for shared in prior.learned for column in shared.columns}

    for column, is_flat in enumerate(prior.flat[: design.n_shown]):
        if is_flat:
            text = _FLAT
        elif prior.values.ndim == 2:
            text = f"multivariate normal, from {fit.model._spelling}"
        else:
            precision = prior.values[column]
            spread = learned.get(column) or brief(precision if spread_name == "precision" else precision**-0.5)
            text = f"Normal({brief(prior.mean[column])}, {spread_name}={spread})"
        yield design.coef_names[column], text


def _hyperpriors(fit: Fit) -> Iterator[tuple[str, str]]:
    """Each hyperparameter with its prior, in the table's order. A vector goes by entry only if the priors differ."""
    of_noise = fit.problem.likelihood.parameters
    for parameter in sorted(fit.problem.parameters, key=lambda learned: (not learned.in_mean, learned in of_noise)):
        if not parameter.is_shown:
            continue
        if len(set(parameter.priors)) == 1:
            yield parameter.name, _prior_text(parameter.priors[0])
        else:
            yield from zip(parameter.entry_names, map(_prior_text, parameter.priors), strict=True)


def _names_by_prior(priors: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, text in priors:
        names[text].append(name)
    return names


def _clause(names: list[str], prior: str) -> str:
    subject = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        subject += f" and {len(names) - _MOST_NAMES:,} more"
    return f"{subject} ~ {prior}"


def _coefficient_clauses(fit: Fit) -> list[str]:
    names = _names_by_prior(_coefficient_priors(fit))
    if len(names) > _MOST_NAMES:
        return [f"coefficients ~ as given in {fit.model._spelling}"]
    if len(names) == 1:
        return [_clause(["coefficients"], *names)]
    return [_clause(members, prior) for prior, members in names.items()]


def _priors(fit: Fit) -> list[str]:
    clauses = _coefficient_clauses(fit)
    clauses += [_clause(names, prior) for prior, names in _names_by_prior(_hyperpriors(fit)).items()]
    if not clauses:
        return []
    if all(clause.endswith(f" ~ {_FLAT}") for clause in clauses):
        return ["Priors: flat."]
    if len(clauses) > _MOST_CLAUSES + 1:
        clauses[_MOST_CLAUSES:] = [f"and {len(clauses) - _MOST_CLAUSES} more, which the fit's model holds"]
    return [f"Priors: {'; '.join(clauses)}."]


def _fixed(fit: Fit) -> list[str]:
    """The numbers that stand where a prior might have."""
    model = fit.model
    noise = model._noise
    values: dict[str, Any] = {f"{model._spelling}.{key}": model._prior[key] for key in model._smooth_keys.values()}
    for term in fit.problem.terms:
        values |= {sd_name(prior.grouping.name): prior.sd_priors for prior in term.effects}
    values |= {pool.sd_name + f"[{name}]": pool.sd_prior for name, pool in fit.problem.pools.items()}
    if model._has_kernel:
        values |= {argument.name: argument.value for argument in _as_kernel(model.kernel)._arguments()}
    values |= {name: value for name, value in vars(noise).items() if value != getattr(type(noise), name)}

    clauses = []
    for name, value in values.items():
        entries = value if isinstance(value, tuple) else (value,)
        if not all(isinstance(entry, Prior) for entry in entries):
            texts = ["learned" if isinstance(entry, Prior) else brief(entry) for entry in entries]
            clauses.append(f"{name} = {texts[0] if len(set(texts)) == 1 else ', '.join(texts)}")
    return [f"Fixed: {'; '.join(clauses)}."] if clauses else []


def _is_reml(fit: Fit) -> bool:
    """Whether variances were optimised, and no prior moved any estimate."""
    problem = fit.problem
    if fit.learned.method != "optimize" or all(parameter.in_mean for parameter in problem.parameters):
        return False

    is_fixed = ~problem.coefficients.flat
    for shared in problem.coefficients.learned:
        is_fixed[shared.columns] = False
    priors = (prior for parameter in problem.parameters if parameter.is_shown for prior in parameter.priors)
    return not np.any(is_fixed) and all(prior in (Flat(), LKJ(1.0)) or not prior._moves_estimate for prior in priors)


def _method(fit: Fit) -> str:
    method = "Optimised by REML" if _is_reml(fit) else _METHODS[fit.learned.method]
    if fit.linearised:
        method += " and linearised"
    if fit.learned.chains:
        method += f" ({len(fit.learned.weights):,} draws)"
    return f"{method}, in the {fit.solver.form} form."


def footer(fit: Fit) -> list[str]:
    """Its lines."""
    return [*_priors(fit), *_fixed(fit), _method(fit)]
