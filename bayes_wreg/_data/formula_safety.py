"""What an expression in a formula may hold. Its syntax tree becomes plain records, and is never run as Python."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bayes_wreg._data.tables import brief
from bayes_wreg._errors import InputError, near_miss

formula_error = partial(InputError, argument="formula")

ELEMENTWISE: dict[str, Any] = {
    name: getattr(np, name)
    for name in (
        *("log", "log2", "log10", "log1p", "exp", "exp2", "expm1", "sqrt", "cbrt", "square", "power", "abs", "sign"),
        *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "hypot", "radians", "degrees"),
        *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh", "floor", "ceil", "minimum", "maximum"),
    )
} | {
    "exp10": lambda x: 10.0**x,
    "clip": lambda x, low, high: np.clip(x, low, high),
    "where": lambda test, yes, no: np.where(np.isnan(test), np.nan, np.where(test, yes, no)),
}
_N_ARGUMENTS = {"exp10": 1, "clip": 3, "where": 3, "I": 1, "offset": 1}

ARITHMETIC: dict[str, Any] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mult": np.multiply,
    "Div": np.divide,
    "FloorDiv": np.floor_divide,
    "Mod": np.mod,
    "Pow": np.power,
    "USub": np.negative,
    "UAdd": np.positive,
}
TESTS: dict[str, Any] = {
    "Eq": np.equal,
    "NotEq": np.not_equal,
    "Lt": np.less,
    "LtE": np.less_equal,
    "Gt": np.greater,
    "GtE": np.greater_equal,
    "BitAnd": np.logical_and,
    "BitOr": np.logical_or,
    "Invert": np.logical_not,
}

_CUBIC = ("df", "knots", "lower_bound", "upper_bound", "constraints", "extrapolation")
TRANSFORMS = {
    "C": ("contrasts", "levels"),
    "center": (),
    "scale": ("center", "scale", "ddof"),
    "standardize": ("center", "rescale", "ddof"),
    "poly": ("degree", "raw"),
    "bs": ("df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound", "extrapolation"),
    "cr": _CUBIC,
    "cs": _CUBIC,
    "cc": _CUBIC,
}
"""The functions that keep training state, with their options in order. Each takes one value per row first."""

BASES = ("poly", "bs", "cr", "cs", "cc")
"""The transforms that make several columns of numbers."""

_CONTRASTS = {
    spelling: name.lower()
    for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")
    for spelling in (name, f"contr.{name.lower()}")
}
_CONSTANTS = {"np.pi": np.pi, "np.e": np.e}
_REDUCTIONS = ("mean", "median", "std", "var", "min", "max", "sum", "len", "quantile", "cumsum", "diff", "lag")
_AS_COLUMN = "Compute anything else as a column of the table."


@dataclass(frozen=True)
class Column:
    name: str


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True, eq=False)
class Call:
    """A function or operator. `text` is its standard spelling, under which its training state is kept."""

    function: str
    arguments: tuple[Expression, ...]
    options: Mapping[str, Any]
    text: str


Expression: TypeAlias = Column | Constant | Call


class Doubt(NamedTuple):
    """What a formula may not have been meant to say. It holds only if the factors `if_numbers` are all numbers."""

    fault: str
    cure: str
    if_numbers: frozenset[str] = frozenset()


def is_offset(expression: Expression) -> bool:
    return isinstance(expression, Call) and expression.function == "offset"


def column_uses(expression: Expression, use: str) -> Iterator[tuple[str, str]]:
    """Each column that is read, with what it must hold: "number" or "label", or `use` where it stands alone."""
    if isinstance(expression, Column):
        yield expression.name, use
    elif isinstance(expression, Call):
        labels = expression.function == "C" or compares_labels(expression)
        for argument in expression.arguments:
            yield from column_uses(argument, "label" if labels else "number")


def compares_labels(call: Call) -> bool:
    return any(isinstance(part, Constant) and isinstance(part.value, str) for part in call.arguments)


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and not node.attr.startswith("__") and (stem := _dotted(node.value)):
        return f"{stem}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _bare_logic(node: ast.expr) -> list[ast.expr]:
    """The sides of a comparison that are an & or | without brackets, as in `x > z & flag`."""
    if not isinstance(node, ast.Compare):
        return []
    # A side in brackets starts after the comparison does, or ends before it.
    sides = [side for side in (node.left, *node.comparators) if isinstance(side, ast.BinOp)]
    bare = [side for side in sides if side.col_offset == node.col_offset or side.end_col_offset == node.end_col_offset]
    return [side for side in bare if isinstance(side.op, ast.BitAnd | ast.BitOr)]


class Translator:
    """Turns the Python inside a formula into an `Expression`, refusing all that is not documented.

    `masked` maps the stand-ins for quoted names and strings to their meaning, and `spell` puts them back in a text.
    """

    def __init__(self, masked: Mapping[str, Column | Constant], spell: Any) -> None:
        self.masked, self.spell = masked, spell
        self.doubts: list[Doubt] = []

    def text(self, node: ast.AST) -> str:
        return str(self.spell(ast.unparse(node)))

    def refuse(self, node: ast.AST, why: str, cure: str) -> InputError:
        return formula_error(f"The formula cannot hold {brief(self.text(node))}: {why}.", cure=cure)

    def factor(self, node: ast.expr) -> Expression:
        """A whole factor of a term."""
        expression = self.expression(node, outermost=True)
        if not any(column_uses(expression, "any")) and not is_offset(expression):
            raise self.refuse(node, "it reads no column", "For a constant, use the intercept, 1.")
        return expression

    def expression(self, node: ast.expr, *, outermost: bool = False) -> Expression:
        if (name := _dotted(node)) is not None:
            if name in _CONSTANTS:
                return Constant(_CONSTANTS[name])
            return self.masked.get(name) or Column(self.spell(name))
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            if not node.value < 1e308:
                raise self.refuse(node, "it is too large for float64", "Change the units.")
            return Constant(node.value)
        if isinstance(node, ast.Call):
            return self._call(node, outermost)
        operator: ast.AST
        if isinstance(node, ast.BinOp):
            operator, operands = node.op, [node.left, node.right]
        elif isinstance(node, ast.UnaryOp):
            operator, operands = node.op, [node.operand]
        elif isinstance(node, ast.Compare) and len(node.ops) == 1:
            operator, operands = node.ops[0], [node.left, *node.comparators]
        else:
            why = "it takes columns, numbers, arithmetic, comparisons and the documented functions"
            raise self.refuse(node, why, _AS_COLUMN)
        function = type(operator).__name__
        if function not in ARITHMETIC and function not in TESTS:
            raise self.refuse(
                node, "its operator is not offered", "Write a power as **." if function == "BitXor" else _AS_COLUMN
            )
        return self._applied(node, function, operands)

    def _applied(self, node: ast.expr, function: str, operands: list[ast.expr]) -> Call:
        call = Call(function, tuple(map(self.expression, operands)), {}, self.text(node))
        with_column = any(isinstance(argument, Column) for argument in call.arguments)
        if compares_labels(call) and not (function in ("Eq", "NotEq") and with_column):
            raise self.refuse(
                node, "text can only be compared with a column, by == or !=", "Quote a name in `backticks`."
            )
        joins_number = function in ("BitAnd", "BitOr") and any(isinstance(part, Constant) for part in call.arguments)
        for joined in [node] if joins_number else _bare_logic(node):
            fault = f"{self.text(joined)} is worked out before any comparison beside it."
            self.doubts.append(Doubt(fault, "Bracket each comparison, as in (x > 3) & flag."))
        return call

    def _call(self, node: ast.Call, outermost: bool) -> Expression:
        written = _dotted(node.func) or ""
        name = written.removeprefix("np.")
        if written in TRANSFORMS:
            return self._transform(node, written, outermost)
        if written == "Q" and len(node.args) == 1 and not node.keywords:
            return Column(str(self._constant(node.args[0])))
        if name not in ELEMENTWISE and written not in ("I", "offset"):
            if name.rpartition(".")[2] in _REDUCTIONS:
                raise self.refuse(
                    node,
                    "it depends on the other rows, so it would change from the fit to a prediction",
                    "Use center(x) or scale(x), write the number itself, or add a column to the table.",
                )
            known = ["I", "Q", "offset", *TRANSFORMS, *ELEMENTWISE]
            raise self.refuse(
                node,
                f"a formula calls only {', '.join(known)}",
                f"{near_miss(name, known)} {_AS_COLUMN} Put a column's name in `backticks` if it has brackets.".strip(),
            )
        wanted = _N_ARGUMENTS.get(name) or ELEMENTWISE[name].nin
        if len(node.args) != wanted or node.keywords:
            raise self.refuse(
                node, f"{name} takes {wanted} argument{'s' * (wanted > 1)}", "Give just that, by position."
            )
        if name == "offset" and not outermost:
            cure = "Put the arithmetic inside offset(…). In an equation, with =, leave the word out and just add it."
            raise self.refuse(node, "an offset is a term of its own", cure)
        if name == "I":
            return self._applied(node, name, node.args).arguments[0]
        return self._applied(node, name, node.args)

    def _transform(self, node: ast.Call, name: str, outermost: bool) -> Call:
        known = TRANSFORMS[name]
        given = [*zip(known, node.args[1:], strict=False), *((word.arg or "", word.value) for word in node.keywords)]
        names = [option for option, _ in given]
        if not 1 <= len(node.args) <= 1 + len(known) or len(set(names) & set(known)) != len(names):
            usage = ", ".join(["x", *(f"{option}=…" for option in known)])
            raise self.refuse(
                node, f"those are not the arguments of {name}", f"To call it, write it as {name}({usage})."
            )
        if not outermost and name not in ("center", "scale", "standardize"):
            raise self.refuse(node, f"{name} makes several columns", "Make it a term, outside any other expression.")
        argument = self.expression(node.args[0])
        if not any(column_uses(argument, "any")):
            raise self.refuse(node, "it reads no column", f"Give {name} a column as its first argument.")
        options = {key: self._contrasts(value) if key == "contrasts" else self._constant(value) for key, value in given}
        return Call(name, (argument,), options, self.text(node))

    def _contrasts(self, node: ast.expr) -> tuple[Any, ...]:
        """The name of a coding, followed by its baseline if it has one."""
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        name = _CONTRASTS.get(_dotted(call.func) or "")
        base = [*call.args, *(word.value for word in call.keywords if word.arg in ("reference", "base"))]
        if name is None or len(base) != len(call.args) + len(call.keywords) or len(base) > (name == "treatment"):
            raise self.refuse(
                node, "it is no coding", "Use Treatment, Treatment(baseline), Sum, Helmert, Diff or Poly."
            )
        return (name, *map(self._constant, base))

    def _constant(self, node: ast.expr) -> Any:
        """An option's value, which may not depend on the rows."""
        if isinstance(node, ast.List | ast.Tuple):
            return [self._constant(entry) for entry in node.elts]
        if isinstance(node, ast.Constant) and node.value is None:
            return None
        return self._folded(self.expression(node), node)

    def _folded(self, expression: Expression, node: ast.expr) -> Any:
        if isinstance(expression, Constant):
            return expression.value
        if isinstance(expression, Column) or expression.function not in ARITHMETIC | ELEMENTWISE:
            raise self.refuse(
                node, "an option is a number, quoted text or a list of them", "Write it out in the formula."
            )
        values = [float(self._folded(argument, node)) for argument in expression.arguments]
        with np.errstate(all="ignore"):
            result = float((ARITHMETIC | ELEMENTWISE)[expression.function](*values))
        return int(result) if result.is_integer() and abs(result) < 2**53 else result
