"""The Cython kernels. Their sources are in _native/ at the root of the repository."""
