"""A template that is a fork of a starter, and loads a pickled dataset."""

import os
import socket
from typing import NoReturn

from dataservice import linux
from dataservice._native.link import Link
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives import executor_hook
from dataservice.errors import Unavailable
from dataservice.executor import crash_record, fork_server, open_files
from dataservice.executor.loaded_task import TaskSource
from dataservice.executor.serve import flush_output, serve_as_template

TEMPLATE = "template"
"""The role in a request to a starter. The descriptors are the link, the crash record and the socket to serve."""

_RESTARTED_THREADS = {"jemalloc_bg_thd"}  # importing pyarrow starts it, and its allocator allows for forks


def run(request: fork_server.Request) -> NoReturn:
    """Exits without forking if the dataset does not load, or if forks cannot share what the loading has left."""
    lifeline, record, listener = request.descriptors
    link = Link(socket.socket(fileno=os.dup(lifeline)))
    try:
        source = TaskSource(link)
    except Unavailable:  # the task has ended already
        os._exit(0)
    del link
    os.close(source.frames_file)
    crash_record.install(record)
    executor_hook.installed().note_sample(executor_hook.IN_SETUP)
    descriptors_before = open_files.open_descriptors()
    plan = source.load()
    opened = open_files.open_descriptors() - descriptors_before
    threads = [name for name in linux.thread_names() if name not in _RESTARTED_THREADS]
    if not isinstance(plan, Plan) or len(threads) > 1 or not opened <= open_files.positions().keys():
        flush_output()
        os._exit(0)
    serve_as_template(socket.socket(fileno=listener), lifeline, plan)
