"""Runs dataservice beside other loaders on the same work: python -m benchmarks.compare"""
