"""Arrays, tables and formulas, checked once and turned into one `Observations` record."""
