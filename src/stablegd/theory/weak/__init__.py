"""Richards & Rabbat (2021): any smooth loss whose negative curvature is limited."""

PAPER = "Richards & Rabbat 2021"
