"""The structures that the rows' covariance can have, each of which reduces [X y] to a triangle at its own cost."""
