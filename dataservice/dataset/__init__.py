"""Datasets, their steps, the plan of stages and the inline run. Knows nothing of the service."""

# Importing these defines every kind of step, and an outline may name any of them.
from dataservice.dataset.dataset import Dataset
from dataservice.dataset.run import rank_slice  # noqa: F401
from dataservice.dataset.steps import sampled  # noqa: F401

__all__ = ["Dataset"]
