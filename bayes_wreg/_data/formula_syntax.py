"""From the text of a formula to its terms.

formulaic's parser expands the terms, but sees only stand-in names: every expression is vetted and taken out first.
"""

from __future__ import annotations

import ast
import keyword
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from bayes_wreg._data.formula_safety import Column, Constant, Expression, Translator, column_uses, formula_error
from bayes_wreg._errors import InputError

Term = tuple[str, ...]
"""The names of the factors that multiply each other. The intercept has none."""

_QUOTED_OR_WORD = re.compile(r"""`[^`]+`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w[\w.]*""")
_RESERVED = frozenset(keyword.kwlist) - {"True", "False", "None", "in"}
_BACKTICKS = "Put a column's name in backticks if it has spaces or signs, as in `mass (kg)`."


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula. `factors` holds the expression behind each name in `response` and `terms`."""

    response: str
    terms: tuple[Term, ...]
    factors: Mapping[str, Expression]

    @property
    def predictors(self) -> list[str]:
        return list(dict.fromkeys(name for term in self.terms for name in term))

    def uses(self, *, response: bool) -> dict[str, set[str]]:
        """What each column must hold: "number", "label", or "any" where its own type decides."""
        found = defaultdict(set)
        wanted = [(self.response, "number")] * response + [(name, "any") for name in self.predictors]
        for name, alone in wanted:
            for column, use in column_uses(self.factors[name], alone):
                found[column].add(use)
        return dict(found)


class _Mask:
    """Stand-ins for strings, and for the names that Python's or formulaic's tokenizer would alter or split."""

    def __init__(self, text: str) -> None:
        self.prefix = "_q"
        while self.prefix in text:
            self.prefix += "q"
        self.meanings: dict[str, Column | Constant] = {}
        self.spellings: dict[str, str] = {}
        self.text = _QUOTED_OR_WORD.sub(self._hide, unicodedata.normalize("NFC", text))

    def _hide(self, match: re.Match[str]) -> str:
        written, stand_in = match[0], f"{self.prefix}{len(self.meanings)}_"
        if written[0] in "'\"":
            value = ast.literal_eval(written)
            self.meanings[stand_in], self.spellings[stand_in] = Constant(value), repr(value)
        elif written[0] == "`" or not written.isascii() or written in _RESERVED:
            self.meanings[stand_in], self.spellings[stand_in] = Column(written.strip("`")), written
        else:
            return written
        return f" {stand_in} "

    def spell(self, text: str) -> str:
        return re.sub(rf"{self.prefix}\d+_", lambda match: self.spellings[match[0]], text)


def _skeleton(text: str) -> tuple[str, dict[str, Expression]]:
    """The formula with `f0`, `f1`, … for its factors, and those factors by name, in that order."""
    mask = _Mask(text)
    translator = Translator(mask.meanings, mask.spell)
    factors: dict[str, Expression] = {}
    words: list[str] = []
    for token in tokenize(mask.text):
        word, kind = token.token, token.kind.value
        if kind in ("name", "python"):
            node = ast.Name(word) if kind == "name" else ast.parse(word.strip(), mode="eval").body
            expression = translator.factor(node)
            name = expression.name if kind == "name" and isinstance(expression, Column) else translator.text(node)
            if isinstance(factors.setdefault(name, expression), Column) != isinstance(expression, Column):
                raise formula_error(
                    f"The formula has both a column and an expression called {name}.", cure="Rename the column."
                )
            word = f"f{list(factors).index(name)}"
        elif word == ".":
            raise formula_error(
                "A formula cannot use '.', which would make the errors an input too.", cure="Name the columns."
            )
        elif "|" in word:
            raise formula_error(
                "A formula has no '|'.",
                cure="For a random effect such as (1 | lab), write + C(lab) and give Model "
                "prior_sd={'lab': bw.HalfNormal(1)}; for a random slope, + C(lab):x and the key 'lab:x'.",
            )
        elif word in ("^", "**") and words and words[-1].startswith("f"):
            base = list(factors)[int(words[-1][1:])]
            raise formula_error(
                f"In a formula, {word} crosses terms, so {base}{word}2 is just {base}.",
                cure=f"For a power, write I({base}**2).",
            )
        words.append("%in%" if word == "in" else word)
    return " ".join(words), factors


@lru_cache(maxsize=256)
def parse(text: str) -> Formula:
    """The formula that `text` states. Nothing in it is evaluated."""
    names: list[str] = []
    try:
        skeleton, factors = _skeleton(text)
        names = list(factors)
        left, _, right = skeleton.partition("~")
        if not left.strip() or not right.strip() or "~" in right:
            raise formula_error(
                f"The formula {text!r} needs one response, a ~, and then the terms.", cure="Write it like 'y ~ x'."
            )
        parsed = formulaic.Formula(skeleton)
    except InputError:
        raise
    except (FormulaicError, SyntaxError, ValueError, TypeError, IndexError, RecursionError, MemoryError) as error:
        why = str(getattr(error, "msg", error)).partition("\n")[0].rstrip(".")
        why = re.sub(r"`f(\d+)`", lambda match: repr(names[int(match[1])]) if names else match[0], why)
        raise formula_error(f"The formula {text!r} cannot be read: {why}.", cure=_BACKTICKS) from None

    def term(given: formulaic.parser.types.Term) -> Term:
        written = [factor.expr for factor in given.factors if factor.expr != "1"]
        if numbers := [word for word in written if not word.startswith("f")]:
            raise formula_error(
                f"The formula {text!r} has the number {numbers[0]} in a term.", cure="Put arithmetic inside I(…)."
            )
        return tuple(names[int(word[1:])] for word in written)

    if not re.fullmatch(r"[( ]*f\d+[) ]*", left):
        raise formula_error(
            f"The formula {text!r} must have one response before the ~.",
            cure=f"Fit one at a time, and put arithmetic inside I(…), as in 'I(a - b) ~ x'. {_BACKTICKS}",
        )
    response, terms = names[0], tuple(map(term, parsed.rhs))
    if getattr(factors[response], "function", None) in ("C", "poly", "bs", "cr", "cs", "cc"):
        raise formula_error(
            f"The response must be one column of numbers, but {response} is not.", cure="Name a column."
        )
    if any(response in factors_of_term for factors_of_term in terms):
        raise formula_error(
            f"The formula {text!r} has {response} on both sides of the ~.", cure="Remove it from the right."
        )
    return Formula(response, terms, factors)
