"""The experiment behind `stablegd analyse`: two runs, baselines and bounds on one table."""
