"""Running seeded simulations on all cores, and recording what each fit says."""

import re
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass

from joblib import Parallel, delayed, parallel_config

import bayes_wreg as bw

REFUSALS = (bw.InputError, bw.FitError)


@dataclass(frozen=True)
class Outcome:
    result: object
    """None if the fit was refused."""
    refusal: str | None
    warnings: list[str]
    seconds: float


def attempt(simulation, seed):
    result = None
    refusal = None
    start = time.process_time()
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", bw.FitWarning)
        try:
            result = simulation(seed)
        except REFUSALS as error:
            refusal = str(error)
        except Exception as error:
            # One crash must not lose the hundreds of other runs. It counts against the package, as a refusal.
            refusal = f"CRASH: {error!r}"

    messages = [str(record.message) for record in records if issubclass(record.category, UserWarning | RuntimeWarning)]
    return Outcome(result, refusal, messages, time.process_time() - start)


def run_all(simulation, count):
    """The `Outcome` of `simulation(seed)` for each seed below `count`, with a process of one thread on each core."""
    with parallel_config(backend="loky", inner_max_num_threads=1):
        return Parallel(n_jobs=-1)(delayed(attempt)(simulation, seed) for seed in range(count))


def print_commonest(title, messages_by_seed, most=3):
    """Messages that differ only in their numbers count as one. The seeds let you run them again."""
    seeds = defaultdict(list)
    examples = {}
    for seed, messages in enumerate(messages_by_seed):
        for pattern, message in {re.sub(r"-?\d[\d.,e+-]*", "#", text)[:80]: text for text in messages}.items():
            seeds[pattern].append(seed)
            examples.setdefault(pattern, message)

    for pattern in sorted(seeds, key=lambda pattern: -len(seeds[pattern]))[:most]:
        print(f"- {title}, {len(seeds[pattern])} times (seeds {seeds[pattern][:5]}): {examples[pattern]}")


def print_messages(name, outcomes):
    print_commonest(f"{name} refused", [[outcome.refusal] if outcome.refusal else [] for outcome in outcomes])
    print_commonest(f"{name} warned", [outcome.warnings for outcome in outcomes])
