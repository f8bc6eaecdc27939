"""Wilkinson's algebra of terms, in formulaic's order, with a note of each operator that was likely meant as arithmetic.

    a + b    both terms              a:b      their interaction        a/b, b %in% a    a + a:b
    a - b    a, without b            a*b      a + b + a:b              (a + b)**2       (a + b):(a + b)

A word is a factor's stand-in (`f0`, `f1`, …) or a number. The intercept is the term of the one word "1".

A formula expands to at most 10,000 terms. One term crosses at most 8 categories, or 11 if its lower terms are there.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

from bayes_wreg._data.formula.expression import Ambiguity, formula_error
from bayes_wreg._data.formula.formulaic_calls import Term, postfix

_MAX_TERMS = 10_000
_PAIRS_PER_TERM = 50
"""Crossing many pairs may make few terms, but takes as long. This many pairs count as one term against the limit."""

# How tightly each kind of piece binds, which decides where a message needs brackets.
_SUM, _PRODUCT, _POWER, _WORD = range(4)

_INTERCEPT = frozenset({"1"})
_NUMBER_IS_IGNORED = "a number there leaves the column as it is"

Terms = dict[frozenset[str], Term]
"""Each term as first written, by the set of its words."""


@dataclass
class _Piece:
    """A piece of a formula: its terms, and its text for messages.

    Attributes:
        summands: If it is a sum, the text of each summand, by the terms that it added.
    """

    terms: Terms
    text: str
    precedence: int = _WORD
    ambiguities: list[Ambiguity] = field(default_factory=list)
    summands: dict[frozenset[frozenset[str]], str] = field(default_factory=dict)

    @property
    def words(self) -> frozenset[str]:
        return frozenset().union(*self.terms)

    def as_operand(self, precedence: int) -> str:
        """The text, in brackets unless it binds at least so tightly."""
        return f"({self.text})" if self.precedence < precedence else self.text


def expand(skeleton: str, spell: Callable[[str], str]) -> tuple[list[Term], list[Ambiguity]]:
    """The terms that the right side of a formula stands for, in the order written, and what is ambiguous in it."""
    stack: list[_Piece] = []
    for word, n_operands in postfix(skeleton):
        if not n_operands:
            # The first word is the implied intercept, which the user did not write.
            stack.append(_Piece({frozenset({word}): (word,)}, word if stack else ""))
            continue

        right = stack.pop()
        left = stack.pop() if n_operands == 2 else _Piece({}, "")
        if word in ("+", "-"):
            piece = _sum(word, left, right, is_outermost=not stack)
        elif word in ("**", "^"):
            piece = _power(word, left, right, spell)
        else:
            piece = _product(word, left, right)
        _require_few(len(piece.terms))
        stack.append(piece)

    whole = stack[0]
    terms = [tuple(word for word in term if word != "1") for term in whole.terms.values()]
    return terms, whole.ambiguities


def _require_few(n_terms: float) -> None:
    if n_terms > _MAX_TERMS:
        fault = f"The formula is too large to expand: the limit is {_MAX_TERMS:,} terms."
        raise formula_error(fault, cure="Cross fewer terms, or fit on a design matrix of your own.")


def _sum(symbol: str, left: _Piece, right: _Piece, is_outermost: bool) -> _Piece:
    """`+` or `-`. Only the outermost sum holds the intercept, which may be added or removed any number of times."""
    sign = f" {symbol} " if left.text else symbol.strip("+")
    written = right.as_operand(_PRODUCT)
    operand = frozenset(right.terms)
    summands = left.summands or {frozenset(left.terms): left.text}
    ambiguities = left.ambiguities + right.ambiguities

    if symbol == "+":
        terms = left.terms  # It is extended in place, so that a long sum takes linear time.
        for words, term in right.terms.items():
            terms.setdefault(words, term)
        summands[operand] = written
        return _Piece(terms, left.text + sign + written, _SUM, ambiguities, summands)

    absent = operand - left.terms.keys() - ({_INTERCEPT} if is_outermost else set())
    if absent or (operand in summands and operand != {_INTERCEPT}):
        before = next(reversed(summands.values())) if is_outermost else left.text
        cure = f"To subtract, write {_as_arithmetic(before + sign + written)}. A name with a hyphen needs `backticks`."
        if operand == {_INTERCEPT}:
            cure = f"To remove the intercept, write - 1 outside the brackets. {cure if before else ''}".strip()
        removed = "a term that is not there, so it changes nothing" if absent else "the term that was added before"
        ambiguities.append(Ambiguity(f"- {written} removes {removed}.", cure))

    terms = {words: term for words, term in left.terms.items() if words not in operand}
    summands = {added: text for added, text in summands.items() if added.isdisjoint(operand)} or {frozenset(): ""}
    return _Piece(terms, left.text + sign + written, _SUM, ambiguities, summands)


def _product(symbol: str, left: _Piece, right: _Piece) -> _Piece:
    """`*`, `:`, `/` or `%in%`. An ambiguity of the whole takes the place of those of its operands."""
    text = left.as_operand(_PRODUCT) + symbol.replace("in", " %in% ") + right.as_operand(_POWER)
    if symbol == ":":
        terms = _crossed(left.terms, right.terms)
    elif symbol == "*":
        terms = _union(left.terms, right.terms, _crossed(left.terms, right.terms))
    elif symbol == "/":
        terms = _nested(left.terms, right.terms)
    else:
        terms = _nested(right.terms, left.terms)

    is_square = symbol in ("*", ":") and left.text == right.text
    arithmetic = f"{left.as_operand(_WORD)}**2" if is_square else text
    numbers = _numbers(left.words | right.words)
    if symbol == ":" and _INTERCEPT not in (left.words, right.words):
        numbers -= _INTERCEPT  # (1 + x):g is g + x:g, as in arithmetic.

    if (left.words & right.words) - _INTERCEPT:
        ambiguities = [_not_arithmetic(text, "a factor crossed with itself is just that factor", arithmetic)]
    elif numbers:
        ambiguities = [_not_arithmetic(text, _NUMBER_IS_IGNORED, arithmetic)]
    else:
        ambiguities = left.ambiguities + right.ambiguities
        if symbol == "/":
            fault = f"{text} does not divide: a/b means a + a:b."
            cure = f"For arithmetic, write {_as_arithmetic(text)}. If that is meant, write it out."
            ambiguities.append(Ambiguity(fault, cure, if_numbers=left.words | right.words))
    return _Piece(terms, text, _PRODUCT, ambiguities)


def _power(symbol: str, base: _Piece, exponent: _Piece, spell: Callable[[str], str]) -> _Piece:
    """`**` or `^`: all the interactions of the base's terms, up to some degree."""
    text = base.as_operand(_WORD) + symbol + exponent.as_operand(_POWER)
    degree = next(iter(exponent.terms.values()), ("",))[0]
    if not degree.isdecimal():
        cure = spell(f"For a power, write {_as_arithmetic(text)}.")
        raise formula_error(f"In a formula, {symbol} crosses terms a whole number of times.", cure=cure)

    terms = base.terms
    for _ in range(1, min(int(degree), len(base.words))):
        terms = _crossed(terms, base.terms)

    if len(terms) == len(base.terms) or exponent.text != degree:
        ambiguities = [_not_arithmetic(text, f"{symbol} crosses terms with each other, and takes no power", text)]
    elif _numbers(base.words):
        ambiguities = [_not_arithmetic(text, _NUMBER_IS_IGNORED, text)]
    else:
        ambiguities = base.ambiguities + exponent.ambiguities
    return _Piece(terms, text, _POWER, ambiguities)


