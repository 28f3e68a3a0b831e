"""This process and its descendants, and the memory that they use."""

import contextlib

import psutil


def process_tree() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def pss_megabytes() -> float:
    total = 0
    for process in process_tree():
        with contextlib.suppress(psutil.NoSuchProcess):  # such as an executor of a loader that has just closed
            total += process.memory_full_info().pss
    return total / 1e6
