"""Find the rows that belong together, and the order in time, by held-out error."""
