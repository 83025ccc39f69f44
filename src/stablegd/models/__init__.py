"""Activations, losses and networks, with their smoothness constants and the compiled kernel."""
