"""The processes that run user code, and those that they are forked from.

Theory of operation
-------------------

    worker --starts--> starter --forks--> template --forks--> executors
    training program ---------forks-----> template --forks--> executors

A *template* holds one loader's code and data. It has one thread, runs no step, and only forks. Its executors share its
pages and start in milliseconds. An executor that replaces another starts from the same state. No executor serves two
loaders, so no state passes between loaders.

A *starter* has imported this package, and torch if its datasets need that. It holds nothing of the user's. Its fork
loads a pickled dataset, and so becomes a template (`pickled_template.py`). A `DataLoader` without a service forks the
training program instead (`program_template.py`).

Loading a dataset may start a thread or open a connection, which forks cannot share. The template then exits. The worker
has the starter fork that dataset's executors, and each of them loads the dataset by itself.

On macOS, a fork is not safe to run libraries in. There is no template of a pickled dataset there, and each fork of the
starter becomes a new Python (`new_interpreter.py`).

Starters and templates are *fork servers* (`fork_server.py`). A worker talks to an executor over a socket pair
(`serve.py`).
"""
