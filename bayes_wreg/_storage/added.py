"""The keys that later formats added. To add one, write it where its record is stored, and list it here."""

from __future__ import annotations

from typing import Any

from bayes_wreg._data.formula.parse import with_bars_as_logic

_WHERE_ABSENT: dict[tuple[str, ...], Any] = {
    ("model", "group_sd"): None,
    ("model", "group_corr"): None,
    ("model", "parameters"): None,
    ("rows", "noise", "sparse"): False,
    ("summaries", "noise", "sparse"): False,
    ("rows", "noise", "noisy_inputs"): None,
    ("summaries", "noise", "noisy_inputs"): None,
    ("learned", "population_mean"): None,
    # Format 3.
    ("learned", "coefficient_order"): {"type": "float", "text": "inf"},
    ("learned", "outskirts"): None,
    ("learned", "outskirt_masses"): None,
    ("learned", "weighted_sds"): None,
    ("learned", "fineness"): 0,
    ("design", "kernel_levels"): [],
    ("fingerprint",): [],
    ("auto_arguments",): {},
    ("learned", "multipliers"): None,
    ("learned", "shifts"): None,
    ("warnings",): [],
    ("failures",): [],
}
"""Each key's path in the description, and the stored value that a file without it stands for."""


def completed(description: dict[str, Any]) -> dict[str, Any]:
    """An earlier file's description, filled in as this release would have written it."""
    for (*path, key), value in _WHERE_ABSENT.items():
        record = description
        for step in path:
            record = record.get(step, {})
        record.setdefault(key, value)

    # In the equation of a file that lists no groupings, (a | b) is a logical or and not a group term.
    formula = description["model"].get("formula")
    if isinstance(formula, str) and "groupings" not in description["design"]:
        description["model"]["formula"] = with_bars_as_logic(formula)

    # With groups, format 2 kept each draw's multipliers under the key of the triangles, and had no frame.
    learned = description["learned"]
    if learned["frame"] is None and learned["factors"] is not None:
        learned["multipliers"] = learned["factors"]
        learned["factors"] = None
    return description
