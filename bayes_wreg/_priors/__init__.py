"""Priors: their families, the hyperparameters that they govern, and the Gaussian prior of the coefficients."""
