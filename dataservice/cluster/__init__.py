"""Starts and finds the processes of a cluster."""
