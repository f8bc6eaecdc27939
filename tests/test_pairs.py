"""Features in combination give the posteriors of long runs of PyMC models that were written by hand."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_wreg as bw

NAMES = [
    "groups+equation",
    "groups+equation+flat",
    "groups+kernel",
    "kernel+equation",
    "equation+limits",
    "equation+student",
    "groups+limits",
    "groups+student",
    "kernel+limits",
    "kernel+student",
    "limits+student",
    "xerrors+limits",
    "xerrors+student",
    "groups+equation+student",
    "groups+kernel+limits",
    "groups+serial+limits",
    "equation+pooledcoef",
    "equation+pooledparameter",
    "relative",
    "equation+relative",
    "equation+xerrors",
    "xerrors+correlated",
]
MOST_MEAN_ERROR = 0.2
"""In posterior sds. The references' own means are good to about 0.02."""
MOST_SD_ERROR = 0.2
"""As a share of the sd."""


def argument(entry):
    """A list is a class's name and then its arguments, of which a last mapping holds those that go by name."""
    if isinstance(entry, dict):
        return {name: argument(value) for name, value in entry.items()}
    if not isinstance(entry, list):
        return entry
    name, *arguments = map(argument, entry)
    keywords = arguments.pop() if arguments and isinstance(arguments[-1], dict) else {}
    return getattr(bw if hasattr(bw, name) else bw.kernels, name)(*arguments, **keywords)


def assert_agrees(post, reference, table):
    rows = post.summary().index
    for name, expected in reference["posterior"].items():
        if name == "curve":
            actual = post.predict(table.iloc[reference["rows"]])
        else:
            actual = post[next(row for row in rows if row.startswith(f"{name}[")) if name not in rows else name]
        error_in_sds = (actual.mean - np.array(expected["mean"])) / expected["sd"]
        assert np.abs(error_in_sds).max() < MOST_MEAN_ERROR, name
        assert_allclose(actual.sd, expected["sd"], rtol=MOST_SD_ERROR, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_fit_agrees_with_its_reference_before_and_after_a_save(shared, tmp_path, name):
    reference = json.loads((shared / "pairs" / f"{name}.json").read_text())
    table = pd.DataFrame(reference["table"])
    post = bw.Model(**argument(reference["model"])).fit(table, **reference["fit"], rng=1)
    assert_agrees(post, reference, table)

    post.save(tmp_path / "fit.nc")
    assert_agrees(bw.load(tmp_path / "fit.nc"), reference, table)
