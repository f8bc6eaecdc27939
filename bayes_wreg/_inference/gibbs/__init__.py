"""The Gibbs sampler, for any model whose rows have unknowns of their own.

sampler        the sweep, the warm-up, and what is kept
moves          the steps of a sweep
behind_limits  the steps that only limits call for
mode_jump      the step between the modes that groups or a kernel make beside outliers
input_jump     the step that only errors in x call for
joint          the density of the hyperparameters and w, where those fix the curve
unreached      mass that the draws do not reach
"""
