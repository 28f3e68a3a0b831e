"""Cuts a pipeline into stages and splits, and tells one pipeline from another."""
