"""The Gibbs sampler, for any model whose rows have unknowns of their own.

sampler      the sweep, the warm-up, and what is kept
moves        the steps of a sweep
joint        the density of the hyperparameters and w, where those fix the curve
unreached    mass that the draws do not reach
"""
