"""Linear algebra: covariances, blocked Gram products, compensated arithmetic, and factors. No statistics."""
