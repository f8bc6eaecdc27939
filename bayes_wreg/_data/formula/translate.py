"""From the text of an expression to its records, refusing all that is not documented.

Python's parser makes a syntax tree of the text, and `Translator` copies the nodes that it knows into `Column`,
`Constant` and `Call`. The tree is never compiled or run, so the text of a saved file can do no harm.
"""

from __future__ import annotations

import ast
import keyword
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from bayes_wreg._data.formula.evaluate import evaluate
from bayes_wreg._data.formula.expression import (
    OWN,
    Ambiguity,
    Call,
    Column,
    Constant,
    Expression,
    Index,
    calls,
    compares_labels,
    formula_error,
    is_offset,
    names_in,
)
from bayes_wreg._data.formula.functions import (
    ARITHMETIC,
    CONSTANTS,
    CONTRASTS,
    ELEMENTWISE,
    FUNCTIONS,
    MARKERS,
    SEVERAL_COLUMNS,
    SMOOTH,
    TESTS,
    TRANSFORMS,
)
from bayes_wreg._data.formula.own_functions import OwnFunction
from bayes_wreg._data.tables import brief
from bayes_wreg._errors import InputError, near_miss

Functions: TypeAlias = tuple[tuple[str, Callable[..., Any]], ...]
"""The user's own, each after its name."""

UNREADABLE = (SyntaxError, ValueError, TypeError, IndexError, RecursionError, MemoryError)
"""What Python's parser may raise for text that makes no sense."""

QUOTED_OR_WORD = re.compile(r"""`[^`]+`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w[\w.]*""")
_RESERVED_WORDS = frozenset(keyword.kwlist) - {"True", "False", "None", "in"}
_REDUCTIONS = ("mean", "median", "std", "var", "min", "max", "sum", "len", "quantile", "cumsum", "diff", "lag")
"""Functions that users often try, and whose value in a row would depend on the other rows."""

_MAX_DEPTH = 400
"""Walking a tree takes two of Python's usual 1,000 frames for each level of it."""
_MAX_CONSTANT = 1e308
_MAX_EXACT_INTEGER = 2**53

_AS_COLUMN = "Compute anything else as a column of the table."
_NAME_IN_BACKTICKS = "Put a name in backticks if it has brackets, spaces or signs, as in `lab[T.b]`."
_FORMULA_ARITHMETIC = "it takes columns, numbers, arithmetic, comparisons and the documented functions"
_PLAIN_ARITHMETIC = "it takes names, numbers, arithmetic, comparisons, and functions such as log and exp"


class Mask:
    """A text with stand-ins for its strings, and for the names that a tokenizer would alter or split.

    Those are names in backticks, names that are not ASCII, and Python's keywords, such as `lambda`.
    """

    def __init__(self, text: str) -> None:
        self._prefix = "_q"
        while self._prefix in text:
            self._prefix += "q"
        self.meanings: dict[str, Column | Constant] = {}
        self._spellings: dict[str, str] = {}
        self.text = QUOTED_OR_WORD.sub(self._hide, unicodedata.normalize("NFC", text))

    def _hide(self, match: re.Match[str]) -> str:
        written = match[0]
        stand_in = f"{self._prefix}{len(self.meanings)}_"
        if written[0] in "'\"":
            label = ast.literal_eval(written)
            self.meanings[stand_in] = Constant(label)
            self._spellings[stand_in] = repr(label)
        elif written[0] == "`" or not written.isascii() or written in _RESERVED_WORDS:
            self.meanings[stand_in] = Column(written.strip("`"))
            self._spellings[stand_in] = written
        else:
            return written
        return f" {stand_in} "

    def spell(self, text: str) -> str:
        """Any piece of the masked text, in the user's own words."""
        return re.sub(rf"{self._prefix}\d+_", lambda match: self._spellings[match[0]], text)


def syntax_tree(masked: str) -> ast.expr:
    """Python's reading of a masked expression, unless it is nested too deeply to walk.

    Python's own limit on recursion cannot serve for that, since importing PyMC raises it fiftyfold.
    """
    tree = ast.parse(masked.strip(), mode="eval").body
    level: list[ast.AST] = [tree]
    for _ in range(_MAX_DEPTH):
        level = [child for parent in level for child in ast.iter_child_nodes(parent)]
        if not level:
            return tree
    raise formula_error(f"An expression nests over {_MAX_DEPTH} operations.", cure="Compute it as a column instead.")


