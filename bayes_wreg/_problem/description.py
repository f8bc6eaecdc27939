"""A model's arguments, checked. `Model` adds the ways to bring data to them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from bayes_wreg._data.arrays import ArraySource
from bayes_wreg._data.records import Design, Source
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._priors.arguments import ByName, checked_argument
from bayes_wreg._priors.coefficients import Coefficients, lay_out
from bayes_wreg._priors.correlations import LKJ
from bayes_wreg._priors.families import Auto, Prior
from bayes_wreg._priors.group_arguments import DEFAULTS, checked_group_argument
from bayes_wreg._priors.ranges import checked_parameters
from bayes_wreg.kernels import Kernel, _as_kernel

Spread: TypeAlias = ArrayLike | Prior | Mapping[str, ArrayLike | Prior]
GroupSd: TypeAlias = float | Prior | Sequence[float | Prior]

_PRIOR_SPELLINGS = ("prior_precision", "prior_sd", "prior_cov")


def _comparable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return frozenset((name, _comparable(entry)) for name, entry in value.items())
    return value


@dataclass(frozen=True, eq=False, repr=False)
class Description:
    """The fields of `Model`, which documents them."""

    formula: str | None = None
    _: KW_ONLY
    basis: Callable[..., ArrayLike] | None = None
    prior_precision: Spread | None = None
    prior_sd: Spread | None = None
    prior_cov: ArrayLike | None = None
    prior_mean: ArrayLike | Mapping[str, ArrayLike] = 0.0
    kernel: Kernel | Callable[..., ArrayLike] | None = None
    noise: Noise | None = None
    group_sd: GroupSd | Mapping[str, GroupSd] = DEFAULTS["group_sd"]
    group_corr: LKJ | Mapping[str, LKJ] = DEFAULTS["group_corr"]
    parameters: Mapping[str, float | Prior] | None = None
    functions: Mapping[str, Callable[..., ArrayLike]] | None = None

    def __post_init__(self) -> None:
        # A lambda that comes back from another process is a new object, but its model is still this one.
        self.__dict__["_identity"] = os.urandom(16)
        spelled = [name for name in _PRIOR_SPELLINGS if getattr(self, name) is not None]
        if len(spelled) > 1:
            raise InputError(
                f"{' and '.join(spelled)} were given together.",
                cure="State the prior in just one way.",
                argument=spelled[0],
            )
        for name in (*spelled, "prior_mean"):
            object.__setattr__(self, name, checked_argument(getattr(self, name), name))
        if self.noise is not None and not isinstance(self.noise, Noise):
            raise InputError(
                Argument("noise"),
                f" must be a bw.Noise, such as bw.Noise(scale=bw.Auto()), not {self.noise!r}.",
                cure="Known errors go to fit, as noise_sd.",
            )
        if self.basis is not None and (isinstance(self.basis, type) or not callable(self.basis)):
            raise InputError(
                Argument("basis"), f" must be a callable, such as bw.basis.Polynomial(3), not {self.basis!r}."
            )
        if self.kernel is not None:
            _as_kernel(self.kernel)
        object.__setattr__(self, "parameters", checked_parameters(self.parameters))
        object.__setattr__(self, "functions", self._checked_functions())
        self._check_parameters()
        if self.formula is not None:
            self._check_formula()
        elif not self._is_linear and (spelled or np.any(self.prior_mean != 0)):
            raise InputError(
                f"{(*spelled, 'prior_mean')[0]} was given, but a kernel on arrays has no linear part unless there "
                "is a basis.",
                cure="Add one, such as basis=bw.basis.Polynomial(1), or set the kernel's amplitude instead.",
            )
        for name in DEFAULTS:
            object.__setattr__(self, name, checked_group_argument(getattr(self, name), name, self._groupings))

    @cached_property
    def _text(self) -> str:
        """The formula, with the functions that it may call."""
        from bayes_wreg._data.formula.own_functions import WithFunctions

        return WithFunctions.of(str(self.formula), self.functions)

    @property
    def _parsed(self) -> Any:
        """The `Formula`, or None if there is none."""
        if not isinstance(self.formula, str):
            return None
        from bayes_wreg._data.formula.parse import parse

        return parse(self._text)

    @property
    def _groupings(self) -> list[str]:
        """Those of the group terms, and those over which unknowns are pooled."""
        parsed = self._parsed
        return [] if parsed is None else list(dict.fromkeys([*parsed.groupings, *parsed.pooled]))

    @property
    def _has_group_terms(self) -> bool:
        return self._parsed is not None and bool(self._parsed.groups)

    @property
    def _has_kernel(self) -> bool:
        return self.kernel is not None

    @property
    def _is_equation(self) -> bool:
        return self._parsed is not None and self._parsed.is_equation

    @property
    def _has_varying_columns(self) -> bool:
        """Whether it is an equation that is more than a design matrix."""
        return bool(self._learned or (self._is_equation and self._parsed.indexes))

    @property
    def _learned(self) -> dict[str, Prior]:
        """The parameters of an equation that are not fixed."""
        return {name: value for name, value in (self.parameters or {}).items() if isinstance(value, Prior)}

    def _checked_functions(self) -> ByName | None:
        functions = self.functions
        if functions is None or (isinstance(functions, Mapping) and not functions):
            return None
        is_by_name = isinstance(functions, Mapping) and all(isinstance(n, str) and n.isidentifier() for n in functions)
        if not (is_by_name and all(map(callable, functions.values()))):
            fault = f" must be a dict from names to functions, not {functions!r}."
            raise InputError(Argument("functions"), fault, cure='Write it like {"shape": shape}.')
        if self.formula is None:
            cure = "With arrays, give a function as basis."
            raise InputError(Argument("functions"), " is for a formula, and this model has none.", cure=cure)
        return ByName(functions)

    def _check_parameters(self) -> None:
        if self._is_equation:
            from bayes_wreg._data.formula.equation_fit import check_equation

            check_equation(self._text, self.parameters or {})
        elif self.parameters:
            cure = "Write one with = in place of ~, such as 'y = a * exp(-x / tau)'."
            raise InputError(Argument("parameters"), " is for an equation, and this model has none.", cure=cure)
        spreads = [self._prior]
        if isinstance(self._prior, Mapping):
            spreads = [entry for key, entry in self._prior.items() if key not in self._smooth_keys.values()]
        if self._has_varying_columns and any(isinstance(spread, Auto) for spread in spreads):
            fault = " cannot be Auto(), which takes its scale from the columns: those of an equation are not fixed."
            raise InputError(Argument(str(self._spelling)), fault, cure="State a prior, such as bw.HalfNormal(1).")

    def _check_formula(self) -> None:
        if not isinstance(self.formula, str):
            raise InputError(
                Argument("formula"),
                f' must be text, such as "y ~ x", not {self.formula!r}.',
                cure="Name other arguments.",
            )
        if self.basis is not None:
            raise InputError(
                Argument("formula"),
                " and basis were given together.",
                cure="Write the basis in the formula, or use arrays.",
            )
        from bayes_wreg._data.formula.parse import check_formula

        check_formula(self._text)
        self._kernel_columns()
        if self._parsed.smooths:
            self._give_smooths_priors()

    def _give_smooths_priors(self) -> None:
        """Add `Auto()` to the prior, for each smooth that it does not name."""
        from bayes_wreg._data.formula.smooths import check_smooths

        smooths = self._parsed.smooths
        check_smooths(self._parsed)
        spelling = self._spelling or "prior_sd"
        if self._spelling and not isinstance(self._prior, Mapping):
            fault = f" must go by name, since a smooth such as {smooths[0]} has a prior of its own."
            raise InputError(Argument(spelling), fault, cure="Give a dict with an entry for each term that it covers.")

        named = self._smooth_keys
        defaults = {name: Auto() for name in smooths if name not in named}
        object.__setattr__(self, spelling, ByName({**(self._prior or {}), **defaults}))

    @property
    def _smooth_keys(self) -> dict[str, str]:
        """Each smooth's key in the prior."""
        if self._parsed is None or not self._parsed.smooths:
            return {}
        from bayes_wreg._data.formula.smooths import find_smooth

        return {name: key for key in self._prior or () if (name := find_smooth(self._parsed, key))}

    @property
    def _noise(self) -> Noise:
        return _PLAIN_NOISE if self.noise is None else self.noise

    def _for_errors(self, are_stated: bool) -> Self:
        """The model for rows that do, or do not, state their errors. If nothing sizes the noise, it is learned."""
        if are_stated or self._noise._has_size:
            return self
        return replace(self, noise=replace(self._noise, scale=Auto()))

    @property
    def _is_linear(self) -> bool:
        return self.kernel is None or self.basis is not None or self.formula is not None

    @property
    def _spelling(self) -> str | None:
        return next((name for name in _PRIOR_SPELLINGS if getattr(self, name) is not None), None)

    @property
    def _prior(self) -> Any:
        return self._spelling and getattr(self, self._spelling)

    def _kernel_columns(self) -> tuple[str, ...]:
        return () if self.kernel is None else _as_kernel(self.kernel)._column_names()

    def _kernel_levels(self) -> tuple[Any, ...]:
        return () if self.kernel is None else _as_kernel(self.kernel)._level_columns()

    def _source(self, X: Any, y: Any, in_pieces: bool = False) -> Source:
        if self.formula is None:
            return ArraySource(X, y, self.basis, self._is_linear)
        if y is not None:
            raise InputError(
                Argument("A"),
                " model with a formula takes one table, which holds the response too.",
                cure="Leave y out.",
            )
        if self._is_equation:
            from bayes_wreg._data.formula.equation_fit import EquationSource

            return EquationSource(
                self._text, X, self.parameters or {}, self._kernel_columns(), self._kernel_levels(), in_pieces
            )
        from bayes_wreg._data.formula.first_fit import TableSource

        by_name = self._prior if isinstance(self._prior, Mapping) else {}
        shared = frozenset(key for key, entry in by_name.items() if isinstance(entry, Prior))
        return TableSource(
            self._text,
            X,
            every_level=shared,
            kernel_columns=self._kernel_columns(),
            kernel_levels=self._kernel_levels(),
            in_pieces=in_pieces,
            fixed_keys=[key for key, entry in by_name.items() if isinstance(entry, float) and 0 < entry < np.inf],
        )

    def _layout(self, design: Design) -> Coefficients:
        return lay_out(self._spelling, self._prior, self.prior_mean, design, self._smooth_keys)

    def _require_prior_mean_counts(self, design: Design) -> None:
        """Refuse a `prior_mean` that would be ignored, since its coefficient's prior is flat.

        One number for all the coefficients need only count for some, as it does where just the intercept is flat.
        A vector may hold anything where a vector or matrix of the prior's spread says that a coefficient is flat.
        """
        if isinstance(self.prior_mean, float) and self.prior_mean == 0:
            return
        prior = self._layout(design)
        is_ignored = prior.flat & (prior.mean != 0)
        is_one_for_all = isinstance(self.prior_mean, float) and not prior.flat.all()
        are_vectors = isinstance(self.prior_mean, np.ndarray) and isinstance(self._prior, np.ndarray)
        if is_ignored.any() and not (is_one_for_all or are_vectors):
            names = [design.coef_names[column] for column in np.flatnonzero(is_ignored)]
            raise InputError(
                Argument("prior_mean"),
                f" would be ignored for {listed(names)}, whose prior is flat.",
                cure=f"Say how sure that mean is, as in prior_sd={{{names[0]!r}: 1}}, or leave it out.",
            )

    def _key(self) -> tuple[Any, ...]:
        return tuple(_comparable(self._noise if f.name == "noise" else getattr(self, f.name)) for f in fields(self))

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Description) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        shown = [] if self.formula is None else [repr(self.formula)]
        with np.printoptions(threshold=12):
            for field in fields(self)[1:]:
                value = getattr(self, field.name)
                if value is not None and not (isinstance(value, float | Prior) and value == field.default):
                    shown.append(f"{field.name}={value!r}")
        return f"Model({', '.join(shown)})"


_PLAIN_NOISE = Noise()
Described = TypeVar("Described", bound=Description)
