"""The command's arguments, and its help."""

from __future__ import annotations

import argparse
import codecs
import math
import re
from pathlib import Path
from typing import Any, NoReturn

WORKBOOKS = (".xlsx", ".xlsm")
_COMBINED = {"--sd": "hypot({}, {})", "--var": "{} + {}", "--precision": "1 / (1 / {} + 1 / {})"}
"""How two independent errors add up, as each option states them."""

_FIT_EPILOG = """\
examples:
  bayes-wreg fit data.csv "y ~ x" --sd error
  bayes-wreg fit data.csv "y ~ x + C(lab)" --sd error --learn extra-sd --save model.nc
  bayes-wreg fit data.csv 'log(`mass (kg)`) ~ bs(age, df=5)' --learn scale --plot fit.png
  bayes-wreg fit decay.csv "counts = base + a * exp(-t / tau)" --sd error --range tau=0.1:100
  bayes-wreg fit data.csv "log(y) ~ x" --sd "hypot(stat, sys) / y" --limit-column flag
  bayes-wreg fit standards.xlsx "signal ~ amount" --sheet March --learn scale --reml
  bayes-wreg fit export.csv "y ~ x" --sd 0.02 --decimal , --skip-rows 2 --na -999 --drop-missing

formulas:
  y ~ a + b          an intercept and two terms; "0 +" leaves the intercept out
  a:b, a*b           an interaction; a + b + a:b
  C(lab)             categories, which a column of text is already
  log(x), I(x**2)    functions and arithmetic; also exp, sqrt, sin, center, scale, poly
  s(x), s(x, by=g)   a smooth curve whose stiffness is learned; one for each level of g
  bs(x, df=5)        a spline
  `mass (kg)`        a name with spaces or signs; put such a formula in 'single quotes'
  y = a * x**b       an equation; each unknown that is not linear needs a --range
  a[run], a[1 | run] in an equation: one a for each run; or the same, pooled about a mean

exit status: 0; 1 if --check did not pass, or a level of --by failed; 2 for bad input"""

_PREDICT_EPILOG = """\
The output is CSV: the columns of FILE, then the curve's mean, sd, and the lower and upper
ends of its 95% interval. They leave out the noise of a new measurement.

example:
  bayes-wreg predict model.nc new.csv > predictions.csv"""

_INVERT_EPILOG = """\
FILE has the response's column, and one for each input but the one sought. The output is
CSV: the columns of FILE, then that input's mean, sd, and the ends of its 95% interval.

example:
  bayes-wreg invert curve.nc samples.csv --bounds 0:10 --sd 0.03 > amounts.csv"""


