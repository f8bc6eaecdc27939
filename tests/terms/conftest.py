import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def table():
    """Unbalanced and shuffled: `b` is nested in `a`, and `c` is crossed with both."""
    rng, n = np.random.default_rng(5), 48
    rows = pd.DataFrame({"a": rng.choice(list("pqrst"), n), "b": rng.integers(3, size=n), "c": rng.integers(4, size=n)})
    rows["x"], rows["z"], rows["sd"] = rng.normal(3, 1, n), rng.normal(size=n), rng.uniform(0.3, 0.9, n)
    rows["crew"] = rng.choice(["day", "night"], n)
    a = pd.factorize(rows["a"], sort=True)[0]
    effects = rng.normal(size=5)[a] + 0.6 * rng.normal(size=5)[a] * rows["z"] + rng.normal(size=4)[rows["c"]]
    return rows.assign(y=1 + rows["x"] + effects + 1.2 * rows["sd"] * rng.normal(size=n))
