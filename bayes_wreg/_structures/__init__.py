"""The structure of the covariance C of the rows given the mean: the noise, plus any random terms."""
