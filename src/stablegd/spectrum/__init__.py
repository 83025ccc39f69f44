"""The Hessian's extreme eigenvalues, and tangent kernels."""