class Translator:
    """Turns syntax trees of a masked text into expressions, and collects the `ambiguities` in them.

    `functions` are the user's own. One of them comes before a built-in function of the same name.
    """

    def __init__(self, mask: Mask, functions: Functions = ()) -> None:
        self._mask = mask
        self._functions = dict(functions)
        self.ambiguities: list[Ambiguity] = []

    def text(self, node: ast.AST) -> str:
        """The standard spelling of a node."""
        return self._mask.spell(ast.unparse(node))

    def refusal(self, node: ast.AST, why: str, cure: str) -> InputError:
        return formula_error(f"The formula cannot hold {brief(self.text(node))}: {why}.", cure=cure)

    def factor(self, node: ast.expr) -> Expression:
        """A whole factor of a term."""
        expression = self.expression(node, is_factor=True)
        if not names_in(expression) and not is_offset(expression):
            raise self.refusal(node, "it reads no column", "For a constant, use the intercept, 1.")
        return expression

    def expression(self, node: ast.expr, *, is_factor: bool = False) -> Expression:
        """Any expression. Only one that `is_factor` may be an offset, or make several columns."""
        name = _dotted_name(node)
        if name in CONSTANTS:
            return Constant(CONSTANTS[name])
        if name is not None:
            return self._mask.meanings.get(name) or Column(self._mask.spell(name))

        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            if not node.value < _MAX_CONSTANT:
                raise self.refusal(node, "it is too large for float64", "Change the units.")
            return Constant(node.value)
        if isinstance(node, ast.Call):
            return self._call(node, is_factor)
        if isinstance(node, ast.Subscript):
            return self._subscripted(node)
        return self._applied(node, *self._operator_and_operands(node))

    def _subscripted(self, node: ast.Subscript) -> Expression:
        cure = f"An unknown by level, such as a[run], belongs on the right of an equation, with =. {_NAME_IN_BACKTICKS}"
        raise self.refusal(node, _FORMULA_ARITHMETIC, cure)

    def _operator_and_operands(self, node: ast.expr) -> tuple[str, list[ast.expr]]:
        operator: ast.AST
        match node:
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                operands = [left, right]
            case ast.UnaryOp(operator, operand):
                operands = [operand]
            case _:
                raise self.refusal(node, _FORMULA_ARITHMETIC, _AS_COLUMN)

        name = type(operator).__name__
        if name not in ARITHMETIC and name not in TESTS:
            cure = "Write a power as **." if name == "BitXor" else _AS_COLUMN
            raise self.refusal(node, "its operator is not offered", cure)
        return name, operands

    def _applied(self, node: ast.expr, function: str, operands: list[ast.expr]) -> Call:
        """An operator or a row-by-row function, applied to its operands."""
        call = Call(function, tuple(map(self.expression, operands)), {}, self.text(node))
        has_column = any(isinstance(argument, Column) for argument in call.arguments)
        if compares_labels(call) and not (function in ("Eq", "NotEq") and has_column):
            why = "text can only be compared with a column, by == or !="
            raise self.refusal(node, why, "Quote a name in `backticks`.")

        # In Python & and | bind more tightly than a comparison, so x > 3 & flag is x > (3 & flag).
        has_constant = any(isinstance(argument, Constant) for argument in call.arguments)
        for logic in [node] if function in ("BitAnd", "BitOr") and has_constant else _unbracketed_logic(node):
            fault = f"{self.text(logic)} is worked out before any comparison beside it."
            self.ambiguities.append(Ambiguity(fault, "Bracket each comparison, as in (x > 3) & flag."))
        return call

    def _call(self, node: ast.Call, is_factor: bool) -> Expression:
        written = _dotted_name(node.func) or ""
        name = written.removeprefix("np.")
        if self.text(node.func) in self._functions:
            return self._own_call(node)
        if written in TRANSFORMS:
            return self._transform(node, written, is_factor)
        if written == SMOOTH:
            return self._smooth(node, is_factor)
        if written == "Q" and len(node.args) == 1 and not node.keywords:
            return Column(str(self._option(node.args[0])))
        if name not in ELEMENTWISE and written not in MARKERS:
            raise self._unknown_function(node, name)

        n_arguments = FUNCTIONS[name].n_arguments
        if len(node.args) != n_arguments or node.keywords:
            why = f"{name} takes {n_arguments} {'argument' if n_arguments == 1 else 'arguments'}"
            raise self.refusal(node, why, "Give just that, by position.")
        if name == "offset" and not is_factor:
            cure = "Put the arithmetic inside offset(…). In an equation, with =, leave the word out and just add it."
            raise self.refusal(node, "an offset is a term of its own", cure)

        call = self._applied(node, name, node.args)
        return call.arguments[0] if name == "I" else call

    def _smooth(self, node: ast.Call, is_factor: bool) -> Call:
        """Its arguments are x, and then the categories of any `by`."""
        options = {option.arg: option.value for option in node.keywords}
        if len(node.args) != 1 or not options.keys() <= {"k", "by"}:
            cure = "To call it, write it as s(x, k=…, by=…). For several inputs, add a smooth of each or use a kernel."
            raise self.refusal(node, "those are not the arguments of s", cure)
        if not is_factor:
            raise self.refusal(node, "a smooth can only be added", "Add it as a term, outside any other expression.")

        arguments = [self.expression(node.args[0])]
        if not names_in(arguments[0]):
            raise self.refusal(node, "it reads no column", "Give s a column as its first argument.")
        if "by" in options and getattr(options["by"], "value", ...) is not None:
            by = self.expression(options["by"], is_factor=True)
            by = by.arguments[0] if isinstance(by, Call) and by.function == "C" else by
            if not isinstance(by, Column):
                raise self.refusal(node, "by must be a column of categories", "Give its name, without quotes.")
            arguments.append(Call("C", (by,), {}, ""))
        knots = {"k": self._option(options["k"])} if "k" in options else {}
        return Call(SMOOTH, tuple(arguments), knots, self.text(node))

    def _own_call(self, node: ast.Call) -> Call:
        name = self.text(node.func)
        if node.keywords or not node.args:
            raise self.refusal(node, f"{name} takes its arguments by position", "Give at least one, without its name.")
        return replace(self._applied(node, OWN, node.args), options={OWN: OwnFunction(name, self._functions[name])})

    def _unknown_function(self, node: ast.Call, name: str) -> InputError:
        if name.rpartition(".")[2] in _REDUCTIONS:
            why = "it depends on the other rows, so it would change from the fit to a prediction"
            cure = "Use center(x) or scale(x), write the number itself, or add a column to the table."
            return self.refusal(node, why, cure)
        offered = ["I", "Q", "offset", SMOOTH, *TRANSFORMS, *ELEMENTWISE, *self._functions]
        cure = near_miss(name, offered).strip() or f"{_AS_COLUMN} Or in Python, pass it in Model(functions=…)."
        return self.refusal(node, f"a formula calls only {', '.join(offered)}", cure)

    def _transform(self, node: ast.Call, name: str, is_factor: bool) -> Call:
        """A function with training state: its first argument reads the rows, and the others are options."""
        offered = TRANSFORMS[name]
        written = list(zip(offered, node.args[1:], strict=False))
        written += [(option.arg or "", option.value) for option in node.keywords]
        keys = [key for key, _ in written]
        are_distinct_and_offered = len(set(keys) & set(offered)) == len(keys)
        if not 1 <= len(node.args) <= 1 + len(offered) or not are_distinct_and_offered:
            usage = ", ".join(["x", *(f"{option}=…" for option in offered)])
            cure = f"To call it, write it as {name}({usage})."
            raise self.refusal(node, f"those are not the arguments of {name}", cure)
        if name in SEVERAL_COLUMNS and not is_factor:
            raise self.refusal(node, f"{name} makes several columns", "Make it a term, outside any other expression.")

        argument = self.expression(node.args[0])
        if not names_in(argument):
            raise self.refusal(node, "it reads no column", f"Give {name} a column as its first argument.")
        options = {key: self._contrasts(value) if key == "contrasts" else self._option(value) for key, value in written}
        return Call(name, (argument,), options, self.text(node))

    def _contrasts(self, node: ast.expr) -> tuple[Any, ...]:
        """The name of a coding, followed by its baseline if it has one."""
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        name = CONTRASTS.get(_dotted_name(call.func) or "")
        baselines = [*call.args, *(option.value for option in call.keywords)]
        has_other_option = any(option.arg not in ("reference", "base") for option in call.keywords)
        most_baselines = 1 if name == "treatment" else 0
        if name is None or has_other_option or len(baselines) > most_baselines:
            cure = "Use Treatment, Treatment(baseline), Sum, Helmert, Diff or Poly."
            raise self.refusal(node, "it is no coding", cure)
        return (name, *map(self._option, baselines))

    def _option(self, node: ast.expr) -> Any:
        """An option's value. It may be arithmetic, such as `2 * np.pi`, but may not depend on the rows."""
        if isinstance(node, ast.List | ast.Tuple):
            return [self._option(entry) for entry in node.elts]
        if isinstance(node, ast.Constant) and node.value is None:
            return None

        expression = self.expression(node)
        if isinstance(expression, Constant):
            return expression.value
        if names_in(expression) or any(call.function in TESTS for call in calls(expression)):
            why = "an option is a number, quoted text or a list of them"
            raise self.refusal(node, why, "Write it out in the formula.")
        number = float(evaluate(expression, {}))
        return int(number) if number.is_integer() and abs(number) < _MAX_EXACT_INTEGER else number


