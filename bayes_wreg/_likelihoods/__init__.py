"""The noise of each row: its size, its family, and what limits and errors in x do to it."""
