"""A formula's terms: finding one by a prior's key, and deciding which of its factors leave out a baseline."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from bayes_wreg._data.formula.expression import Call, Column, Expression
from bayes_wreg._data.formula.formulaic_calls import Block, Term, full_rank
from bayes_wreg._data.formula.parse import Formula, parse
from bayes_wreg._errors import InputError


def term_name(term: Term) -> str:
    return ":".join(term) or "Intercept"


def find_term(formula: Formula, key: str) -> Term | None:
    """The term that `key` means, whatever its order, spacing or backticks. "lab" also finds `C(lab)`."""
    for term in formula.terms:
        if term_name(term) == key:
            return term

    readings = _readings(key)
    matches = [term for term in formula.terms if set(term) in readings]
    if len(matches) != 1:
        matches = [
            term for term in formula.terms if {_column_name(name, formula.factors[name]) for name in term} in readings
        ]
    return matches[0] if len(matches) == 1 else None


def _readings(key: str) -> list[set[str]]:
    """The sets of factors that a key may stand for: its plain pieces, and what it means as a term of a formula."""
    readings = [{piece.strip() for piece in key.split(":")}]
    try:
        terms = parse(f"`~` ~ 0 + {key}").terms
    except InputError:
        return readings
    if len(terms) == 1:
        readings.append(set(terms[0]))
    return readings


def _column_name(name: str, factor: Expression) -> str:
    """The column's own name for `C(column, …)` and `Q("column")`, and for any other factor its `name`."""
    inner = factor.arguments[0] if isinstance(factor, Call) and factor.function == "C" else factor
    return inner.name if isinstance(inner, Column) else name


class TermColumns(Mapping[str, tuple[int, ...]]):
    """The columns of each term. It lists the standard names, and takes any key that `find_term` does."""

    def __init__(self, formula: Formula, columns: Mapping[Term, tuple[int, ...]]) -> None:
        self._formula = formula
        self._columns = columns

    def __getitem__(self, key: str) -> tuple[int, ...]:
        term = find_term(self._formula, key)
        if term is None:
            raise KeyError(key)
        return self._columns[term]

    def __iter__(self) -> Iterator[str]:
        return map(term_name, self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def as_written(self) -> list[tuple[int, ...]]:
        """The columns of each term, in the order of the formula's text."""
        return [self._columns[term] for term in self._formula.terms_as_written]


def blocks(
    terms: tuple[Term, ...], summing_to_one: frozenset[str], with_every_level: Collection[Term]
) -> dict[Term, list[Block]]:
    """Each term's blocks of columns, coded so that no column is redundant.

    A factor whose columns sum to one, as a category's do, leaves out a baseline wherever another term already spans
    that sum. The exception is a term `with_every_level`, which has a learned prior. Its coefficients shrink to zero, so
    it cannot stand in for an intercept or a slope: the other terms are coded as if it were absent, except for its own
    interactions.
    """
    shrunk = {term for term in with_every_level if not summing_to_one.isdisjoint(term)}
    result = {}
    for term in terms:
        if term in with_every_level or summing_to_one.isdisjoint(term):
            result[term] = [tuple((name, False) for name in term)]
        else:
            spanning = tuple(other for other in terms if other not in shrunk or set(other) < set(term))
            result[term] = full_rank(spanning, summing_to_one)[term]
    return result
