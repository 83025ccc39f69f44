"""Measurements taken along a finished run."""
