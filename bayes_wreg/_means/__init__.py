"""The mean: the table [X y] at any values of its parameters."""
