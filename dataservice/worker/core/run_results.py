"""Decides what becomes of a run that has ended: its frame is used, it is given up, or it starts again."""

import dataclasses
import logging
from collections.abc import Callable, Iterable

from dataservice._protos import types_pb2
from dataservice.executor.verdict import ReadsVerdict
from dataservice.wire.messages import error_of
from dataservice.worker.core import commands, crashes
from dataservice.worker.core.commands import Commands
from dataservice.worker.core.crashes import Death
from dataservice.worker.core.pool import Executor, Run
from dataservice.worker.core.tasks import Tasks


class RunResults:
    def __init__(self, worker_address: str, tasks: Tasks, clock: Callable[[], float], queue: Commands) -> None:
        self._worker_address = worker_address
        self._tasks = tasks
        self._clock = clock
        self._queue = queue
        self._occupied_seconds = 0.0
        """Of all executors for the CPU since the worker started, with the runs that have not ended or have crashed."""

    def occupied_seconds(self, executors: Iterable[Executor]) -> float:
        """It only grows. An executor that is stuck in one run adds to it all the while."""
        now = self._clock()
        for executor in executors:
            if executor.runs:
                self._occupy(executor, now - executor.began_at)
        return self._occupied_seconds

    def _occupy(self, executor: Executor, run_seconds: float) -> None:
        """`run_seconds` is how long its current run has taken so far."""
        if not executor.pool.gpus and run_seconds > executor.counted_seconds:
            self._occupied_seconds += run_seconds - executor.counted_seconds
            executor.pool.task.unfinished_seconds += run_seconds - executor.counted_seconds
            executor.counted_seconds = run_seconds

    def run_ended(self, executor: Executor, count: types_pb2.Count, verdict: ReadsVerdict) -> None:
        run = executor.runs.popleft()
        executor.prepared.add(run.stream.address.stage)
        executor.began_at = self._clock()
        executor.pool.note_change(executor)
        self._account(executor, run, count)
        if count.HasField("reads") and run.session.is_early:
            run.session.unchecked_reads.MergeFrom(count.reads)
        count.ClearField("reads")
        is_stale = verdict is not ReadsVerdict.UNCHANGED
        if is_stale and not run.session.is_closed:
            self._tasks.note_wasted_early_work(run.session, verdict)
        lacked_inputs = count.HasField("unfetched")
        if run.abandoned_at is not None:
            _give_up(run)
            if count.splits:  # the dispatcher should know how slow this worker is
                run.stream.pace.observe(count.splits, count.seconds, count.bytes)
        elif (is_stale or lacked_inputs) and run.duplicate is not None:
            _give_up(run)
        elif is_stale:
            _queue_again(run)
        elif lacked_inputs:
            self._report_missing_inputs(run, count)
        else:
            self._use(run, count)

    def _account(self, executor: Executor, run: Run, count: types_pb2.Count) -> None:
        if not executor.pool.gpus:
            executor.pool.task.unfinished_seconds -= count.seconds
        self._occupy(executor, count.seconds)
        executor.counted_seconds = 0.0
        for account, seconds in count.step_seconds.items():
            run.session.task.progress.step_seconds[account] += seconds
        count.ClearField("step_seconds")

    def _report_missing_inputs(self, run: Run, count: types_pb2.Count) -> None:
        run.slot.unpin()
        if run.stream is run.session.root and run.session.start is None:
            self._tasks.close_session(run.session, error_of(count.unfetched))
        else:
            run.session.run_lacked_inputs(run.stream, run.work, count)

    def _use(self, run: Run, count: types_pb2.Count) -> None:
        task = run.session.task
        if run.duplicate is not None:
            run.duplicate.abandoned_at = self._clock()
            run.duplicate.duplicate = None
        task.slots.filled(run.slot, count.bytes)
        run.stream.pace.observe(count.splits, count.seconds, count.bytes)
        task.progress.splits_computed += count.splits
        task.progress.elements_computed += count.elements
        task.has_unreported_progress = True
        if count.shard_ended:
            run.stream.executor = None  # it has closed the shard itself
        run.session.run_finished(run.stream, run.work, run.slot, count)

    def executor_ended(self, executor: Executor, death: Death) -> None:
        """Its runs start again elsewhere. A split that keeps killing executors becomes an error."""
        runs = list(executor.runs)
        executor.runs.clear()
        executor.counted_seconds = 0.0
        executor.pool.note_change(executor)
        for run in runs:
            is_blamed = run is runs[0] and run.abandoned_at is None and not run.stream.is_finished
            if is_blamed:
                self._note_crash(run, death)
            if run.abandoned_at is not None or run.duplicate is not None:
                _give_up(run)
            elif is_blamed and crashes.is_hopeless(run.work.crashes):
                frame, count = crashes.failure_frame(run, death, self._worker_address)
                self._queue.append(commands.WriteSlot(run.slot.address, frame))
                self._use(run, count)
            else:
                _queue_again(run)

    def _note_crash(self, run: Run, death: Death) -> None:
        self._queue.append(commands.Log(logging.WARNING, crashes.report(run, death)))
        run.work = dataclasses.replace(run.work, crashes=(*run.work.crashes, death.sample))
        if run.duplicate is not None:
            run.duplicate.work = dataclasses.replace(run.duplicate.work, crashes=run.work.crashes)


def _queue_again(run: Run) -> None:
    del run.stream.running[run.work.first]
    run.stream.enqueue(run.work)
    run.slot.unpin()


def _give_up(run: Run) -> None:
    run.slot.unpin()
    if run.duplicate is not None:
        run.duplicate.duplicate = None
