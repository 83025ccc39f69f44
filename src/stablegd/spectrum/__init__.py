"""Extreme eigenvalues of the Hessian, from products alone."""
