"""Solvers: each applies a structure to many points of the hyperparameters. `plan` chooses one."""
