"""What each `Auto()` prior becomes, given the data.

Most become a half-normal or log-normal prior whose size is the scatter of y about the fixed terms, which `scatter.py`
measures. The docstring of `Auto` lists the rules.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._data.groupings import Grouping
from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._likelihoods.noise import Noise, far_covariates
from bayes_wreg._priors.arguments import ByName
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._priors.families import Auto, Gamma, HalfNormal, LogNormal, Normal, Prior, is_learned
from bayes_wreg._priors.group_arguments import entry_for, sds_for
from bayes_wreg._priors.ranges import is_pooled_on_logarithm, prior_sd
from bayes_wreg._problem.description import Described, Description
from bayes_wreg._problem.scatter import FittedCurve, Scatter, scatter_of_rows, scatter_of_summaries, useful_rows
from bayes_wreg._terms.gaussian_process import input_spread, unit_sd
from bayes_wreg.kernels import Kernel, Periodic, _as_kernel, _Combination, _Product

_SCATTER = "the scatter of the measured y"
_LOG_NOISE_RANGE = 3.0
"""The prior sd of the change in the log of the noise over the whole range of a covariate: a factor of 20."""
_GROUP_MARGIN = 2.0
"""A group's sd is learned from its few levels, not from the many rows, so its prior is this much wider."""
_LOG_SD_WIDTH = 2.0
"""The prior sd of log(prior_sd). It is wide, since columns that nearly cancel need very large coefficients."""
_RELATIVE_PRIOR = HalfNormal(0.5)
"""A coefficient of variation much above 1 would make the sign of a reading a matter of chance."""
_DOF_PRIOR = Gamma(2.0, 0.1)
"""The prior of Juárez and Steel (2010, J. Bus. Econ. Stat. 28, 52) on the degrees of freedom of Student's t."""


def has_auto(value: Any) -> bool:
    """Whether `Auto()` stands anywhere in a model, or in one of its arguments."""
    if isinstance(value, Description):
        return has_auto((value._prior, value.noise, value.kernel, _group_sds(value)))
    if isinstance(value, Noise):
        return has_auto((value.scale, value.extra_sd, value.relative_sd, value.scale_slope, value.dof))
    if isinstance(value, Kernel):
        return any(has_auto(argument) for *_, argument in value._arguments())
    if isinstance(value, ByName | tuple):
        return any(map(has_auto, value.values() if isinstance(value, ByName) else value))
    return isinstance(value, Auto)


def _group_sds(model: Description) -> tuple[Any, ...]:
    return tuple(entry_for(model.group_sd, "group_sd", name) for name in model._groupings)


def resolved(
    model: Described,
    data: Observations | Summaries,
    curve: FittedCurve | None = None,
    coefficient_sizes: Mapping[str, float] | None = None,
) -> Described:
    """A model that has `Auto()`, with each replaced by the prior that it stands for on these data.

    For an equation, the scatter is that about its fitted `curve`, or without one about a constant. `coefficient_sizes`
    are those of `Equation.coefficient_sizes` at its best fit.
    """
    prior = model._layout(data.design)
    if isinstance(data, Summaries):  # They allow `Auto()` for the scale alone.
        scale = _scale_prior(scatter_of_summaries(data, prior).upper_limit, data.noise.argument is not None)
        return replace(model, noise=replace(model._noise, scale=scale))

    sizes = _Sizes(data, prior, model._noise, curve, coefficient_sizes or {})
    changes: dict[str, Any] = {}
    if model._spelling and has_auto(model._prior):
        changes[model._spelling] = _resolve_prior(model._prior, sizes)
    if has_auto(model.noise):
        changes["noise"] = _resolve_noise(model._noise, sizes)
    if has_auto(model.kernel):
        changes["kernel"] = _resolve_kernel(_as_kernel(model.kernel), sizes)
    if has_auto(_group_sds(model)):
        changes["group_sd"] = _resolve_group_sd(model, sizes)
    return replace(model, **changes)


class _Sizes:
    """The sizes that some rows suggest, each measured once."""

    def __init__(
        self,
        data: Observations,
        prior: Coefficients,
        noise: Noise,
        curve: FittedCurve | None,
        coefficient_sizes: Mapping[str, float],
    ) -> None:
        self.data = data
        self.prior = prior
        self.noise = noise
        self.curve = curve
        self.coefficient_sizes = coefficient_sizes

    @cached_property
    def useful(self) -> Observations:
        return useful_rows(self.data)

    @cached_property
    def scatter(self) -> Scatter:
        """The scatter about the fixed terms, in the units of y. If the useful rows have none, all the rows count."""
        scatter = scatter_of_rows(self.useful, self.prior, curve=self.curve)
        if scatter.sd or self.useful is self.data:
            return scatter
        return scatter_of_rows(self.data, self.prior, curve=self.curve)

    @cached_property
    def stated_sd(self) -> float:
        """The typical stated error, or 0 where there is none."""
        if self.data.noise.argument is None:
            return 0.0
        factor = 1.0 if isinstance(self.noise.scale, Prior) else self.noise.scale
        return factor * math.sqrt(np.median(self.data.noise.row_variance))

    def spread(self, argument: str) -> float:
        """The size for a prior in the units of y: the scatter, or the typical stated error if that is larger.

        A few rows may agree closely by chance, which is no evidence that an sd is far below their errors.
        """
        return _usable(max(self.scatter.sd, self.stated_sd), argument, _SCATTER)


