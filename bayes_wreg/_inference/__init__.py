"""Optimising, integrating or sampling the marginal density of the hyperparameters."""
