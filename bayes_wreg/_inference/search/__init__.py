"""Finding the modes of the hyperparameters."""
