"""What `stablegd fit` measures about a fitted estimator."""
