"""The held-out core: which rows each fold leaves out, and what its predictions for them show."""
