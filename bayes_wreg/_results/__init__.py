"""`Distribution`, and one file for each question that is asked of a fit."""
