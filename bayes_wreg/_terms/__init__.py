"""Further Gaussian summands of the mean: random effects, and a Gaussian process."""
