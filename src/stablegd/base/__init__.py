"""Errors, input checks and resource limits that every layer shares."""
