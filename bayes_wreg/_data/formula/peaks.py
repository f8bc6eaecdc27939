"""Peaks of unit area, with their derivatives by each argument. A width that is not positive gives NaN."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import voigt_profile, wofz

_LEAST_SD = 1e-4
"""As a share of the Lorentzian's width. Below it, a Voigt peak's derivatives would cancel to nothing."""


def gaussian(x: Any, centre: Any, sd: Any) -> Any:
    """The normal density."""
    inverse_sd = 1 / np.where(sd > 0, sd, np.nan)
    return np.exp(-0.5 * ((x - centre) * inverse_sd) ** 2) * (inverse_sd / np.sqrt(2 * np.pi))


def lorentzian(x: Any, centre: Any, hwhm: Any) -> Any:
    """The Cauchy density, whose half width at half maximum is `hwhm`."""
    return np.where(hwhm > 0, hwhm / np.pi, np.nan) / ((x - centre) ** 2 + hwhm**2)


def voigt(x: Any, centre: Any, sd: Any, hwhm: Any) -> Any:
    """The convolution of the two. Either width may be zero."""
    return voigt_profile(x - centre, sd, hwhm) * np.where((sd >= 0) & (hwhm >= 0) & (sd + hwhm > 0), 1.0, np.nan)


def _voigt_slopes(x: Any, centre: Any, sd: Any, hwhm: Any) -> tuple[Any, Any, Any]:
    """By x, sd and hwhm. The peak is Re w(z) / (sd √2π), for Faddeeva's function w, with w′ = 2i/√π − 2zw."""
    sd = np.maximum(sd, _LEAST_SD * hwhm)
    z = (x - centre + 1j * hwhm) / (np.sqrt(2) * sd)
    w = wofz(z)
    slope = 2j / np.sqrt(np.pi) - 2 * z * w
    factor = 1 / (2 * np.sqrt(np.pi) * sd**2)
    return factor * slope.real, -np.sqrt(2) * factor * (w + z * slope).real, -factor * slope.imag


GAUSSIAN_SLOPES = (
    lambda f, x, centre, sd: f * (centre - x) / sd**2,
    lambda f, x, centre, sd: f * (x - centre) / sd**2,
    lambda f, x, centre, sd: f * (((x - centre) / sd) ** 2 - 1) / sd,
)
LORENTZIAN_SLOPES = (
    lambda f, x, centre, hwhm: 2 * np.pi * f**2 * (centre - x) / hwhm,
    lambda f, x, centre, hwhm: 2 * np.pi * f**2 * (x - centre) / hwhm,
    lambda f, x, centre, hwhm: f / hwhm - 2 * np.pi * f**2,
)
VOIGT_SLOPES = (
    lambda f, *arguments: _voigt_slopes(*arguments)[0],
    lambda f, *arguments: -_voigt_slopes(*arguments)[0],
    lambda f, *arguments: _voigt_slopes(*arguments)[1],
    lambda f, *arguments: _voigt_slopes(*arguments)[2],
)