def _crossed(left: Terms, right: Terms) -> Terms:
    """The interaction of each term on the left with each on the right."""
    _require_few(len(left) * len(right) / _PAIRS_PER_TERM)
    terms: Terms = {}
    for (left_words, left_term), (right_words, right_term) in product(left.items(), right.items()):
        words = left_words | right_words
        if words not in terms:
            terms[words] = tuple(dict.fromkeys(left_term + right_term))
            _require_few(len(terms))
    return terms


def _nested(outer: Terms, inner: Terms) -> Terms:
    """The outer terms, and each inner term crossed with all the outer factors at once."""
    all_outer = tuple(dict.fromkeys(word for term in outer.values() for word in term))
    return _union(outer, _crossed({frozenset(all_outer): all_outer}, inner))


def _union(*parts: Terms) -> Terms:
    terms: Terms = {}
    for part in parts:
        for words, term in part.items():
            terms.setdefault(words, term)
    return terms


def _numbers(words: frozenset[str]) -> set[str]:
    return {word for word in words if not word.startswith("f")}


def _as_arithmetic(text: str) -> str:
    """How to write a piece of a formula so that it is arithmetic."""
    return f"I({text})".replace(":", "*").replace(" %in% ", "*").replace("^", "**")


def _not_arithmetic(text: str, why: str, arithmetic: str) -> Ambiguity:
    cure = f"For arithmetic, write {_as_arithmetic(arithmetic)}. Otherwise, write out the terms that are meant."
    return Ambiguity(f"{text} is not arithmetic: {why}.", cure)
