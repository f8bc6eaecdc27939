"""Formulas such as `y ~ x + (1 | g)` and equations such as `y = a * exp(-t / tau)`, from their text to their columns.

A formula may come from a saved file, so its text is never run. `translate` turns the arithmetic in it into plain
records and refuses whatever is not documented, `evaluate` computes those records, and formulaic sees only stand-in
names.

Arithmetic, which `derive` and stated errors use too:

    expression       the records: a column, a constant, a call
    functions        the table of operators and functions, with their derivatives and inverses
    translate        from text to an expression
    evaluate         an expression's values and derivatives
    linearity        whether an expression is linear in some names, and the factor on each
    symmetry         which parameters of an equation can be exchanged

From text to terms, without any data:

    parse            the `Formula` that a text states
    term_algebra     what `a*b`, `a/b` and `(a + b)**2` expand to
    group_terms      finding `(x | g)` in a formula or an equation
    terms            finding a term by name, and which of its factors leave out a baseline

From terms and a table to columns:

    table_reader     reading the columns that a formula needs, as numbers or as labels
    first_fit        learning a formula's design from its first table, and checking that it was meant
    equation_fit     the same for an equation: which names are columns, coefficients and parameters
    design           a formula's design matrix and groupings at any rows
    equation         an equation's columns at any rows and any values of its parameters
    inputs           some rows, with the training state under which they are read
    factors          the columns of one factor, which rest on `categories` and `transforms`
    smooths          the knots and columns of `s(x)`
    rounding         whether a factor is only rounding error
    imperfect        what errors in x, and limits, ask of a formula
    formulaic_calls  all that is taken from formulaic
"""
