"""An executor's life: it takes one task from its worker, and then computes runs until the worker hangs up."""

import contextlib
import gc
import io
import multiprocessing
import os
import signal
import socket
import sys
from typing import NoReturn

import numpy as np

from dataservice import last_error, linux, numa
from dataservice._native.link import Link
from dataservice._protos import types_pb2
from dataservice._protos.executor_pb2 import Command
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives import executor_hook
from dataservice.errors import Unavailable
from dataservice.executor import crash_record, early_reads, fork_server, open_files
from dataservice.executor.loaded_task import LoadedTask, TaskSource
from dataservice.wire.messages import address_of

EXECUTOR = "executor"
"""The role in a request to a fork server. The descriptors are the link, the crash record and the error file."""

_YOUNG_OBJECTS = 5000  # a long split holds thousands of elements, which the collector would scan again and again


def serve_as_template(listener: socket.socket, lifeline: int, plan: Plan) -> NoReturn:
    """Forks an executor of this plan for each request."""
    plan.find_generators()
    positions = open_files.positions()
    flush_output()
    gc.freeze()  # or a collection in each executor would write to every object, and so copy its page
    request = fork_server.serve(listener, lifeline)
    open_files.reopen(positions)
    serve_as_executor(request, plan)


def serve_as_executor(request: fork_server.Request, plan: Plan | None) -> NoReturn:
    """In a new fork. Without a plan, the executor loads its task's dataset by itself."""
    link, record, error_file = request.descriptors
    last_error.use_file(error_file)
    crash_record.install(record)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a pool that user code starts is stopped with it

    def main() -> None:
        with last_error.failing_on_errors(), contextlib.suppress(Unavailable):
            _serve(link, plan)

    # As a child of `multiprocessing`, so that inherited locks, queues and proxies are reset, and flushed at the end.
    process = multiprocessing.Process(target=main, name=f"Executor-{os.getpid()}")
    os._exit(process._bootstrap())  # type: ignore[attr-defined]


def flush_output() -> None:
    """Before a fork, or each child would print the buffered text again."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be None, broken or closed
            stream.flush()


def _serve(descriptor: int, plan: Plan | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.closed:
        sys.stdout.reconfigure(line_buffering=True)
    gc.set_threshold(_YOUNG_OBJECTS)
    _seed_at_random()
    linux.schedule_as_batch()  # a waking executor must not preempt the training loop or the worker
    link = Link(socket.socket(fileno=descriptor))
    early_reads.note_own_sockets()
    task = LoadedTask(TaskSource(link), link, plan)
    os.register_at_fork(after_in_child=lambda: _detach_forked_child(descriptor, task))
    while True:
        executor_hook.installed().note_sample(executor_hook.FETCHING)
        command = Command.FromString(link.receive()[0])
        if command.HasField("run"):
            link.send(_run(task, command.run).SerializeToString())
        else:
            task.close_shard(command.close_shard.session, address_of(command.close_shard.address))


def _seed_at_random() -> None:
    """For `setup`, which runs outside any split. All forks would draw the same numbers there."""
    np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _run(task: LoadedTask, run: Command.Run) -> types_pb2.Count:
    if run.HasField("numa_node"):
        numa.keep_to_node(run.numa_node)
    if not run.early:
        return task.run(run)
    reads = early_reads.RunReads(task.named_files(run))
    with reads.noting():
        count = task.run(run)
    count.reads.CopyFrom(reads.message())
    return count


def _detach_forked_child(link_descriptor: int, task: LoadedTask) -> None:
    """Runs in each process that user code forks."""
    # The child must not keep the socket open, or the executor's death would go unseen.
    os.dup2(os.open(os.devnull, os.O_RDWR), link_descriptor, inheritable=False)
    task.stop_sharing()
