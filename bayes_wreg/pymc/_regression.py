"""`MarginalRegression`: reading and checking its arguments, any of which may be an expression."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.traversal import ancestors
from scipy.sparse import issparse

from bayes_wreg._common import EPS, Array
from bayes_wreg._data.arrays import ArrayDesign, ArraySource, pandas_index
from bayes_wreg._data.noise import GivenNoise
from bayes_wreg._data.observe import _refuse, _require_same_index
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._priors.arguments import checked_argument
from bayes_wreg._priors.coefficients import lay_out
from bayes_wreg._priors.families import Prior
from bayes_wreg.pymc._compile import at_some_point
from bayes_wreg.pymc._density import Layout
from bayes_wreg.pymc._unknowns import tensor
from bayes_wreg.pymc._variable import marginal_variable, prior_root

Values: TypeAlias = ArrayLike | pt.Variable | Sequence[float | pt.Variable]

_RANK_TOLERANCE = 8 * EPS
"""For each column, a singular value below this share of the largest is a rounding error of zero."""
_INVOLVED = 1e-6
"""A column with a smaller weight than this in a linear dependence takes no part in it."""


def MarginalRegression(
    name: str,
    X: Values,
    *,
    observed: Values,
    noise_sd: Values | None = None,
    noise_var: Values | None = None,
    noise_precision: Values | None = None,
    noise_cov: Values | None = None,
    prior_precision: Values | Mapping[str, Values] | None = None,
    prior_sd: Values | Mapping[str, Values] | None = None,
    prior_cov: Values | None = None,
    prior_mean: Values | Mapping[str, Values] = 0.0,
    dims: str | Sequence[str] | None = None,
) -> pt.TensorVariable:
    """Add to the current `pm.Model` the likelihood of y = X w + noise, with the Gaussian or flat w integrated out.

    X, the noise and the prior may be numbers, `pm.Data`, or expressions in other random variables. `recover_coef`
    draws w afterwards. All rows form one observation, so predict from `unmarginalize` of the model.

    Parameters
    ----------
    name
        The observed variable's name.
    X
        The N×D design matrix; a vector is one column. No intercept is added.
    observed
        The N values of y: numbers or `pm.Data`.
    noise_sd, noise_var, noise_precision, noise_cov
        Exactly one, as in `Model.fit`.
    prior_precision, prior_sd, prior_cov, prior_mean
        As in `Model`; none of the first three is a flat prior.
    dims
        The name of the rows' axis.

    Returns
    -------
    pytensor.tensor.TensorVariable
        The observed variable.

    Notes
    -----
    A DataFrame's columns, or the second dim of a `pm.Data`, label the coefficients. A row of zero precision counts
    for nothing, unless the noise is a matrix, which refuses it. A flat prior has density 1, as in `pm.Flat`.

    X, the noise and the prior may be numbers, `pm.Data`, expressions in other random variables, or lists of these:
    `prior_sd=[np.inf, tau, tau]` leaves an intercept flat. Numbers and data are checked as in `fit` when the variable
    is made. Of a random argument only the shape is checked, and a value outside its support has log density −∞. The
    number of columns, and which of them are flat, cannot change afterwards.

    The density is plain PyTensor, so gradients and every sampler work. It solves a D×D system, or an N×N one when
    there are more proper coefficients than rows. Both go through QR, so uncentred columns such as timestamps are
    safe.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     sd = pm.HalfNormal("sd")
    ...     y = bw.pymc.MarginalRegression("y", [1, 2, 3], observed=[2.1, 3.9, 6.2], noise_sd=sd, prior_sd=10)
    >>> sorted(variable.name for variable in bw.pymc.unmarginalize(model).free_RVs)
    ['sd', 'y_coef']
    """
    model = pm.modelcontext(None)
    noise = _one_of(noise_sd=noise_sd, noise_var=noise_var, noise_precision=noise_precision, noise_cov=noise_cov)
    if not noise:
        raise InputError("No noise was stated.", cure="Give one of noise_sd, noise_var, noise_precision or noise_cov.")
    prior = _one_of(prior_precision=prior_precision, prior_sd=prior_sd, prior_cov=prior_cov) or {"prior_precision": 0.0}

    rows = {"X": X, "observed": observed, **noise}
    indexes = {argument: pandas_index(value) for argument, value in rows.items()}
    _require_same_index({argument: index for argument, index in indexes.items() if index is not None})
    design, y, stated_noise, prior_spread, prior_centre = _read(model, {**rows, **prior, "prior_mean": prior_mean})
    _require_data(y)

    source = ArraySource(design.value, y.value, None, True)
    columns, weightless = _checked_rows(source, design, stated_noise)
    flat, mean, root = _prior(prior_spread, prior_centre, columns)
    if not design.random:
        _require_identified(source.X[~weightless], flat, columns)

    # Noise that is held in pm.Data may be given rows of zero precision later.
    noise_is_data = stated_noise.expression is not None and not stated_noise.random
    drops_rows = bool(weightless.any()) or noise_is_data
    layout = Layout(flat, source.n_rows, drops_rows, _axis(model, name, X, columns))

    matrix = design.tensor(source.X)
    if matrix.ndim != 2:
        matrix = matrix.reshape((-1, 1))
    variance = _variance(stated_noise, matrix.shape[0], source.n_rows)
    observed = source.y if y.expression is None else y.expression
    return marginal_variable(name, layout, matrix, variance, mean, root, observed=observed, dims=dims)


@dataclass(frozen=True, eq=False)
class _Argument:
    """One argument of `MarginalRegression`.

    Attributes:
        value: What the user passed; or for an expression, what it comes to at some point of the model.
        expression: The tensor, if the argument holds `pm.Data` or random variables.
        random: Whether it depends on a random variable.
    """

    name: str
    value: Any
    expression: Any = None
    random: bool = False

    def tensor(self, numbers: Any) -> Any:
        """The expression, or else `numbers`: the value once checked."""
        return tensor(numbers) if self.expression is None else self.expression.astype("float64")


def _one_of(**alternatives: Any) -> dict[str, Any]:
    """The one argument among some alternatives that was passed, by its name. Empty if none was."""
    passed = {name: value for name, value in alternatives.items() if value is not None}
    if len(passed) > 1:
        raise InputError(f"{' and '.join(passed)} were given together.", cure="Give just one of them.")
    return passed


def _has_tensor(value: Any) -> bool:
    return any(map(_has_tensor, value)) if isinstance(value, list | tuple) else isinstance(value, pt.Variable)


def _stacked(value: Any) -> Any:
    return pt.stack([_stacked(entry) for entry in value]) if isinstance(value, list | tuple) else tensor(value)


def _read(model: pm.Model, passed: dict[str, Any]) -> list[_Argument]:
    """The arguments in their order. Each expression is evaluated once, so that it can be checked as numbers are."""
    for name, value in passed.items():
        entries = value.values() if isinstance(value, Mapping) else [value]
        if any(isinstance(entry, Prior) for entry in entries):
            raise InputError(
                f"{name} has a prior of bw.Model.", cure="Here, pass a PyMC variable: pm.HalfNormal('sd', 1)."
            )
    priors = {name: _by_position(value, name, passed["X"]) for name, value in passed.items() if "prior" in name}
    passed = passed | priors

    arguments = {name: _Argument(name, value) for name, value in passed.items()}
    expressions = {name: _stacked(value) for name, value in passed.items() if _has_tensor(value)}
    if expressions:
        values = at_some_point(model, list(expressions.values()))
        for (name, expression), value in zip(expressions.items(), values, strict=True):
            is_random = not set(model.basic_RVs).isdisjoint(ancestors([expression]))
            arguments[name] = _Argument(name, value, expression, is_random)
    return list(arguments.values())


def _require_data(y: _Argument) -> None:
    """Raise unless `observed` is numbers, or a vector in `pm.Data`."""
    if y.random:
        raise InputError(
            Argument("observed"),
            " depends on a random variable, but must be data.",
            cure="To add an uncertain term to the mean, give it a column of X with a known coefficient: prior_mean "
            "1 and a tiny prior_sd.",
        )
    if y.expression is not None and np.ndim(y.value) != 1:
        raise InputError(
            Argument("observed"),
            f" must be a vector, but this pm.Data has shape {np.shape(y.value)}.",
            cure="Flatten the values before pm.Data takes them, as with y.ravel().",
        )


def _by_position(value: Any, argument: str, X: Any) -> Any:
    """A dict by column name that holds expressions, as a list with an entry per column. Anything else as it is."""
    if not isinstance(value, Mapping) or not _has_tensor(list(value.values())):
        return value
    if _has_tensor(X):
        raise InputError(
            Argument(argument), " names columns, but X is an expression.", cure="Give a list with an entry per column."
        )
    design = ArraySource(X, None, None, True, response=False).build(None)[0]

    # Number the keys from 1, and lay those numbers out as a prior mean. That checks the names as Model does, and
    # leaves 0 in each column that no key names.
    places = lay_out(None, None, {key: 1.0 + place for place, key in enumerate(value)}, design).mean
    entries = [np.inf if argument == "prior_sd" else 0.0, *value.values()]
    return [entries[int(place)] for place in places]


def _checked_rows(source: ArraySource, X: _Argument, stated: _Argument) -> tuple[ArrayDesign, Array]:
    """The design, and the mask of rows that count for nothing. Of a random argument only the shape is checked."""
    if not source.n_rows:
        raise InputError(Argument("X"), " and observed have no rows.", cure="Give at least one.")
    if issparse(stated.value):
        raise InputError(f"{stated.name} is a sparse matrix.", cure=f"Pass {stated.name}.toarray().")

    noise = GivenNoise(source, {stated.name: stated.value})
    weightless = noise.weightless()
    if noise.values.ndim == 2 and weightless.any():
        raise InputError(
            Argument(stated.name), " is a matrix in which some rows count for nothing.", cure="Remove those rows."
        )

    for masks, fault in zip(source.faults(True), ("missing values (NaN)", "infinite values"), strict=True):
        checked = {"observed" if key == "y" else key: mask for key, mask in masks.items() if key == "y" or not X.random}
        _refuse(checked, np.ones(source.n_rows, bool), fault, "Correct or remove those rows.")

    if weightless.all():
        raise InputError(
            Argument(stated.name), " gives every row zero precision.", cure="Give at least one row a finite error."
        )
    if not stated.random:
        _refuse(noise.missing, ~weightless, "missing values (NaN)", "Fill them in, or remove those rows.")
        noise.take(np.flatnonzero(~weightless), zero_allowed=False)
    return source.build(None)[0], weightless


def _variance(stated: _Argument, symbolic_n_rows: Any, n_rows: int) -> Any:
    """The noise as a covariance matrix, or as a variance for each row.

    A precision of zero gives an infinite variance. A negative sd gives a negative one, so that the density rejects it.
    """
    noise = stated.tensor(stated.value)
    if np.shape(stated.value) == (n_rows, n_rows) and stated.name in ("noise_cov", "noise_precision"):
        return noise if stated.name == "noise_cov" else pt.linalg.inv(noise)

    noise = pt.broadcast_to(noise.ravel() if noise.ndim else noise, (symbolic_n_rows,))
    if stated.name == "noise_precision":
        is_zero = pt.eq(noise, 0)
        return pt.where(is_zero, np.inf, 1 / pt.where(is_zero, 1.0, noise))
    return noise * pt.abs(noise) if stated.name == "noise_sd" else noise


def _prior(spread: _Argument, centre: _Argument, design: ArrayDesign) -> tuple[Array, Any, Any]:
    """The mask of flat coefficients, the prior mean, and a root of the prior covariance.

    `spread` is `prior_sd`, `prior_precision` or `prior_cov`, and `centre` is `prior_mean`.
    """
    argument = spread.name
    spread_value = _valid_stand_in(spread) if spread.random else spread.value
    centre_value = np.zeros_like(centre.value) if centre.random else centre.value
    prior = lay_out(
        argument, checked_argument(spread_value, argument), checked_argument(centre_value, "prior_mean"), design
    )

    shape = (len(design.coef_names),)
    stated = spread.tensor(prior.values)
    if stated.ndim != 2:
        stated = pt.broadcast_to(stated, shape)
    if spread.expression is None and argument == "prior_sd":  # `lay_out` has turned those numbers into precisions.
        argument = "prior_precision"
    return prior.flat, pt.broadcast_to(centre.tensor(prior.mean), shape), prior_root(argument, stated, prior.flat)


def _valid_stand_in(spread: _Argument) -> Array:
    """Valid numbers with the shape and the flat entries of a random prior. The sampler rejects its other faults."""
    value = spread.value
    if np.ndim(value) == 2:
        is_proper = value.any(axis=0) | (spread.name == "prior_cov")
        return np.eye(*value.shape) * is_proper
    flat_value = np.inf if spread.name == "prior_sd" else 0
    return np.where(value == flat_value, value, 1.0)


def _require_identified(X: Array, flat: Array, design: ArrayDesign) -> None:
    """Raise if the columns with a flat prior are linearly dependent, since the integral over them is then infinite."""
    if not flat.any():
        return
    norms = np.linalg.norm(X[:, flat], axis=0)
    R = np.linalg.qr(X[:, flat] / np.where(norms > 0, norms, 1), mode="r")
    _, singular_values, directions = np.linalg.svd(R)
    rank = np.count_nonzero(singular_values > len(norms) * _RANK_TOLERANCE * singular_values[0])

    null_space = directions[rank:]
    if len(null_space):
        names = np.array(design.coef_names)[flat][np.abs(null_space).max(axis=0) > _INVOLVED]
        raise InputError(
            f"The data do not identify the columns {listed(names)} of X, whose prior is flat.",
            cure="Remove a redundant column, or give these a prior with prior_sd.",
        )


def _axis(model: pm.Model, name: str, X: Any, design: ArrayDesign) -> str:
    """The name of the coefficients' axis: X's own if it has one in the model, or else a new one."""
    known: tuple[Any, ...] = model.named_vars_to_dims.get(X.name, ()) if isinstance(X, pt.Variable) else ()
    if len(known) == 2 and known[1] is not None:
        return str(known[1])
    dim = f"{model.name_for(name)}_column"
    model.add_coord(dim, list(design.coef_names))
    return dim
