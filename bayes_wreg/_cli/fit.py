"""`bayes-wreg fit`: turn the options into a `Model`, read the file, fit it, and report."""

from __future__ import annotations

import argparse
import os
from collections.abc import Container
from typing import Any

from bayes_wreg._cli import many, parquet, report, streaming
from bayes_wreg._cli.cells import numbers_in
from bayes_wreg._cli.imperfect import Imperfect
from bayes_wreg._cli.layout import read_table
from bayes_wreg._cli.messages import Messages
from bayes_wreg._cli.missing_codes import refuse_codes
from bayes_wreg._cli.names import Exact, column_key, error_options, noise_options
from bayes_wreg._data.formula.functions import PI
from bayes_wreg._data.formula.parse import parse
from bayes_wreg._errors import InputError
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._many import Fits
from bayes_wreg._model import Model
from bayes_wreg._posterior import Posterior
from bayes_wreg._priors.families import Auto, Prior
from bayes_wreg._priors.ranges import LogUniform, Uniform

_SEED = 0
"""The same command prints the same numbers, also where draws are needed."""


def run(options: argparse.Namespace, messages: Messages) -> bool:
    """Fit, write the files and print the result. False if a check did not pass, or a level failed."""
    noise_columns = noise_options(options)
    _require_compatible(options, noise_columns)
    many.require_compatible(options)
    _require_files(options)

    model = Model(
        options.formula,
        prior_precision=options.prior_precision,
        noise=Noise(**{part.replace("-", "_"): Auto() for part in options.learn}),
        parameters=_parameters(options.range),
    )
    post = _fit(model, options, noise_columns, messages)
    if isinstance(post, Fits):
        return many.write(post, messages)

    derived = {text: post.derive(text, rng=_SEED) for text in options.derive}
    if options.plot:
        report.draw(post, options.plot)
    if options.save:
        post.save(options.save)
    check = post.check(rng=_SEED) if options.check else None
    report.show(post, derived, check, list(dict.fromkeys(messages.warnings)), as_json=options.json)
    return check is None or check.status == "pass"


def _parameters(ranges: list[tuple[str, tuple[float, float]]]) -> dict[str, Prior]:
    """The prior of each `--range`: log-uniform if it is positive, and otherwise uniform."""
    names = [name for name, _ in ranges]
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise InputError(f"--range names {repeated[0]!r} twice.", cure="Keep one.")
    return {name: LogUniform(low, high) if low > 0 else Uniform(low, high) for name, (low, high) in ranges}


def _require_compatible(options: argparse.Namespace, noise_columns: dict[str, str]) -> None:
    """Refuse options that cannot work together."""
    if options.group is not None and not options.learn and error_options(noise_columns):
        raise InputError(
            "--group needs something to learn for each group.", cure="Add --learn scale or --learn extra-sd."
        )
    if options.reml and "relative-sd" in options.learn:
        raise InputError(
            "A fit with relative noise is sampled, so it has no --reml estimate.", cure="Leave --reml out."
        )
    if options.reml and options.prior_precision:
        raise InputError("--reml has flat priors, so it cannot take --prior-precision.", cure="Leave one of them out.")
    if options.prior_precision is not None and (smooths := parse(options.formula).smooths):
        fault = f"--prior-precision is for every coefficient, but {smooths[0]} has a prior of its own."
        raise InputError(fault, cure="Leave it out, or give each term its prior in Python.")


def _require_files(options: argparse.Namespace) -> None:
    """Refuse an input that is absent, or an output that cannot be written, before any time is spent on the fit."""
    if not options.file.exists():
        raise InputError(f"There is no file {options.file}.")

    taken = [options.file.resolve()]
    for flag, path in (("--plot", options.plot), ("--save", options.save)):
        if path is None:
            continue
        if path.resolve() in taken:
            raise InputError(
                f"{flag} {path} would overwrite another file of this command.", cure="Choose another name."
            )
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(
                f"{flag} {path} cannot be written.", cure="Name a file in a folder that exists and is writable."
            )
        taken.append(path.resolve())
    if options.plot:
        report.require_picture(options.plot)


