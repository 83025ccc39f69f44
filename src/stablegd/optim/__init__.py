"""How weights move: the Algorithm, and the optimisers that work on arrays."""
