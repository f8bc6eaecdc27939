"""The exact posterior given the hyperparameters: one solver per structure, and `plan`, which chooses."""