def _dotted_name(node: ast.AST) -> str | None:
    """The name that a node spells, such as `x`, `np.log` or `Sepal.Length`; None if it is no name."""
    if isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
        stem = _dotted_name(node.value)
        return stem and f"{stem}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _unbracketed_logic(node: ast.expr) -> list[ast.expr]:
    """The sides of a comparison that are an & or | without brackets, as in `x > z & flag`."""
    if not isinstance(node, ast.Compare):
        return []
    sides = [node.left, *node.comparators]
    logic = [side for side in sides if isinstance(side, ast.BinOp) and isinstance(side.op, ast.BitAnd | ast.BitOr)]
    # A side in brackets starts after the comparison does, and ends before it.
    return [side for side in logic if side.col_offset == node.col_offset or side.end_col_offset == node.end_col_offset]


class RightSideTranslator(Translator):
    """For the right side of an equation, where a name may have an index. `indexes` has each way in which it is used."""

    def __init__(self, mask: Mask, functions: Functions = ()) -> None:
        super().__init__(mask, functions)
        self.indexes: defaultdict[str, dict[Index | None, None]] = defaultdict(dict)

    def expression(self, node: ast.expr, *, is_factor: bool = False) -> Expression:
        expression = super().expression(node, is_factor=is_factor)
        if isinstance(expression, Column) and _dotted_name(node) is not None:
            self.indexes[expression.name][None] = None
        return expression

    def _subscripted(self, node: ast.Subscript) -> Expression:
        inside = node.slice
        is_pooled = False
        match inside:
            case ast.BinOp(ast.Constant(1), ast.BitOr(), right):
                inside = right
                is_pooled = True

        unknown, column = (self._plain_name(part) for part in (node.value, inside))
        if unknown is None or column is None:
            cure = "Write top[run] for a separate top in each run, or top[1 | run] to pool them."
            raise self.refusal(node, "an unknown by level is a name, with the name of one column in its brackets", cure)
        self.indexes[unknown][Index(column, is_pooled)] = None
        return Column(unknown)

    def _plain_name(self, node: ast.expr) -> str | None:
        name = None if _dotted_name(node) is None else super().expression(node)
        return name.name if isinstance(name, Column) else None


