"""The closed form as a building block for any PyMC model."""

import bayes_wreg.pymc._import_quietly  # noqa: F401 - It must come before any import of PyMC.
from bayes_wreg.pymc._recover import recover_coef
from bayes_wreg.pymc._regression import MarginalRegression
from bayes_wreg.pymc._unmarginalize import unmarginalize

__all__ = ["MarginalRegression", "recover_coef", "unmarginalize"]
