"""Joins the real cores of clients, workers and a dispatcher in one process, on a fake clock and a faulty network.

    PYTHONPATH=tests python -m simulation --schedules 100000
    PYTHONPATH=tests python -m simulation --first 1234 --schedules 1 --trace

A seed decides the pipeline, the way of reading, every delay and every fault, so a failing seed replays exactly. Only
the shells are stand-ins: `dispatcher.py`, `worker.py` with `executor.py`, and `client.py`. `scenario.py` lists the
faults. These must hold after every event:

- Each element that a loop receives is the inline run's, and stays so for as long as the loop keeps it.
- No slot is freed or written while a reader, a send or another run uses it.
- No run starts in a full budget, unless the reader needs it first. The cache stays within its limit.

The run must end soon after the last fault, and every memory file must then be closed.
"""
