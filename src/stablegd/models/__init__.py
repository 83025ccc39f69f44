"""Activations, losses and networks, with their smoothness constants."""
