"""Inference as `fit` asks for it: the options checked, and PyMC's NUTS handed in."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from bayes_wreg._common import Array, Seed, choice, count, generator
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._inference.ladder import NutsDraws, Run, learn
from bayes_wreg._inference.learned import Learned
from bayes_wreg._problem.query import COEFFICIENTS
from bayes_wreg._solvers.solver import Solver


@dataclass(frozen=True)
class Options:
    """The arguments of `fit` that are not data."""

    form: str
    method: str
    rng: Seed
    draws: int
    chains: int
    progress: bool | None

    def __post_init__(self) -> None:
        if self.progress not in (None, True, False):
            raise InputError(Argument("progress"), f" must be True, False or None, not {self.progress!r}.")
        choice(self.method, "method", ("auto", "nuts", "optimize", "reml"))
        object.__setattr__(self, "rng", generator(self.rng))
        object.__setattr__(self, "draws", count(self.draws, "draws"))
        object.__setattr__(self, "chains", count(self.chains, "chains"))

    @property
    def is_optimised(self) -> bool:
        """Whether the hyperparameters are plugged in. REML differs from "optimize" only in its priors."""
        return self.method in ("optimize", "reml")


def chain_start(solver: Solver, mode: Array | None) -> dict[str, Array]:
    """Where NUTS begins, by a trace's names. From a random start it would not find an equation's mode.

    Nor could it cross a mean of zero, where relative noise vanishes.
    """
    problem = solver.problem
    if mode is None or (problem.mean.has_fixed_columns and not problem.likelihood.follows_mean):
        return {}
    values = problem.split(mode)
    w = solver.solve(mode).mean(COEFFICIENTS)
    start = {problem.w_name: w[: problem.data.design.n_shown]}
    for pool in problem.pools.values():
        effects = w[pool.slot.entries] if pool.is_coefficient else values[pool.slot.key]
        start[pool.raw_name] = effects / pool.sd(values)
    return start | {parameter.trace_name: values[parameter.name] for parameter in problem.parameters}


def _nuts(solver: Solver, run: Run) -> NutsDraws:
    from bayes_wreg.pymc._explicit import joint_model
    from bayes_wreg.pymc._marginal import marginal_model
    from bayes_wreg.pymc._sampling import sample

    problem = solver.problem
    start = chain_start(solver, run.mode)
    has_groups = bool(problem.effects)
    # With its effects integrated out, a model with groups would be N×N in PyMC.
    is_marginal = problem.is_gaussian and problem.mean.has_fixed_columns and not has_groups
    model = marginal_model(problem) if is_marginal else joint_model(problem)
    trace = sample(
        model,
        draws=run.draws,
        chains=run.chains,
        rng=run.rng,
        progress=bool(run.progress),
        curved=has_groups,
        start=start,
    )

    posterior = trace["posterior"]
    total = run.draws * run.chains
    values = {parameter.name: posterior[parameter.trace_name].values for parameter in problem.parameters}
    drawn = {str(name): variable.values.reshape(total, -1) for name, variable in posterior.data_vars.items()}
    return NutsDraws(problem.join(values, (total,)), drawn, int(trace["sample_stats"]["diverging"].values.sum()))


def infer(solver: Solver, options: Options) -> Learned:
    nuts = partial(_nuts, solver) if isinstance(solver.problem.data, Observations) else None
    run = Run(options.draws, options.chains, generator(options.rng), options.progress, nuts)
    return learn(solver, "optimize" if options.is_optimised else options.method, run)
