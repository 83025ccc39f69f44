"""Both sides of every inequality of the two papers, on seeded random cases."""