def _usable(size: float, argument: str, what: str) -> float:
    """Return `size`, or refuse `Auto()` for the `argument` if it is zero or not finite. `what` describes the size."""
    if not 0 < size < math.inf:
        raise InputError(
            "Auto() for ",
            Argument(argument),
            f" takes its scale from {what}, which is {size:g} here.",
            cure="State a prior, such as bw.HalfNormal(1).",
        )
    return float(size)


def _resolve_prior(argument: Any, sizes: _Sizes) -> Any:
    """`prior_sd` or `prior_precision` without `Auto()`."""
    priors: dict[Any, Prior] = {}
    for term in sizes.prior.learned:
        if isinstance(term.prior, Auto):
            column_size = sizes.prior.column_size(term, sizes.useful) or sizes.prior.column_size(term, sizes.data)
            log_size = math.log(sizes.spread(term.name) / _usable(column_size, term.name, "the size of its columns"))
            if term.is_sd:
                priors[term.key] = LogNormal(log_size, _LOG_SD_WIDTH)
            else:  # The same prior, on 1/sd².
                priors[term.key] = LogNormal(-2 * log_size, 2 * _LOG_SD_WIDTH)
    return ByName({**argument, **priors}) if isinstance(argument, ByName) else priors[None]


def _resolve_noise(noise: Noise, sizes: _Sizes) -> Noise:
    """`noise` without `Auto()`."""
    stated = sizes.data.noise
    changes: dict[str, Any] = {}

    if isinstance(noise.scale, Auto):
        changes["scale"] = _scale_prior(_largest_scale(noise, sizes), stated.argument is not None)

    if isinstance(noise.extra_sd, Auto):
        excess_variance = max(0.0, sizes.scatter.sd**2 - sizes.stated_sd**2)
        beyond_errors = replace(sizes.scatter, sd=math.sqrt(excess_variance))
        changes["extra_sd"] = HalfNormal(max(beyond_errors.upper_limit, sizes.spread("extra_sd")))

    if isinstance(noise.relative_sd, Auto):
        changes["relative_sd"] = _RELATIVE_PRIOR

    if isinstance(noise.dof, Auto):
        changes["dof"] = _DOF_PRIOR

    if has_auto(noise.scale_slope) and stated.covariates is not None:
        # A range, not an sd: a spline's column is small nearly everywhere, and its sd says little of its effect.
        changes["scale_slope"] = tuple(
            Normal(0.0, _LOG_NOISE_RANGE / _usable(np.ptp(column), "scale_slope", "a covariate's range"))
            if isinstance(slope, Auto)
            else slope
            for slope, column in zip(noise._slopes(stated), stated.covariates.T, strict=True)
        )
    return replace(noise, **changes)


def _scale_prior(largest: float, states_errors: bool) -> Prior:
    """The prior on `scale`. Where errors are stated its size is at least 1, so that it allows them to be right."""
    return HalfNormal(_usable(max(largest, 1.0 if states_errors else 0.0), "scale", _SCATTER))


def _largest_scale(noise: Noise, sizes: _Sizes) -> float:
    """The largest `scale` that the rows leave plausible."""
    data = sizes.data
    if noise._adds_variance:  # A row's stated error may then be next to nothing, so the rows are not weighed by it.
        rms = _usable(math.sqrt(np.mean(sizes.useful.noise.row_variance)), "scale", "the rms of the stated sds")
        largest = sizes.scatter.upper_limit / rms
    else:
        largest = scatter_of_rows(data, sizes.prior, np.sqrt(data.noise.row_variance), sizes.curve).upper_limit
    if data.noise.covariates is None:
        return largest

    far = far_covariates(data.noise)
    if far and is_learned(noise.scale_slope):
        raise InputError(
            Argument("noise_covariates"),
            f" {listed(far)} lie far from zero. scale is the noise at zero, which Auto() cannot size from these rows.",
            cure="Subtract a typical value from each.",
        )
    # The scale applies where the covariates are zero, which may be the noisiest end of their range.
    fixed_slopes = np.array([0.0 if isinstance(slope, Prior) else slope for slope in noise._slopes(data.noise)])
    margin = _LOG_NOISE_RANGE / 2 if is_learned(noise.scale_slope) else 0.0
    return largest * math.exp(margin - float(np.min(data.noise.covariates @ fixed_slopes)))


