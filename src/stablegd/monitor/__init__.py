"""The monitor for a user's own PyTorch training loop."""
