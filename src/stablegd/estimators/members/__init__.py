"""The members of the blend: networks, kernels and trees, behind one interface."""
