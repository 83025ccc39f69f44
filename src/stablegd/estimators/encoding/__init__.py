"""From the table that an estimator is given to the numbers that it learns from."""
