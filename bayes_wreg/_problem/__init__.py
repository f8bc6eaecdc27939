"""A model's arguments, laid out over its data as a mean, terms and a likelihood."""