class _ArithmeticTranslator(Translator):
    """For an expression outside any formula. It has no transforms and no labels, which need a table."""

    def refusal(self, node: ast.AST, why: str, cure: str) -> InputError:
        # Its names need not be columns, so a formula's advice about columns would mislead.
        if "columns" in why:
            why = _PLAIN_ARITHMETIC
        if "column" in cure:
            cure = _NAME_IN_BACKTICKS
        fault = f"The expression cannot hold {brief(self.text(node))}: {why}."
        return InputError(fault, cure=cure, argument="expression")

    def _applied(self, node: ast.expr, function: str, operands: list[ast.expr]) -> Call:
        call = super()._applied(node, function, operands)
        if compares_labels(call):
            raise self.refusal(node, _PLAIN_ARITHMETIC, _NAME_IN_BACKTICKS)
        return call

    def _subscripted(self, node: ast.Subscript) -> Expression:
        raise self.refusal(node, _PLAIN_ARITHMETIC, _NAME_IN_BACKTICKS)

    def _call(self, node: ast.Call, is_factor: bool) -> Expression:
        name = self.text(node.func).removeprefix("np.")
        if name not in (*ELEMENTWISE, "I", "Q"):
            cure = near_miss(name, ELEMENTWISE).strip() or _NAME_IN_BACKTICKS
            raise self.refusal(node, f"it calls only {', '.join(ELEMENTWISE)}", cure)
        return super()._call(node, is_factor)


def parse_expression(text: str) -> Expression:
    """The plain arithmetic that `text` states, as for `derive` or a stated error. Each name in it is a `Column`."""
    try:
        mask = Mask(text)
        node = syntax_tree(mask.text)
        translator = _ArithmeticTranslator(mask)
        expression = translator.expression(node)
    except InputError:
        raise
    except UNREADABLE:
        fault = f"The expression {brief(text)!r} cannot be read."
        raise InputError(fault, cure=_NAME_IN_BACKTICKS, argument="expression") from None

    if isinstance(expression, Constant) and isinstance(expression.value, str):
        raise translator.refusal(node, _PLAIN_ARITHMETIC, _NAME_IN_BACKTICKS)
    if translator.ambiguities:
        first = translator.ambiguities[0]
        raise InputError(first.fault, cure=first.cure, argument="expression")
    return expression
