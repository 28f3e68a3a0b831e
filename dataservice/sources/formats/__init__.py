"""The readers of arrays, tokens, whole files and the stores of other libraries."""
