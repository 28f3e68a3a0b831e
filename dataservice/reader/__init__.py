"""Reads a stage from the workers that compute it: in order for a client, by position for an executor."""
