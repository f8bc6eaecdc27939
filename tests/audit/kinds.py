"""The kinds of model, and the problem that each seed stands for."""

from itertools import combinations

from tests.audit import noise_problems, part_problems
from tests.audit.part_problems import EQUATION, ERRORS_IN_X, GROUPS, KERNEL, PARTS

REFUSED_PAIRS = [{ERRORS_IN_X, other} for other in (GROUPS, KERNEL, EQUATION)]
SINGLES = [(part,) for part in PARTS]
PAIRS = [pair for pair in combinations(PARTS, 2) if set(pair) not in REFUSED_PAIRS]

CYCLE = 200
"""The kinds repeat after this many seeds, so 2,000 seeds in a row hold each part and each pair at least 30 times."""
PARTS_BY_PLACE = [*SINGLES, *PAIRS] * 3 + [(EQUATION,)] * 11
"""The start of each cycle. Equations vary most and are quick alone, so they have further places. The rest of the cycle
is noise problems, which cost least."""

NOISE_TITLES = {
    "independent": "independent noise",
    "correlated": "correlated noise",
    "kernel": "kernel, one learned value",
    "student": "Student-t, one learned value",
}
KINDS = [*NOISE_TITLES.values(), *(" + ".join(parts) for parts in SINGLES + PAIRS)]


def problem_of(seed):
    """The name of its kind, and the problem."""
    place = seed % CYCLE
    if place < len(PARTS_BY_PLACE):
        parts = PARTS_BY_PLACE[place]
        return " + ".join(parts), part_problems.generate(parts, seed)

    case = noise_problems.generate(seed)
    return NOISE_TITLES[case.kind], case