def _resolve_group_sd(model: Description, sizes: _Sizes) -> ByName:
    """`group_sd` without `Auto()`."""
    of_terms = {grouping.name: grouping for grouping in sizes.data.groupings}
    priors = {}
    for name, columns in sizes.data.effect_names.items():
        n_of_terms = len(of_terms[name].names) if name in of_terms else 0
        sds = list(sds_for(model.group_sd, name, columns))
        for column in (column for column, sd in enumerate(sds) if isinstance(sd, Auto)):
            if column < n_of_terms:
                sds[column] = HalfNormal(_size_of_term(of_terms[name], column, sizes))
            else:
                sds[column] = HalfNormal(_size_of_pooled(columns[column], model, sizes))
        priors[name] = tuple(sds)
    return ByName(priors)


def _size_of_term(grouping: Grouping, column: int, sizes: _Sizes) -> float:
    """Of the effects of one column of a group term."""
    spreads = [_usable(spread, "group_sd", "the sd of a slope's column") for spread in grouping.spreads]
    size = _GROUP_MARGIN * sizes.spread("group_sd") / spreads[column]
    if column == grouping.intercept:  # It lies at x = 0, so its prior covers what the slopes add on the way.
        size *= 1 + float(np.sum(np.abs(grouping.centres) / spreads))
    return size


def _size_of_pooled(name: str, model: Description, sizes: _Sizes) -> float:
    """Of the effects of a pooled unknown, in its own units."""
    prior = model._learned.get(name)
    if prior is None:
        return _GROUP_MARGIN * sizes.spread("group_sd") * sizes.coefficient_sizes.get(name, 1.0)
    return 1.0 if is_pooled_on_logarithm(prior) else _usable(prior_sd(prior), "group_sd", f"the prior sd of {name!r}")


def _auto_amplitudes(kernel: Kernel) -> int:
    """The most `Auto()` amplitudes that multiply each other."""
    if isinstance(kernel, _Combination):
        counts = [_auto_amplitudes(part) for part in kernel.parts]
        return sum(counts) if isinstance(kernel, _Product) else max(counts)
    return int(isinstance(getattr(kernel, "amplitude", None), Auto))


def _resolve_kernel(kernel: Kernel, sizes: _Sizes) -> Kernel:
    """`kernel` without `Auto()`."""
    if _auto_amplitudes(kernel) > 1:
        raise InputError(
            "A product of kernels has Auto() for two amplitudes, but only their product counts.",
            cure="Fix one.",
            argument="kernel",
        )
    leaves = kernel._located(sizes.data.design.kernel_names, levels_follow=True)._leaves()

    priors: dict[str, Any] = {}
    for name, index, argument, value in kernel._arguments():
        if not has_auto(value):
            continue
        leaf = leaves[index]
        if argument == "amplitude":
            priors[name] = _amplitude_prior(name, leaf, sizes)
        elif argument != "lengthscale":
            raise InputError(
                f"Auto() cannot guess {name}.",
                cure="State a prior, such as bw.LogNormal(mu, sigma).",
                argument="kernel",
            )
        elif isinstance(value, tuple):
            priors[name] = tuple(
                _lengthscale_prior(name, leaf, [column], sizes) if isinstance(entry, Auto) else entry
                for entry, column in zip(value, leaf._columns, strict=True)
            )
        else:
            priors[name] = _lengthscale_prior(name, leaf, list(leaf._columns), sizes)
    return kernel._bound(priors)


def _amplitude_prior(name: str, leaf: Any, sizes: _Sizes) -> Prior:
    """A prior under which the process of the kernel `leaf` is about as large as the scatter."""
    sd_at_unit_amplitude = _usable(unit_sd(leaf, sizes.data.kernel_inputs), name, "the size of its inputs")
    # Inputs far from zero make a Linear curve large without making it steep, so they never narrow the prior.
    return HalfNormal(sizes.spread(name) / min(1.0, sd_at_unit_amplitude))


def _lengthscale_prior(name: str, leaf: Any, columns: list[int], sizes: _Sizes) -> Prior:
    """A prior centred on half the spread of the inputs in `columns`. A periodic kernel's lengthscale has no units."""
    if isinstance(leaf, Periodic):
        return LogNormal(0.0, 1.0)
    spread = input_spread(sizes.useful.kernel_inputs[:, columns]) or input_spread(sizes.data.kernel_inputs[:, columns])
    return LogNormal(math.log(_usable(spread, name, "the spread of its inputs") / 2), 1.0)
