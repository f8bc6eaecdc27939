"""The audit: small, awkward, seeded problems, whose default fits are compared with oracles.

| job | for the parts and their pairs | for noise, with one or two learned values |
|---|---|---|
| the problems | `regression`, `equations`, `part_problems` | `noise_problems` |
| the oracles | `unknowns`, `density`, `grid`, `importance`, `reference` | `noise_grid` |
| the comparison | `part_comparison` | `noise_comparison` |

`kinds` gives each seed its problem, `examination` fits and judges it, and `expected` lists what the tests expect.
`sinusoids` is a check of its own. The oracles share no code with the package.
"""

from tests.audit.expected import assert_agrees_with_grid
from tests.audit.noise_grid import posterior
from tests.audit.noise_problems import Case, generate

__all__ = ["Case", "assert_agrees_with_grid", "generate", "posterior"]
