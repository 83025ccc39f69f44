"""The papers' results as functions of constants, and their hypotheses on a run."""
