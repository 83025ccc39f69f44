"""Reading and encoding users' tables."""
