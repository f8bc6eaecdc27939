"""An assertion for users' own test suites."""

from __future__ import annotations

from typing import Any

from bayes_wreg._posterior import Posterior

__all__ = ["assert_matches_samples"]


def assert_matches_samples(post: Posterior, trace: Any = None) -> None:
    """Raise `AssertionError`, with the table, unless `post.check` passes. Inconclusive is not a pass.

    Without `trace`, PyMC is run with a fixed seed, so that a test gives the same result each time.
    """
    __tracebackhide__ = True
    result = post.check(trace=trace, rng=0)
    if result.status != "pass":
        raise AssertionError(repr(result))
