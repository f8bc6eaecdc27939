"""Which groups an export has: those that were asked for, or by default all that exist for the fit."""

from __future__ import annotations

from collections.abc import Sequence

from bayes_wreg._common import choice, require_memory
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._priors.families import Flat
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.variables import drawn_parameters

_DRAWN_PER_ROW = ("log_likelihood", "posterior_predictive", "prior_predictive")
_PER_ROW = (*_DRAWN_PER_ROW, "observed_data", "constant_data")
_DEFAULT = (
    "posterior",
    "log_likelihood",
    "posterior_predictive",
    "observed_data",
    "prior",
    "log_prior",
    "constant_data",
)
_WORKING_COPIES = 3.0
"""How many arrays of its size are held at once while a variable is drawn."""


def choose_groups(fit: Fit, groups: Sequence[str] | str | None) -> list[str]:
    """The names of the groups to export. One that was asked for and does not exist is refused, with the reason."""
    if groups is None:
        chosen = _default_groups(fit)
    else:
        asked = [groups] if isinstance(groups, str) else groups
        chosen = [choice(group, "Each of groups", (*_DEFAULT, "prior_predictive")) for group in asked]

    for group in chosen:
        _require_group(fit, group)
    return chosen


def require_memory_for(fit: Fit, chosen: list[str], n_draws: int, further_values: int) -> None:
    """Refuse an export that would not fit in memory. Each draw holds `further_values` beside the groups' own."""
    data = fit.problem.data
    n_unknowns = sum(len(latent.entry_names) for latent in fit.problem.latents)
    per_draw = _WORKING_COPIES * (n_unknowns + further_values)
    per_draw += sum(group in chosen for group in _DRAWN_PER_ROW) * data.n_rows
    if "prior_predictive" in chosen:
        per_draw += _WORKING_COPIES * data.n_rows

    require_memory(
        n_draws * per_draw,
        f"Exporting {n_draws:,} draws of {data.n_rows:,} rows and {len(data.design.coef_names):,} coefficients",
        'Pass groups=["posterior"] or fewer draws; post.loo() needs no draws.',
    )


def _default_groups(fit: Fit) -> list[str]:
    problem = fit.problem
    absent: set[str] = set()
    if not isinstance(problem.data, Observations):
        absent.update(_PER_ROW)
    if not _has_unknowns(fit) or _flat_prior_error(fit, "prior"):
        absent.add("prior")

    priors = {prior for parameter in problem.parameters for prior in parameter.priors}
    if problem.coefficients.flat[: problem.data.design.n_shown].all() and (fit.learned.is_single or priors <= {Flat()}):
        absent.add("log_prior")  # It is constant, which ArviZ cannot take.
    return [group for group in _DEFAULT if group not in absent]


def _require_group(fit: Fit, group: str) -> None:
    if group.startswith("prior") and (error := _flat_prior_error(fit, group)):
        raise error
    if group in ("prior", "log_prior") and not _has_unknowns(fit):
        fault = f"There is no {group} group to draw: the model has no coefficient or integrated value."
        raise InputError(fault, cure="Leave it out.", argument="groups")
    if group in _PER_ROW:
        fit.rows(f"The {group} group")


def _has_unknowns(fit: Fit) -> bool:
    return bool(fit.problem.data.design.coef_names) or bool(drawn_parameters(fit))


def _flat_prior_error(fit: Fit, group: str) -> InputError | None:
    """The error that says which flat prior keeps `group` from being drawn, or None if all are proper."""
    problem = fit.problem
    fault = f"There is no {group} group to draw, since the prior is flat for "
    if group == "prior_predictive" and fit.learned.population_mean is not None:
        return InputError(f"{fault}the mean of the true inputs.", cure="Leave it out.", argument="input_sd")
    if smooths := problem.data.design.smooths:
        return InputError(f"{fault}the straight line of {smooths[0].name}.", cure="Leave it out.", argument="groups")

    names = problem.data.design.coef_names
    flat = [name for name, is_flat in zip(names, problem.coefficients.flat, strict=True) if is_flat]
    if flat:
        cure = ("Give each a proper one with ", Argument("prior_sd"), f", as in prior_sd={{{flat[0]!r}: 10, …}}.")
        return InputError(f"{fault}{listed(flat)}.", cure=cure, argument="prior_sd")

    improper = [parameter.name for parameter in problem.parameters if not parameter.is_proper]
    if improper and not fit.learned.is_single:
        cure = ("Give ", Argument(improper[0]), " a proper one, such as bw.HalfNormal(1).")
        return InputError(f"{fault}{listed(improper)}.", cure=cure, argument=improper[0])
    return None
