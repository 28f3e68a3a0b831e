"""Datasets, their steps, the plan of stages and the inline run. Knows nothing of the service."""

# Importing these defines every kind of step, and an outline may name any of them.
from dataservice.dataset import sampled, turns  # noqa: F401
from dataservice.dataset.dataset import Dataset

__all__ = ["Dataset"]
