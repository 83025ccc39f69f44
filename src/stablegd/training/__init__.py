"""Step rules, neighbours, the engine and its result."""
