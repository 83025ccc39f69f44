"""Figures, the HTML page and the files written beside it."""
