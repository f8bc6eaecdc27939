"""Arrays, tables and formulas, checked once and turned into one `Observations` record.

The user's data are first wrapped as a `Source`, which knows which rows are incomplete. `observe` reads the other
arguments beside it, drops or refuses rows, and has the source build a `Design`: the map from inputs to the design
matrix, with whatever it learned from the rows. New rows go through that same design.

    records        `Observations`, `StatedNoise`, and what a `Source` and a `Design` must offer
    observe        from the arguments of a fit or a prediction to `Observations`
    concatenate    two sets of rows as one, for an update
    summaries      rows reduced to their Gram matrices, for data in pieces

    arrays         the source and design of a model on X and y; `row_by_row` checks a user's basis
    formula/       the source and design of a formula or an equation
    tables         the columns of any library's table, as numbers or as labels
    labels         which labels are the same, and which are too alike
    groupings      the levels and columns of random effects
    response       undoing a transform such as log(y)

    noise          the noise arguments, with `noise_groups`, `noise_matrix` and `stated_errors`
    imperfect      errors in x, and limits
    matrices       checks of symmetric matrices
"""
