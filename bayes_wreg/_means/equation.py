"""An equation whose columns depend on learned parameters θ: the mean is X(θ)w + rest(θ)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.linalg import solve_triangular

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._linalg.orthogonal import log_determinant, orthogonalize
from bayes_wreg._linalg.precision import Diagonal, Precision
from bayes_wreg._means.columns import IN_CACHE, Columns, times_root
from bayes_wreg._means.mean import Mean, NewEffects
from bayes_wreg._means.pooling import Pool, pools_of, require_enough_rows, with_effects
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._priors.families import Prior, is_learned
from bayes_wreg._priors.group_arguments import axis_name
from bayes_wreg._priors.parameter import Parameter, Values, or_one
from bayes_wreg._priors.ranges import LevelEffects, Shape, prior_sd
from bayes_wreg._problem.description import Description
from bayes_wreg._problem.query import Query

if TYPE_CHECKING:
    from bayes_wreg._data.formula.equation import EquationDesign
    from bayes_wreg._data.formula.slots import Slot

SEPARATE_THE_RANGES = "Give them ranges that do not overlap."


@dataclass(frozen=True, eq=False)
class Equation(Mean):
    """`data` are the fitted rows, and `prior` is that of w. A design matrix of such a model holds zeros.

    The flat coefficients have Jeffreys' prior, whose density is det(XᵀG₀X)^½ over their columns. Under a constant
    density, values of θ that make a column small would win by that alone.
    """

    name = "equation"
    title = "An equation with learned parameters or unknowns by level"
    has_fixed_columns = False

    design: EquationDesign
    data: Observations
    prior: Coefficients
    has_extra_sd: bool
    theta: tuple[Shape, ...]
    pools: Mapping[str, Pool]

    @classmethod
    def on(cls, model: Description, data: Observations) -> Equation:
        """The equation of this model, on these rows."""
        design: Any = data.design
        pools = pools_of(data, model.group_sd, model._learned)
        prior = with_effects(model._layout(design), [pool for pool in pools.values() if pool.is_coefficient])

        taken = [name for name, value in vars(model._noise).items() if is_learned(value)]
        taken += [term.name for term in prior.learned]
        clashes = [name for name in taken if name in design.learned]
        if clashes:
            fault = f" has {listed(clashes)}, which is also a learned value of the noise or the prior."
            raise InputError(Argument("parameters"), fault, cure="Rename the parameter.")

        theta = tuple(_parameter_in(slot, model._learned[slot.name]) for slot in design.parameter_slots)
        return cls(design, data, prior, model._noise._has_extra, theta, pools)

    @property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        return self.theta

    @property
    def has_plain_parameters(self) -> bool:
        return bool(self.theta) and not self.design.has_parameters_by_level

    def vector(self, values: Values) -> Array:
        """θ, (…, K)."""
        parts = [np.asarray(values[p.name])[..., *([] if p.shape else [None])] for p in self.theta]
        return np.concatenate(parts, axis=-1) if parts else np.empty(0)

    def without_effects(self, by_theta: Array) -> Array:
        """Entries (…, K) that go with θ, with zeros for those of any effects."""
        return by_theta * np.repeat([p.is_shown for p in self.theta], [p.size for p in self.theta])

    def require_learnable(self) -> None:
        """Refuse a level with too few rows, and summands by level that nothing tells apart."""
        flat = self.prior.flat
        slots = [slot for slot in self.design.coefficient_slots if flat[slot.entries].all()]
        slots += [slot for slot in self.design.parameter_slots if not slot.holds_effects]
        for index, codes in self.design.codes(self.fitted).items():
            require_enough_rows([slot for slot in slots if slot.index == index], codes)

        for first, second, order in self.design.trades() if self.design.has_parameters_by_level else ():
            if self._are_alike(first, second, order):
                fault = f"The terms with {listed(first)} and with {listed(second)} can trade places in each level."
                raise InputError(fault, cure=SEPARATE_THE_RANGES, argument="parameters")

    def require_proper(self, data: Observations, flat: Array) -> None:
        """Refuse limits beside so few measurements that the curve can pass through those with any flat coefficient."""
        n_unknowns = np.count_nonzero(flat) + sum(p.size for p in self.theta if p.is_shown)
        limits = data.noise.limits
        if self.theta and flat.any() and limits is not None and (n_measured := np.sum(limits == 0)) <= n_unknowns:
            names = listed(np.array(self.design.coef_names)[flat])
            raise InputError(
                f"The equation has {n_unknowns} unknowns, and only {n_measured} of the rows are not limits. So under "
                f"a flat prior, nothing keeps {names} from being vast.",
                cure=("Give them a prior with ", Argument("prior_sd"), ", or fix a parameter."),
                argument="prior_sd",
            )

    # The equation at some rows.

    @cached_property
    def fitted(self) -> Array:
        """What the equation reads of the fitted rows."""
        return self.design.known(self.data.inputs, self.data.rows)

    def _known(self, data: Observations) -> Array:
        design: Any = data.design
        return self.fitted if data is self.data else design.known(data.inputs, data.rows, data.new_levels)

    def inputs(self, data: Observations) -> dict[str, Any]:
        return {self.name: self._known(data)}

    def components(self, data: Observations) -> Iterator[tuple[str, Query]]:
        known = self._known(data)
        for name in self.design.components:
            yield name, Query(data.X, {self.name: self.design.for_component(known, name)})

    def in_new_levels(self, data: Observations) -> dict[str, Any]:
        return {self.name: self.design.with_pooled_codes(self._known(data), lambda codes, n_levels: n_levels)}

    def columns(self, values: Values, inputs: Array | None = None) -> Columns:
        """The equation at some `inputs`, or else at the fitted rows."""
        return Columns(self.design, self.fitted if inputs is None else inputs, values, self.pools)

    def population_columns(self, values: Values) -> Columns:
        """The equation at the fitted rows, with no effects on its parameters."""
        return self.columns({**values, **{p.name: 0 * values[p.name] for p in self.theta if not p.is_shown}})

    def table(self, values: Values, data: Observations) -> tuple[Array, Array]:
        columns = self.columns(values)
        table = columns.finite(columns.table())
        return table[:-1].T, data.y - table[-1]

    def tables(self, values: Values, data: Observations) -> Array:
        table = self.columns(values).table()
        table[..., -1, :] = data.y - table[..., -1, :]
        return table

    @property
    def middle(self) -> dict[str, Array]:
        """θ in the middle of its priors."""
        return {p.name: p.values(np.zeros(p.size)).reshape(p.shape) for p in self.theta}

    def typical_columns(self, data: Observations) -> Array:
        return np.nan_to_num(self.columns(self.middle).table()[:-1].T, posinf=0.0, neginf=0.0)

    def coefficient_sizes(self, values: Values) -> dict[str, float]:
        """For each coefficient as it is written, the value at which it adds about 1 to the mean."""
        parts = np.nan_to_num(self.columns(values).parts()[: len(self.design.coefficients)], posinf=0.0, neginf=0.0)
        largest = np.abs(parts).max(axis=1, keepdims=True).clip(1e-300)
        sizes = largest[:, 0] * np.sqrt(np.mean((parts / largest) ** 2, axis=1))
        return {name: 1 / or_one(size) for name, size in zip(self.design.coefficients, sizes, strict=True)}

    @cached_property
    def pooled_sds(self) -> tuple[Parameter, ...]:
        """The learned sds of its pooled unknowns, each with the size at which a search starts."""
        learned = [pool for pool in self.pools.values() if pool.is_learned]
        sizes = {p.name: min(prior_sd(p.priors[0]), abs(float(p.values(np.ones(p.size))[0]))) for p in self.theta}
        if any(pool.is_coefficient for pool in learned):
            sizes |= {name: size * self.data.y.std() for name, size in self.coefficient_sizes(self.middle).items()}
        return tuple(
            pool.sd_parameter(1.0 if pool.is_on_logarithm else or_one(sizes[pool.slot.name])) for pool in learned
        )

    def offset_in(self, X: Array, values: Values) -> Array:
        """(…, M): what a query's matrix adds, if after the coefficients' columns it has one for each entry of θ."""
        by_theta = X[:, len(self.prior.mean) :]
        return self.vector(values) @ by_theta.T if by_theta.size else np.zeros(len(X))

    def locate(self, query: Query, values: Values) -> tuple[Array, Array]:
        """A query's columns (…, M, D) and its offset (…, M), at values of θ with any leading axes."""
        X = query.matrix(len(self.prior.mean))
        offset = self.offset_in(X, values)
        X = X[:, : len(self.prior.mean)]
        if self.name not in query.inputs:
            return X, offset
        columns = self.columns(values, query.inputs[self.name])
        table = columns.finite(columns.table())
        if table.shape[-1] < len(X):
            table = np.pad(table, [(0, 0)] * (table.ndim - 1) + [(len(X) - table.shape[-1], 0)])
            return X + table[..., :-1, :].mT, offset + table[..., -1, :]
        return table[..., :-1, :].mT, table[..., -1, :]

    def query_columns(self, query: Query, values: Values, n_coefs: int) -> Array:
        return self.locate(query, values)[0]

    def at(self, values: Values, w: Array, data: Observations) -> Array:
        return self.columns(values, self._known(data)).mean(w)

    def tangent(self, centre: Values, values: Values, w: Array, mean_w: Array, data: Observations) -> Array:
        columns = self.columns(centre, self._known(data))
        return columns.mean(w) + (self.vector(values) - self.vector(centre)) @ columns.mean_slopes(mean_w)

    # Levels that the fit never saw.

    def new_effects(self, query: Query, mean_w: Array | None) -> NewEffects | None:
        known = query.inputs.get(self.name)
        if known is None or not self.pools:
            return None
        codes = self.design.codes(known)
        pools = [pool for pool in self.pools.values() if np.any(codes[pool.slot.index] >= pool.slot.size)]  # type: ignore[index]
        pools = [pool for pool in pools if pool.is_coefficient or mean_w is not None]
        if not pools:
            return None

        at_rows = known
        if mean_w is not None:  # The effect on a parameter is then linearised too, and is not drawn.
            at_rows = self.design.with_pooled_codes(known, lambda codes, count: np.where(codes < count, codes, -1))

        def loadings(values: Values) -> list[Array]:
            columns = self.columns(values, at_rows)
            parts = columns.finite(columns.parts())
            slopes = (
                {}
                if mean_w is None
                else dict(zip(self.design.parameter_slots, columns.mean_slopes_by_slot(mean_w), strict=True))
            )
            by_pool = [parts[..., pool.slot.unknown, :] if pool.is_coefficient else slopes[pool.slot] for pool in pools]
            return [pool.sd(values)[..., None] * factor for pool, factor in zip(pools, by_pool, strict=True)]

        new_codes = [codes[pool.slot.index] - pool.slot.size for pool in pools]  # type: ignore[index]
        return NewEffects(replace(query, inputs={**query.inputs, self.name: at_rows}), new_codes, loadings)

    # Jeffreys' prior.

    @cached_property
    def jeffreys_omits_effects(self) -> bool:
        """Whether θ holds effects, and Jeffreys' prior is taken without them, at the population's parameters.

        Beside a flat indexed coefficient it is taken with them. Otherwise each level's column would pull on the
        population's value once more, and bias it however many levels there were.
        """
        flat = [slot for slot in self.design.coefficient_slots if self.prior.flat[slot.entries].any()]
        return not all(p.is_shown for p in self.theta) and all(slot.index is None for slot in flat)

    def jeffreys_columns(self, values: Values) -> Columns:
        """The equation at the fitted rows, as Jeffreys' prior takes it."""
        return self.population_columns(values) if self.jeffreys_omits_effects else self.columns(values)

    def jeffreys_by_theta(self, through_columns: Array) -> Array:
        """The derivative (…, K) of its log density, from that `through_columns` of `jeffreys_columns`."""
        return self.without_effects(through_columns) if self.jeffreys_omits_effects else through_columns

    @cached_property
    def reference(self) -> Precision:
        """G₀: the precision of the stated errors, with a floor under them if `extra_sd` may be their whole size."""
        stated = self.data.noise.covariance
        floor = float(np.median(stated.diagonal)) if self.has_extra_sd else 0.0
        try:
            precision = stated.precision(1.0, floor**0.5)
            if np.isfinite(precision.diagonal).all():
                return precision
        except np.linalg.LinAlgError:
            pass
        return Diagonal(np.ones(self.data.n_rows))

    def log_jeffreys_at(self, X: Array) -> float:
        """The same from the columns X of one point, however nearly dependent."""
        triangle = np.asarray(np.linalg.qr(self.reference.root(X[:, self.prior.flat]), mode="r"))
        return float(np.log(np.abs(triangle.diagonal())).sum())

    def jeffreys_by_columns(self, X: Array) -> Array:
        """(D, N): the derivative of the log density by the columns X of one point."""
        by_columns = np.zeros(X.T.shape)
        if self.prior.flat.any():
            basis, triangle = np.linalg.qr(self.reference.root(X[:, self.prior.flat]))
            weighted = self.reference.root_transposed(basis).T
            by_columns[self.prior.flat] = solve_triangular(triangle, weighted, check_finite=False)
        return by_columns

    def _flat_basis(self, table: Array) -> tuple[Array, Array]:
        """The QR factors of the flat columns under G₀: an orthonormal basis (B, F, N), and a triangle."""
        basis = times_root(self.reference, table[:, np.flatnonzero(self.prior.flat)])
        return basis, orthogonalize(basis, basis.shape[1])

    def _jeffreys_tables(self, values: Values) -> Iterator[Array]:
        count = len(values[self.theta[0].name])
        for part in slices(count, IN_CACHE // ((len(self.prior.mean) + 1) * self.data.n_rows)):
            yield self.jeffreys_columns({p.name: values[p.name][part] for p in self.theta}).table()

    @np.errstate(all="ignore")
    def log_flat_prior(self, values: Values) -> Array | float:
        if not (self.prior.flat.any() and self.theta):
            return 0.0
        return np.hstack([log_determinant(self._flat_basis(table)[1]) / 2 for table in self._jeffreys_tables(values)])

    # Summands that can trade places, as the two of a·exp(−t/τ₁) + b·exp(−t/τ₂) can.

    def _are_alike(self, first: Sequence[str], second: Sequence[str], order: Sequence[int]) -> bool:
        """Whether the priors stay the same when two sets of parameters are exchanged, and the parts put in `order`."""
        priors = {p.name: p.priors for p in self.theta}
        if any(priors[one] != priors[other] for one, other in zip(first, second, strict=True)):
            return False

        slots = self.design.coefficient_slots
        partners = {(slot.unknown, slot.holds_effects): slot for slot in slots}
        entries = np.arange(len(self.prior.mean))
        moved = np.concatenate(
            [entries[:0], *(entries[partners[order[s.unknown], s.holds_effects].entries] for s in slots)]
        )
        shared_sd = np.zeros(len(entries), int)
        for number, term in enumerate(self.prior.learned, 1):
            shared_sd[term.columns] = number
        coefficient_priors = (self.prior.mean, self.prior.values, shared_sd)
        return all(np.array_equal(part, part[np.ix_(*[moved] * part.ndim)]) for part in coefficient_priors)

    @cached_property
    def trades(self) -> list[tuple[Array, bool]]:
        """For each two such summands: their parameters' positions (2, S), and whether all their priors are alike."""
        trades = {}
        for first, second, order in self.design.trades() if self.has_plain_parameters else ():
            pair = np.array([[self.design.learned.index(name) for name in names] for names in (first, second)])
            trades[frozenset(pair.ravel().tolist())] = pair, self._are_alike(first, second, order)
        return list(trades.values())

    @cached_property
    def families(self) -> list[Array]:
        """Each set of T summands that nothing tells apart, as their parameters' positions (T, S)."""
        families: list[list[list[int]]] = []
        for first, second in (pair.tolist() for pair, is_alike in self.trades if is_alike):
            taken = {position for family in families for summand in family for position in summand}
            if taken.isdisjoint(first + second):
                families.append([first, second])
            elif taken.isdisjoint(second):
                next((family for family in families if first in family), []).append(second)
        return [np.array(family) for family in families]

    def require_checkable(self) -> None:
        if self.families:
            names = listed(np.array(self.design.learned)[self.families[0].ravel()])
            fault = f"check cannot match its draws to the fit, since the terms with {names} can trade places."
            raise InputError(fault, cure=SEPARATE_THE_RANGES, argument="parameters")


def _parameter_in(slot: Slot, prior: Prior) -> Shape:
    """The hyperparameter that fills one of θ's slots."""
    if slot.index is None:
        return Shape.under(slot.name, prior)
    axis = axis_name(slot.index.column, "level")
    labels = [int(level) if isinstance(level, float) and level.is_integer() else level for level in slot.levels]
    return (
        LevelEffects.in_levels(slot.key, axis, labels)
        if slot.holds_effects
        else Shape.under(slot.name, prior, axis, labels)
    )
