"""The checks of Richards & Rabbat (2021)."""
