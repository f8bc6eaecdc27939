"""The summary table of a posterior, and its display as text and in notebooks."""

from __future__ import annotations

import contextlib
import textwrap
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_wreg._common import probability
from bayes_wreg._errors import InputError
from bayes_wreg._results.goodness import noise_is_learned

if TYPE_CHECKING:
    from bayes_wreg._posterior import Posterior

_METHODS = {
    "fixed": "exact",
    "optimize": "learned values optimised and plugged in",
    "quadrature": "learned values integrated by quadrature",
    "sampler": "learned values sampled",
    "nuts": "sampled by NUTS",
    "gibbs": "Student-t noise, sampled",
}
_MOST_ROWS = 60


def summary(post: Posterior, prob: float) -> Any:
    import pandas as pd

    probability(prob)
    parts = ([post.coef] if post.coef_names else []) + list(post.hyper.values())
    rows = [np.column_stack([part.mean.ravel(), part.sd.ravel(), part.interval(prob).reshape(-1, 2)]) for part in parts]
    index = post.coef_names + post._problem.spec.entry_names
    table = pd.DataFrame(np.vstack([np.empty((0, 4)), *rows]), index=index, columns=["mean", "sd", "lower", "upper"])
    table.attrs.update(n_rows=post.n_rows, n_dropped=post._problem.data.n_missing)
    return table


def heading(post: Posterior) -> str:
    data = post._problem.data
    left_out = [
        f"{count:,} {why}"
        for count, why in (
            (data.n_missing, "dropped for missing values"),
            (data.n_given - data.n_rows - data.n_missing, "with zero precision"),
        )
        if count
    ]
    rows = f"{data.n_rows:,} {'row' if data.n_rows == 1 else 'rows'}" + (
        f" ({', '.join(left_out)})" if left_out else ""
    )
    subject = post.model.formula or data.design.response_name
    kernel = "" if post.model.kernel is None else f" with kernel {post.model.kernel!r}"
    return f"Posterior of {subject}{kernel}: {rows}, {post.form} form, {_METHODS[post._learned.method]}"


def _flag(post: Posterior) -> str | None:
    if post._problem.spec.noise.dof is None and not noise_is_learned(post._mixture):
        with contextlib.suppress(InputError):  # A large X has changed, which the coefficients do not depend on.
            return post.goodness_of_fit()._flag()
    return None


def formatted(table: Any) -> Any:
    """A summary as text, each row with the digits that its sd warrants."""

    def row(values: Any) -> Any:
        mean, sd = values.iloc[0], values.iloc[1]
        digits = int(np.clip(np.log10(abs(mean) / sd) + 4, 4, 16)) if sd > 0 and 0 < abs(mean) < np.inf else 6
        return values.map(lambda value: f"{value:.{digits}g}").where(values.index != "sd", f"{sd:.4g}")

    if len(table) <= _MOST_ROWS:
        return table.apply(row, axis=1)
    shown = table.iloc[np.r_[: _MOST_ROWS // 2 + 1, -_MOST_ROWS // 2 : 0]].apply(row, axis=1)
    shown.iloc[_MOST_ROWS // 2] = "…"
    shown.index = [
        *shown.index[: _MOST_ROWS // 2],
        f"({len(table) - _MOST_ROWS:,} more)",
        *shown.index[-_MOST_ROWS // 2 :],
    ]
    return shown


def _shown(post: Posterior) -> Any:
    return formatted(post.summary()).rename(columns={"lower": "lower 95%", "upper": "upper 95%"})


def text(post: Posterior) -> str:
    table, flag = _shown(post), _flag(post)
    return "\n".join([heading(post), *([table.to_string()] if len(table) else []), *textwrap.wrap(flag or "", 110)])


def html(post: Posterior) -> str:
    table, flag = _shown(post), _flag(post)
    body = (table.to_html() if len(table) else "") + (f"<p>{escape(flag)}</p>" if flag else "")
    # The classes keep MathJax from reading dollar signs in users' names as formulas.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(heading(post))}</b></p>{body}</div>'
