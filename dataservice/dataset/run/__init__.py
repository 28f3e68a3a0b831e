"""Runs a plan in one thread: inline, in a client, or under observation."""
