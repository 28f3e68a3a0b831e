"""The host cache, and the planner that fills it ahead of the reads."""
