"""Reads a job's streams from its workers. `core/` decides, and `driver.py` and `links.py` do the I/O."""
