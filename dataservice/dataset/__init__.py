"""Datasets, their steps, the plan of stages and the inline run. Knows nothing of the service."""

# Importing it defines every kind of step, and an outline may name any of them.
from dataservice.dataset.dataset import Dataset

__all__ = ["Dataset"]