def _fit(
    model: Model, options: argparse.Namespace, noise_columns: dict[str, str], messages: Messages
) -> Posterior | Fits:
    """Read the file and fit it. A Parquet file is fitted piece by piece, unless something needs all its rows."""
    needs = _Needs(options, noise_columns)
    fit_arguments: dict[str, Any] = {"method": "reml" if options.reml else "auto", "rng": _SEED}

    if parquet.is_parquet(options.file):
        with parquet.reading(options.file):
            source = parquet.Source(options, needs.uses, needs.optional)
            if not needs.all_rows and source.can_stream(options.formula):
                return streaming.fit(model, source, needs.data_arguments(source.columns), fit_arguments, messages)
            header = source.dataset.schema.names
            table = parquet.read_whole(source)
        messages.rows = table.index
        table = needs.imperfect.with_sides(table)
        refuse_codes(table, source.uses, options)
    else:
        cells, table = read_table(options, needs.uses, messages, needs.optional)
        header = cells.columns
        table = needs.imperfect.with_sides(table)

    data_arguments = needs.data_arguments(table.columns) | needs.imperfect.arguments(table)
    if needs.is_equation:
        # The unused columns are added empty, so that the fit can spot a coefficient that is a column's name mistyped.
        table = table.reindex(columns=list(dict.fromkeys([*table.columns, *header])))
    if options.by:
        return model.fit_each(table, needs.by[0] if len(needs.by) == 1 else needs.by, **data_arguments, **fit_arguments)
    return model.fit(table, **data_arguments, **fit_arguments)


class _Needs:
    """What the formula and the options need from the file.

    Attributes:
        uses: What each column must hold.
        numbers: The value of each error that is written as a number. A column with that name takes precedence.
        optional: The names in `uses` that need not be columns.
    """

    def __init__(self, options: argparse.Namespace, noise_columns: dict[str, str]) -> None:
        self.options = options
        self.noise_columns = noise_columns
        formula = parse(options.formula)
        self.is_equation = formula.is_equation
        inputs = formula.uses(response=False).keys()

        uses = {Exact(name) if self.is_equation else name: use for name, use in formula.uses(response=True).items()}
        for name in uses.keys() - inputs:
            uses[name].add("response")

        errors = [name for name in error_options(noise_columns) if name not in uses]
        uses |= {name: {"number", "error", "expression"} for name in errors}
        for argument, name in noise_columns.items():
            uses.setdefault(name, set()).add("label" if argument == "noise_group" else "number")

        self.by = list(dict.fromkeys(map(column_key, options.by)))
        for name in self.by:
            uses.setdefault(name, set()).add("label")

        self.uses = uses
        self.numbers = numbers_in(errors, options.decimal)
        self.imperfect = Imperfect(options, self.uses, self.numbers)

        self.optional = set(self.numbers) | ({PI} & uses.keys()) - set(noise_columns.values())
        if self.is_equation:  # The file's header settles which names on its right are columns.
            self.optional |= inputs - noise_columns.values() - {*formula.group_columns, *self.by}

    @property
    def all_rows(self) -> bool:
        """Whether the command needs the rows themselves, and cannot work from summaries of them."""
        adds_variance = bool(set(self.options.learn) - {"scale"})
        model_needs_rows = self.is_equation or adds_variance or self.imperfect.are_asked_for
        return bool(model_needs_rows or self.by or self.options.check or self.options.plot)

    def data_arguments(self, columns: Container[str]) -> dict[str, Any]:
        """The arguments that `Model.fit` and `Model.summarize` share, for a table that has these `columns`."""
        arguments: dict[str, Any] = {"missing": "drop" if self.options.drop_missing else "raise"}
        for argument, name in self.noise_columns.items():
            arguments[argument] = name if name in columns else self.numbers.get(name, name)
        return arguments
