"""Wilkinson's algebra of terms, in formulaic's order, with a note of each operator that was likely meant as arithmetic.

A word is a factor's stand-in (`f0`, `f1`, …) or a number. The intercept is the term of the one word "1".

A formula expands to at most 10,000 terms. One term crosses at most 8 categories, or 11 if its lower terms are there.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

from bayes_wreg._data.formula_library import Term, postfix
from bayes_wreg._data.formula_safety import Doubt, formula_error

MOST_TERMS = 10_000
_RANK = {"+": 1, "-": 1, "*": 2, "/": 2, ":": 2, "in": 2, "**": 3, "^": 3}
_ONE = frozenset({"1"})
_OR_TERMS = "Otherwise, write out the terms that are meant."

Terms = dict[frozenset[str], Term]
"""Each term as first written, by the set of its words."""


@dataclass
class _Part:
    """A piece of a formula. `summands` are the texts of a sum's pieces, by their terms."""

    terms: Terms
    text: str
    rank: int = 4
    doubts: list[Doubt] = field(default_factory=list)
    summands: dict[frozenset[frozenset[str]], str] = field(default_factory=dict)

    def within(self, rank: float) -> str:
        return f"({self.text})" if self.rank < rank else self.text


def expand(skeleton: str, spell: Callable[[str], str]) -> tuple[list[Term], list[Doubt]]:
    """The terms that the right side of a formula stands for, lowest degree first, and what is doubtful in it."""
    stack: list[_Part] = []
    for word, n_operands in postfix(skeleton):
        if not n_operands:
            stack.append(_Part({frozenset({word}): (word,)}, word if stack else ""))
            continue
        right, left = stack.pop(), stack.pop() if n_operands == 2 else _Part({}, "")
        stack.append(
            _sum(word, left, right, outermost=not stack) if word in "+-" else _product(word, left, right, spell)
        )
        _require_few(len(stack[-1].terms))
    terms = [tuple(word for word in term if word != "1") for term in stack[0].terms.values()]
    return sorted(terms, key=len), stack[0].doubts


def _call(text: str) -> str:
    """How to write a piece of a formula so that it is arithmetic."""
    return f"I({text})".replace(":", "*").replace(" %in% ", "*").replace("^", "**")


def _require_few(n_terms: float) -> None:
    if n_terms > MOST_TERMS:
        fault = f"The formula is too large to expand: the limit is {MOST_TERMS:,} terms."
        raise formula_error(fault, cure="Cross fewer terms, or fit on a design matrix of your own.")


def _sum(symbol: str, left: _Part, right: _Part, outermost: bool) -> _Part:
    """`+` or `-`. Only the `outermost` sum holds the intercept, which may be added or removed any number of times."""
    sign = f" {symbol} " if left.text else symbol.strip("+")
    summands, added = left.summands or {frozenset(left.terms): left.text}, frozenset(right.terms)
    doubts, written = left.doubts + right.doubts, right.within(2)
    if symbol == "+":
        summands[added] = written
        left.terms.update({words: term for words, term in right.terms.items() if words not in left.terms})
    else:
        absent = added - left.terms.keys() - ({_ONE} if outermost else set())
        if absent or (added in summands and added != {_ONE}):
            before = next(reversed(summands.values())) if outermost else left.text
            cure = f"To subtract, write {_call(before + sign + written)}. A name with a hyphen needs `backticks`."
            if added == {_ONE}:
                cure = "To remove the intercept, write - 1 outside the brackets. " + cure * bool(before)
            fault = "a term that is not there, so it changes nothing" if absent else "the term that was added before"
            doubts.append(Doubt(f"- {written} removes {fault}.", cure.strip()))
        left.terms = {words: term for words, term in left.terms.items() if words not in added}
        summands = {terms: text for terms, text in summands.items() if terms.isdisjoint(added)} or {frozenset(): ""}
    return _Part(left.terms, left.text + sign + written, 1, doubts, summands)


def _crossed(left: Terms, right: Terms) -> Terms:
    _require_few(len(left) * len(right) / 50)  # Many pairs may make few terms, but take as long.
    terms: Terms = {}
    for (first, written), (second, more) in product(left.items(), right.items()):
        if (words := first | second) not in terms:
            terms[words] = tuple(dict.fromkeys(written + more))
            _require_few(len(terms))
    return terms


def _product(symbol: str, left: _Part, right: _Part, spell: Callable[[str], str]) -> _Part:
    """`*`, `:`, `/`, `%in%` or a power. A doubt about the whole takes the place of those about its operands."""
    rank = _RANK[symbol]
    text = left.within(rank + (rank == 3)) + symbol.replace("in", " %in% ") + right.within(rank + (rank == 2))
    first, second = (frozenset().union(*part.terms) for part in (left, right))
    numbers = {word for word in (first if rank == 3 else first | second) if not word.startswith("f")}
    if symbol == ":" and _ONE not in (first, second):
        numbers -= _ONE  # (1 + x):g is g + x:g, as in arithmetic.
    fault = "a number there leaves the column as it is" if numbers else ""
    if rank == 3:
        exponent, terms = next(iter(right.terms.values()), ("",))[0], left.terms
        if not exponent.isdecimal():
            cure = spell(f"For a power, write {_call(text)}.")
            raise formula_error(f"In a formula, {symbol} crosses terms a whole number of times.", cure=cure)
        for _ in range(1, min(int(exponent), len(first))):
            terms = _crossed(terms, left.terms)
        if len(terms) == len(left.terms) or right.text != exponent:
            fault = f"{symbol} crosses terms with each other, and takes no power"
    else:
        if symbol in "*:":
            kept, crossed = [left.terms, right.terms] * (symbol == "*"), _crossed(left.terms, right.terms)
        else:
            outer, inner = (left.terms, right.terms) if symbol == "/" else (right.terms, left.terms)
            whole = tuple(dict.fromkeys(word for term in outer.values() for word in term))
            kept, crossed = [outer], _crossed({frozenset(whole): whole}, inner)
        terms = {}
        for words, term in (item for part in (*kept, crossed) for item in part.items()):
            terms.setdefault(words, term)
        if first & second - _ONE:
            fault = "a factor crossed with itself is just that factor"
    squared = symbol in "*:" and left.text == right.text
    cure = f"For arithmetic, write {_call(f'{left.within(4)}**2' if squared else text)}."
    if fault:
        return _Part(terms, text, rank, [Doubt(f"{text} is not arithmetic: {fault}.", f"{cure} {_OR_TERMS}")])
    doubts = left.doubts + right.doubts
    if symbol == "/":
        nested = f"{text} does not divide: a/b means a + a:b."
        doubts.append(Doubt(nested, f"{cure} If that is meant, write it out.", if_numbers=first | second))
    return _Part(terms, text, rank, doubts)
