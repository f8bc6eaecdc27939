"""An assertion for users' own test suites."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from bayes_wreg._posterior import Posterior

if TYPE_CHECKING:
    import xarray as xr

__all__ = ["assert_matches_samples"]


def assert_matches_samples(post: Posterior[Any], trace: xr.DataTree | None = None) -> None:
    """Assert that `post.check` passes. Inconclusive is not a pass.

    Parameters
    ----------
    post
        The fit.
    trace
        The result of ``pm.sample`` on the same model. Without it, PyMC is run with a fixed seed, so that a test gives
        the same result each time.

    Raises
    ------
    AssertionError
        With the check's table and reasons.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line, and not this function.
    result = post.check(trace=trace, rng=0)
    if result.status != "pass":
        raise AssertionError(repr(result))
