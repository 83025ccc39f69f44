"""What `stablegd fit` measures and reports about a fitted estimator."""
