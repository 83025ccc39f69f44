"""Who advances a round: NumPy, which is the reference, the Numba kernel, or PyTorch."""
