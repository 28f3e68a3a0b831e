"""Snapshots: the steps that store what the steps before them give, and the files that they keep."""
