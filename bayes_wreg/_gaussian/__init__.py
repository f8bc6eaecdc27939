"""The linear Gaussian model, solved: at many points in plain float64, and at one point to full precision."""
