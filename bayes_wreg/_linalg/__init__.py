"""The linear algebra under the models. It knows of matrices, and nothing of priors or data.

| files | hold |
|---|---|
| `covariance`, `precision`, `blocks` | the noise's covariance, and its factored inverse: diagonal, dense or in blocks |
| `gram`, `summary` | weighted Gram matrices, and summaries of rows that can be added |
| `compensated`, `factor`, `ridge` | arithmetic to 30 digits, and factors that stay accurate when ill conditioned |
| `stacked`, `orthogonal`, `rotations` | many small factors at once, by Cholesky, Gram–Schmidt and Givens |
| `state_space`, `kalman`, `interpolation` | a Gaussian process on one input in O(N); its loops are in `kalman_loops` |
| `level_pattern`, `levels` | the sparse Cholesky factor for random effects; its loops are in `level_loops` |
| `jit` | the decorator that compiles those loops |
"""
