"""The parts of a model: priors, hyperparameters, terms and likelihoods, and `bind`, which lays them over data."""
