"""`analyse`: two runs, baselines and the papers' bounds on one table."""
