"""An expression as plain records: a tree of calls, whose leaves are columns and constants."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from bayes_wreg._data.formula.functions import TESTS
from bayes_wreg._errors import InputError

formula_error = partial(InputError, argument="formula")


@dataclass(frozen=True)
class Column:
    """A name. In an equation it may also be that of a coefficient or a parameter."""

    name: str


@dataclass(frozen=True)
class Constant:
    """A number, or the text of a label."""

    value: Any


@dataclass(frozen=True, eq=False)
class Call:
    """A function or operator. `text` is its standard spelling, under which its training state is kept.

    For one of the user's own, `function` is `OWN`, and so is the key in `options` of its `OwnFunction`.
    """

    function: str
    arguments: tuple[Expression, ...]
    options: Mapping[str, Any]
    text: str


Expression: TypeAlias = Column | Constant | Call

OWN = "own"


class Index(NamedTuple):
    """What stands in the brackets after an unknown: `[run]`, or where it `is_pooled`, `[1 | run]`."""

    column: str
    is_pooled: bool

    def __str__(self) -> str:
        return f"[{'1 | ' if self.is_pooled else ''}{as_written(self.column)}]"


class Ambiguity(NamedTuple):
    """A piece of a formula that is valid, but was probably meant otherwise, such as `y ~ 1/T`.

    Parsing only notes it, because a saved fit may hold one. A new fit refuses it, provided that all the factors
    `if_numbers` are plain numbers: `a/b` is a sound way to nest categories.
    """

    fault: str
    cure: str
    if_numbers: frozenset[str] = frozenset()


def is_call_of(expression: Expression, *functions: str) -> bool:
    """Whether the outermost step of the expression is one of `functions`."""
    return isinstance(expression, Call) and expression.function in functions


def is_offset(expression: Expression) -> bool:
    return is_call_of(expression, "offset")


def is_test(expression: Expression) -> bool:
    """Whether the expression is true or false in each row."""
    return is_call_of(expression, *TESTS)


def compares_labels(call: Call) -> bool:
    """Whether the call is a comparison with text, such as `lab == "north"`."""
    return any(isinstance(argument, Constant) and isinstance(argument.value, str) for argument in call.arguments)


def calls(expression: Expression) -> Iterator[Call]:
    """Every call in the expression, each before those inside it."""
    if isinstance(expression, Call):
        yield expression
        for argument in expression.arguments:
            yield from calls(argument)


def column_uses(expression: Expression, use: str) -> Iterator[tuple[str, str]]:
    """Each column that is read, with what it must hold: "number" or "label", or `use` where it stands alone."""
    if isinstance(expression, Column):
        yield expression.name, use
    elif isinstance(expression, Call):
        takes_labels = expression.function == "C" or compares_labels(expression)
        for argument in expression.arguments:
            yield from column_uses(argument, "label" if takes_labels else "number")


def names_in(expression: Expression) -> list[str]:
    """The names that the expression reads, in order of first appearance."""
    return list(dict.fromkeys(name for name, _ in column_uses(expression, "number")))


def signed_summands(expression: Expression, is_negative: bool = False) -> Iterator[tuple[bool, Expression]]:
    """What is added up or subtracted to make the expression, each with whether it is subtracted."""
    if not (isinstance(expression, Call) and expression.function in ("Add", "Sub")):
        yield is_negative, expression
        return
    yield from signed_summands(expression.arguments[0], is_negative)
    yield from signed_summands(expression.arguments[1], is_negative != (expression.function == "Sub"))


def with_constant(expression: Expression, name: str, value: float) -> Expression:
    """The expression with a number in the place of a name."""
    if not isinstance(expression, Call):
        return Constant(value) if expression == Column(name) else expression
    return replace(expression, arguments=tuple(with_constant(part, name, value) for part in expression.arguments))


def as_written(name: str) -> str:
    """A column's name as a formula must spell it."""
    return name if name.isidentifier() else f"`{name}`"
