"""A problem that may have any of the six parts, and how the package is asked to fit it."""

from dataclasses import dataclass, field

import numpy as np

import bayes_wreg as bw
from tests.audit.equations import Mean

CORRELATION = "group_corr.g[Intercept, z]"
SCATTER = "input_scatter.x"
PREDICTIONS = 2


@dataclass
class Regression:
    """y = the mean + the groups' effects + a kernel's curve + noise. Names are those of the package's summary."""

    inputs: dict
    """x; x as the standardised z; and the labels g and h. Each holds the fitted rows, and then the `PREDICTIONS`."""
    mean: Mean
    y: np.ndarray = None
    stated_sd: np.ndarray | None = None
    settings: dict = field(default_factory=dict)
    """A number or a prior for each value of the noise, the groups, the kernel and the equation."""
    prior_sd: dict = field(default_factory=dict)
    """By coefficient. The others are flat."""
    group_terms: str = ""
    kernel: str | None = None
    input_sd: np.ndarray | None = None
    side: np.ndarray | None = None
    """−1 where the measurement is only known to lie below y, 1 where above, and 0 where y is the measurement."""

    @property
    def x(self):
        return self.inputs["x"][:-PREDICTIONS]

    @property
    def new_rows(self):
        return {name: column[-PREDICTIONS:] for name, column in self.inputs.items()}

    def model(self):
        settings = self.settings
        noise = bw.Noise(**{name: settings[name] for name in ("scale", "extra_sd", "dof") if name in settings})
        options = {"noise": noise}

        if self.prior_sd:
            options["prior_sd"] = self.prior_sd
        if self.mean.parameters:
            options["parameters"] = {name: settings[name] for name in self.mean.parameters}
        if self.kernel:
            arguments = {name.partition(".")[2]: settings[name] for name in settings if name.startswith("kernel.")}
            options["kernel"] = getattr(bw.kernels, self.kernel)(**arguments, columns="x")
        for name in settings:
            if name.startswith("group_sd."):
                options.setdefault("group_sd", {}).setdefault(grouping_of(name), []).append(settings[name])
        if CORRELATION in settings:
            options["group_corr"] = settings[CORRELATION]
        return bw.Model(self.mean.formula + self.group_terms, **options)

    def fit(self, seed, **options):
        table = {name: column[:-PREDICTIONS] for name, column in self.inputs.items()} | {"y": self.y}
        if self.input_sd is not None:
            options["input_sd"] = {"x": self.input_sd}
        for argument, side in (("below", -1), ("above", 1)):
            if np.any(self.side == side):
                options[argument] = self.side == side
        return self.model().fit(table, noise_sd=self.stated_sd, rng=seed, **options)

    def settings_in(self, fitted_model):
        """`settings`, with each `Auto()` replaced by the prior that a fit says it stood for."""
        return {
            name: prior_in(fitted_model, name) if isinstance(setting, bw.Auto) else setting
            for name, setting in self.settings.items()
        }


def grouping_of(name):
    """The g of "group_sd.g[z]"."""
    return name.partition(".")[2].partition("[")[0]


def column_of(name):
    """The z of "group_sd.g[z]"."""
    return name.partition("[")[2].removesuffix("]")


def prior_in(model, name):
    if name.startswith("group_sd."):
        return model.group_sd[grouping_of(name)][["Intercept", "z"].index(column_of(name))]
    if name.startswith("kernel."):
        return getattr(model.kernel, name.partition(".")[2])
    return getattr(model.noise, name)
