"""A formula's terms: finding one by a prior's key, and deciding which factors need a baseline."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from bayes_wreg._data.formula_library import Block, Term, full_rank
from bayes_wreg._data.formula_safety import Call, Column, Expression
from bayes_wreg._data.formula_syntax import Formula, parse
from bayes_wreg._errors import InputError


def term_name(term: Term) -> str:
    return ":".join(term) or "Intercept"


def _plain_name(name: str, factor: Expression) -> str:
    """The column's own name for `C(column, …)` and `Q("column")`."""
    inner = factor.arguments[0] if isinstance(factor, Call) and factor.function == "C" else factor
    return inner.name if isinstance(inner, Column) else name


def find_term(formula: Formula, key: str) -> Term | None:
    """The term that `key` means, whatever its order, spacing or backticks. "lab" also finds `C(lab)`."""
    if exact := [term for term in formula.terms if term_name(term) == key]:
        return exact[0]
    readings = [{part.strip() for part in key.split(":")}]
    try:
        terms = parse(f"`~` ~ 0 + {key}").terms
    except InputError:
        terms = ()
    if len(terms) == 1:
        readings.append(set(terms[0]))
    for spell in (lambda name, factor: name, _plain_name):
        found = [term for term in formula.terms if {spell(name, formula.factors[name]) for name in term} in readings]
        if len(found) == 1:
            return found[0]
    return None


class TermColumns(Mapping[str, tuple[int, ...]]):
    """The columns of each term. It lists the standard names, and takes any key that `find_term` does."""

    def __init__(self, formula: Formula, columns: Mapping[Term, tuple[int, ...]]) -> None:
        self._formula, self._columns = formula, columns

    def __getitem__(self, key: str) -> tuple[int, ...]:
        if (term := find_term(self._formula, key)) is None:
            raise KeyError(key)
        return self._columns[term]

    def __iter__(self) -> Iterator[str]:
        return map(term_name, self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def blocks(terms: tuple[Term, ...], levelled: frozenset[str], random: Collection[Term]) -> dict[Term, list[Block]]:
    """Each term's blocks of columns. `levelled` are the factors whose columns sum to one.

    A term in `random` keeps every level. Its coefficients shrink to zero, so it cannot stand in for an intercept or a
    slope: the other terms are coded as if it were absent, except for its own interactions.
    """
    result = {}
    for term in terms:
        if term in random or levelled.isdisjoint(term):
            result[term] = [tuple((name, False) for name in term)]
        else:
            seen = [other for other in terms if other not in random or levelled.isdisjoint(other) or {*other} < {*term}]
            result[term] = full_rank(tuple(seen), levelled)[term]
    return result
