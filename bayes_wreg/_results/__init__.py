"""The answers that a fit gives: `Distribution`, and a file for each question that is asked of it.

- `fit` holds the posterior as weighted Gaussian components. Everything else here reads it.
- `distribution` is the public class. Its kinds are in `predictive`, `hyper`, `joint`, `mapped`, `draws` and `invert`,
  and their quantiles come from `marginals`.
- `loo` chooses among the ways to leave a row out, which are in the files `loo_*`. `compare` ranks fits by it.
- `model_checks` and `goodness` give the warnings of a new fit. `check` compares a fit with PyMC's draws.
- `export` makes draws for ArviZ, and `report` the printed summary.
"""
