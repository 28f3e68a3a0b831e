"""The readers of files: one module for each format, over paths, compression and the index cache."""
