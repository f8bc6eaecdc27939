"""`--input-sd` and `--limits`."""

from __future__ import annotations

import argparse
from typing import Any

import pandas as pd

from bayes_wreg._cli.cells import SIDES, numbers_in, typed
from bayes_wreg._cli.names import column_key
from bayes_wreg._data.formula_safety import column_uses
from bayes_wreg._data.formula_syntax import parse
from bayes_wreg._errors import InputError, listed


class Imperfect:
    """Adds what the two options read to `uses`, and any number that stands for a column to `numbers`."""

    def __init__(self, options: argparse.Namespace, uses: dict[str, set[str]], numbers: dict[str, float]) -> None:
        self.options, self.numbers, self.limited = options, numbers, ""
        self.sds = {column_key(name): column_key(sd) for name, sd in options.input_sd}
        if len(self.sds) < len(options.input_sd):
            raise InputError("--input-sd names one input twice.", cure="Give each input one column of errors.")
        if options.reml and self.are_asked_for:
            flag = "--input-sd" if self.sds else "--limits"
            raise InputError(f"A fit with {flag} is sampled, so it has no --reml estimate.", cure="Leave --reml out.")
        numbers |= numbers_in([sd for sd in dict.fromkeys(self.sds.values()) if sd not in uses], options.decimal)
        for sd in self.sds.values():
            uses.setdefault(sd, set()).add("number")
        if options.limits:
            formula = parse(options.formula)
            self.limited, *others = dict(column_uses(formula.factors[formula.response], "number"))
            if others:
                fault = f"--limits needs a response of one column, but it reads {listed([self.limited, *others])}."
                raise InputError(fault, cure="Compute the response as a column of the file.")
            uses[self.limited].add("limit")

    @property
    def are_asked_for(self) -> bool:
        return bool(self.sds or self.options.limits)

    def with_sides(self, table: pd.DataFrame) -> pd.DataFrame:
        """A Parquet table, with a response that is text read as a text file's is."""
        if not self.limited or table[self.limited].dtype.kind in "iuf":
            return table
        cells = table[[self.limited]].astype("string").fillna("").astype(str).apply(lambda column: column.str.strip())
        return table.assign(**typed(cells, {self.limited: {"number", "limit"}}, self.options))

    def arguments(self, table: pd.DataFrame) -> dict[str, Any]:
        """Those of `fit`."""
        sds = {name: sd if sd in table else self.numbers[sd] for name, sd in self.sds.items()}
        return {side: column for side, column in SIDES.items() if column in table} | ({"input_sd": sds} if sds else {})