class _StoreOnce(argparse.Action):
    """Stores an option's value, and refuses a second one that differs."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        first_values = vars(namespace).setdefault("first_values", {})
        earlier = first_values.setdefault(self.dest, value)
        if earlier != value:
            cure = "Keep one"
            if flag in _COMBINED:
                cure += f', or combine independent errors with {flag} "{_COMBINED[flag].format(earlier, value)}"'
            parser.error(f"{flag} was given twice, as {str(earlier)!r} and as {str(value)!r}. {cure}")
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    """A parser that refuses abbreviated or conflicting options, takes negative values, and errs in one line."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
        self.register("action", None, _StoreOnce)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Let a value start with a minus, by joining it to its option with "="."""
        actions = self._option_string_actions
        if len(actions) == len(["-h", "--help"]):  # The main parser, which hands all to a command's.
            return super().parse_known_args(args, namespace)

        words: list[str] = []
        for word in args or ():
            follows_option = bool(words) and words[-1] in actions and actions[words[-1]].nargs != 0
            if follows_option and word.partition("=")[0] not in actions:
                words[-1] += f"={word}"
            else:
                words.append(word)

        # argparse would drop a value of "--", but keeps it with a space after it.
        words = [re.sub(r"^(--[\w-]+=--)$", r"\1 ", word) for word in words]
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"bayes-wreg: error: {message}. See {self.prog} --help.\n")


def _precision(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, or 0 for a flat prior, not {text!r}")
    return value


def _lines(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a number of lines, not {text!r}")
    return int(text)


def _bounds(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise argparse.ArgumentTypeError(f"must be a lower and a higher number, as in 0:2.5, not {text!r}")
    return low, high


def _range(text: str) -> tuple[str, tuple[float, float]]:
    name, _, ends = text.rpartition("=")
    if not name.strip():
        raise argparse.ArgumentTypeError(f"must be a name and two numbers, as in tau=0.1:100, not {text!r}")
    return name.strip().strip("`"), _bounds(ends)


def _of_input(text: str, what: str, example: str) -> tuple[str, str]:
    name, _, column = text.partition("=")
    if not (name.strip() and column.strip()):
        raise argparse.ArgumentTypeError(f"must be an input and its column of {what}, such as {example}, not {text!r}")
    return name.strip().strip("`"), column


def _input_sd(text: str) -> tuple[str, str]:
    return _of_input(text, "errors", "x=x_err")


def _error_corr(text: str) -> tuple[str, str]:
    return _of_input(text, "correlations", "x=rho")


def _separator(text: str) -> str:
    if not text or text in '"\r\n':
        raise argparse.ArgumentTypeError("cannot be empty, a quote or a line end")
    try:
        if len(text) > 1:
            re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"is neither one character nor a regular expression ({error})") from None
    return "\t" if text in (r"\t", "tab") else text


def _encoding(text: str) -> str:
    """The name of a codec. UTF-8 becomes "utf-8-sig", which also accepts a byte-order mark."""
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text} is unknown. Try utf-8, cp1252 or utf-16") from None
    return "utf-8-sig" if codecs.lookup(text).name == "utf-8" else text


def _add_reading(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("reading the file").add_argument
    add("--sep", metavar="S", type=_separator, help=r"the separator, such as ';', '\t' or ' ' (default: detected)")
    add("--sheet", metavar="NAME", help="the sheet of a workbook (default: the first)")
    add("--na", metavar="TEXT", type=str.strip, action="append", default=[], help="a missing value, such as -999")
    add("--decimal", metavar="C", choices=(".", ","), default=".", help="the decimal mark, '.' (default) or ','")
    add("--skip-rows", metavar="N", type=_lines, default=0, help="the number of lines above the header")
    add("--encoding", metavar="E", type=_encoding, default="utf-8", help="such as cp1252 or utf-16 (default: utf-8)")
    add("--as-written", action="store_true", help="take labels and values such as AA and Aa, NA, #1 or -999 as meant")


def _add_stated_noise(group: Any) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add("--sd", metavar="COL", help='the column of sds (error bars), one number, or an expression such as "err / y"')
    add("--var", metavar="COL", help="the column of variances, sd^2")
    add("--precision", metavar="COL", help="the column of precisions, 1/sd^2")


def _add_fit(fit: argparse.ArgumentParser) -> None:
    fit.add_argument(
        "file", metavar="FILE", type=Path, help="CSV, TSV or .xlsx with a header, or a Parquet file or folder"
    )
    fit.add_argument("formula", metavar="FORMULA", help='such as "y ~ x"; see below')

    _add_fit_noise(fit)
    _add_fit_model(fit)
    _add_fit_output(fit)
    _add_reading(fit)


def _add_fit_noise(fit: argparse.ArgumentParser) -> None:
    noise = fit.add_argument_group("noise", "State each row's error with one column, or use --learn scale, or both.")
    _add_stated_noise(noise)
    noise.add_argument(
        "--learn",
        choices=("scale", "extra-sd", "relative-sd"),
        action="append",
        default=[],
        help="learn a factor on the stated errors (with none stated, the noise sd itself), scatter that they "
        "leave out, or scatter in proportion to the curve; repeat it for several",
    )
    noise.add_argument("--group", metavar="COL", help="learn those values for each label in this column")
    meaning = "errors in an input: its column of sds, or one number"
    noise.add_argument("--input-sd", metavar="X=COL", type=_input_sd, action="append", default=[], help=meaning)
    meaning = "the correlation of the errors in that input and in the response: a column, or one number"
    noise.add_argument("--error-corr", metavar="X=COL", type=_error_corr, action="append", default=[], help=meaning)
    noise.add_argument("--limits", action="store_true", help="read a response such as <0.5 or >200 as a limit")
    noise.add_argument("--limit-column", metavar="COL", help="a column that holds < or > for each limit")


def _add_fit_model(fit: argparse.ArgumentParser) -> None:
    add = fit.add_argument_group("model").add_argument
    add(
        "--prior-precision",
        metavar="B",
        type=_precision,
        help="a zero-mean prior with variance 1/B on every coefficient but the intercept (default: flat)",
    )
    add(
        "--range",
        metavar="NAME=LO:HI",
        type=_range,
        action="append",
        default=[],
        help="a parameter of an equation: log-uniform if both ends are positive, and otherwise uniform",
    )
    meaning = "a separate fit for each label in this column, written as CSV; repeat it for several columns"
    add("--by", metavar="COL", action="append", default=[], help=meaning)
    add("--reml", action="store_true", help="the classical estimates and standard errors, as from lm or metafor")
    add("--drop-missing", action="store_true", help="leave out rows with an empty cell in a column that is used")


def _add_fit_output(fit: argparse.ArgumentParser) -> None:
    add = fit.add_argument_group("output").add_argument
    add("--derive", metavar="EXPR", action="append", default=[], help="a further row, such as '-Intercept / x'")
    add("--check", action="store_true", help="compare the result with PyMC's draws")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", metavar="PNG", type=Path, help="draw the data, each level's curve and the residuals into this file")
    add("--save", metavar="NC", type=Path, help="save the fit, for 'bayes-wreg predict' or bw.load")


def _add_model_and_file(command: argparse.ArgumentParser, contents: str) -> None:
    command.add_argument("model", metavar="MODEL", type=Path, help="a file from 'bayes-wreg fit --save' or post.save")
    command.add_argument("file", metavar="FILE", type=Path, help=f"a table with {contents}, read as in 'fit'")


def _add_predict(predict: argparse.ArgumentParser) -> None:
    _add_model_and_file(predict, "the model's inputs")
    predict.add_argument("--no-effects", dest="effects", action="store_false", help="the population's curve")
    predict.add_argument("--new-levels", action="store_true", help="give unseen labels of (1 | g) effects of their own")
    _add_reading(predict)


def _add_invert(invert: argparse.ArgumentParser) -> None:
    _add_model_and_file(invert, "the readings")
    invert.add_argument("--bounds", metavar="LO:HI", type=_bounds, required=True, help="the range that it lies in")
    invert.add_argument(
        "--x", metavar="NAME", help="the input sought (default: the only one, or the one that FILE lacks)"
    )

    noise = invert.add_argument_group("noise", "The readings' errors, if the fit had stated ones.")
    _add_stated_noise(noise)
    noise.add_argument("--group", metavar="COL", help="the column of labels, if the fit had --group")
    _add_reading(invert)


def parser() -> argparse.ArgumentParser:
    """The parser of the whole command line."""
    main = _Parser(prog="bayes-wreg", description="Bayesian regression on measurements of unequal quality.")
    commands = main.add_subparsers(dest="command", required=True, metavar="{demo,fit,predict,invert}")

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=epilog)

    command("demo", "fit two examples, check them against PyMC, and draw their figures").add_argument(
        "--out", metavar="DIR", type=Path, default=Path("bayes-wreg-demo"), help="where to write (default: %(default)s)"
    )
    _add_fit(command("fit", "fit a formula to a table, and print each coefficient with its interval", _FIT_EPILOG))
    _add_predict(command("predict", "evaluate a saved fit at the rows of a table", _PREDICT_EPILOG))
    _add_invert(command("invert", "find the input behind each reading, from a saved fit", _INVERT_EPILOG))
    return main
