"""Carries out the core's commands on files, processes and connections, and reports back what came of them."""

import functools
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from dataservice import cgroups, linux, numa
from dataservice._native.link import Link
from dataservice._protos.dispatcher_pb2 import WorkerInfo
from dataservice._protos.types_pb2 import Count
from dataservice._protos.worker_pb2 import WorkerStatus
from dataservice.devices.grants import Assignment
from dataservice.errors import DataServiceError
from dataservice.executor import early_reads
from dataservice.wire.text import tame_lines
from dataservice.worker.core import commands
from dataservice.worker.core.commands import Command, ExecutorId, FileId, ReaderId
from dataservice.worker.core.supervisor import Supervisor
from dataservice.worker.core_lock import CoreLock
from dataservice.worker.executor_process import ExecutorProcess
from dataservice.worker.frame_sender import FrameSender
from dataservice.worker.gpus import Gpus
from dataservice.worker.memory_guard import MemoryGuard
from dataservice.worker.poller import Poller
from dataservice.worker.starters import Starters
from dataservice.worker.task_files import TaskFiles
from dataservice.worker.templates import File, ForkedProgram, PickledDataset, Template
from dataservice.worker.thread_group import ThreadGroup

logger = logging.getLogger("dataservice.worker")

_EXECUTORS_END_SECONDS = 0.3


class CoreShell:
    """No command waits for a peer. Whatever might is queued for the thread of that connection or executor.

    `get_split` makes a call to the dispatcher. `on_run_ended` is told of each run, since there is then work to report.
    """

    def __init__(
        self,
        info: WorkerInfo,
        cache_bytes: int,
        starters: Starters,
        gpus: Gpus,
        get_split: Callable[[commands.CallGetSplit], None],
        on_run_ended: Callable[[], None],
    ) -> None:
        self.starters = starters
        self._gpus = gpus
        self._on_run_ended = on_run_ended
        self._numbers = itertools.count()
        self._files: dict[FileId, TaskFiles] = {}
        self._senders: dict[ReaderId, FrameSender] = {}
        self._processes: dict[ExecutorId, ExecutorProcess] = {}
        self._templates: dict[int, Template] = {}
        """By pool."""
        self._process_threads = ThreadGroup()
        self._memory_guard = MemoryGuard(cgroups.group_that_dies_whole())
        self._handlers: dict[type, Callable[[Any], object]] = {
            commands.AddSlot: self._add_slot,
            commands.FreeSlotMemory: self._free_slot_memory,
            commands.WriteSlot: self._write_slot,
            commands.CheckBorrowers: self._check_borrowers,
            commands.CloseFile: self._close_file,
            commands.Send: self._send,
            commands.SendFrame: self._send_frame,
            commands.ShareFile: self._share_file,
            commands.ForgetReader: self._forget_reader,
            commands.StartExecutor: self._start_executor,
            commands.StopExecutor: self._stop_executor,
            commands.StopTemplate: self._stop_template,
            commands.StartRun: self._start_run,
            commands.TellExecutor: self._tell_executor,
            commands.RequestStack: self._request_stack,
            commands.ReadStack: self._read_stack,
            commands.AssignGpus: self._assign_gpus,
            commands.MarkGpusStopping: lambda command: gpus.mark_stopping(command.owner),
            commands.ReleaseGpus: lambda command: gpus.release(command.owner),
            commands.CallGetSplit: get_split,
            commands.Log: lambda command: logger.log(command.level, "%s", tame_lines(command.text)),
        }
        node_cores = {node: len(cores) for node, cores in numa.usable_cores_by_node().items()}
        supervisor = Supervisor(info, time.monotonic, cache_bytes, linux.file_size_limit(), node_cores)
        self.core = CoreLock(supervisor, self._carry_out)
        self.core.carry_out_commands()
        self.poller = Poller(self.core)

    def _carry_out(self, command: Command) -> None:
        self._handlers[type(command)](command)

    def new_number(self) -> int:
        return next(self._numbers)

    def status(self) -> WorkerStatus:
        with self.core as supervisor:
            status = supervisor.status()
            processes = [self._processes.get(number) for number in supervisor.current_executors()]
        status.executor_pids.extend(process.pid for process in processes if process is not None and process.pid)
        return status

    def join_executors(self) -> None:
        """After the supervisor has stopped, and the readers have gone."""
        self._process_threads.join(_EXECUTORS_END_SECONDS)
        self.starters.stop()
        self._process_threads.join()
        self.poller.close()

    # Memory files

    def add_files(self, files: TaskFiles) -> FileId:
        number = self.new_number()
        self._files[number] = files
        return number

    def close_files(self, number: FileId) -> None:
        self._files.pop(number).close()

    def _add_slot(self, command: commands.AddSlot) -> None:
        self._files[command.slot.file].add_slot(command.slot.number, command.has_own_file)

    def _free_slot_memory(self, command: commands.FreeSlotMemory) -> None:
        self._files[command.slot.file].free(command.slot.number, command.start)

    def _write_slot(self, command: commands.WriteSlot) -> None:
        self._files[command.slot.file].write(command.slot.number, command.data)

    def _check_borrowers(self, command: commands.CheckBorrowers) -> None:
        gone = list(filter(self._files[command.file].has_let_go, command.borrowers))
        with self.core as supervisor:
            supervisor.borrowers_checked(command.file, gone)

    def _close_file(self, command: commands.CloseFile) -> None:
        self.close_files(command.file)

    # Readers

    def add_sender(self, reader: ReaderId, sender: FrameSender) -> None:
        self._senders[reader] = sender

    def _send(self, command: commands.Send) -> None:
        self._senders[command.reader].send(command.response)

    def _send_frame(self, command: commands.SendFrame) -> None:
        def done() -> None:
            with self.core as supervisor:
                supervisor.frame_sent(command.slot)

        data = self._files[command.slot.file].view(command.slot.number, command.size)
        self._senders[command.reader].send_frame(command, data, done)

    def _share_file(self, command: commands.ShareFile) -> None:
        try:
            descriptor = self._files[command.file].open_for_borrower(command.borrower)
        except OSError:  # too many files are open, or /proc is not mounted
            succeeded = False
        else:
            succeeded = True
            self._senders[command.reader].send_file(command.task_id, descriptor)
        with self.core as supervisor:
            supervisor.file_shared(command, succeeded)

    def _forget_reader(self, command: commands.ForgetReader) -> None:
        self._senders.pop(command.reader).stop()

    # Executors. One that has just died has no process here, and its commands are dropped.

    def guard_memory(self) -> None:
        self._memory_guard.look(self._processes.copy().values())

    def current_samples(self) -> dict[ExecutorId, int]:
        return {number: process.record.current_sample for number, process in self._processes.copy().items()}

    def _start_executor(self, command: commands.StartExecutor) -> None:
        task_files = self._files[command.file]
        files: list[File] = [task_files.main_file, *task_files.blobs]
        if command.pool not in self._templates:
            name = command.message.load.dataset.template
            self._templates[command.pool] = (
                ForkedProgram(name) if name else PickledDataset(self.starters, command.message, files, command.gpus)
            )
        process = self._processes[command.executor] = ExecutorProcess(self._templates[command.pool])
        process.send(command.message, files)
        self._process_threads.start("executor-results", functools.partial(self._supervise, command.executor, process))

    def _supervise(self, number: ExecutorId, process: ExecutorProcess) -> None:
        death = process.run(functools.partial(self._receive_result, number))
        del self._processes[number]
        with self.core as supervisor:
            supervisor.executor_ended(number, death)

    def _deliver_result(self, number: ExecutorId, supervisor: Supervisor, head: bytes) -> bool:
        count = Count.FromString(head)
        if supervisor.must_check_reads(number, count):
            return False
        supervisor.run_ended(number, count)
        self._on_run_ended()
        return True

    def _receive_result(self, number: ExecutorId, link: Link) -> None:
        count = Count.FromString(self.poller.receive(link, functools.partial(self._deliver_result, number)))
        with self.core as supervisor:
            must_check_reads = supervisor.must_check_reads(number, count)
            if not must_check_reads:
                supervisor.run_ended(number, count)
        if must_check_reads:
            verdict = early_reads.check(count.reads)
            with self.core as supervisor:
                supervisor.run_ended(number, count, verdict)
        self._on_run_ended()

    def _stop_executor(self, command: commands.StopExecutor) -> None:
        if process := self._processes.get(command.executor):
            process.stop()

    def _stop_template(self, command: commands.StopTemplate) -> None:
        if template := self._templates.pop(command.pool, None):
            template.close()

    def _start_run(self, command: commands.StartRun) -> None:
        own_file = self._files[command.slot.file].own_files.get(command.slot.number)
        if process := self._processes.get(command.executor):
            process.send(command.message, () if own_file is None else [own_file])

    def _tell_executor(self, command: commands.TellExecutor) -> None:
        if process := self._processes.get(command.executor):
            process.send(command.message)

    def _request_stack(self, command: commands.RequestStack) -> None:
        if process := self._processes.get(command.executor):
            process.record.request_stack()

    def _read_stack(self, command: commands.ReadStack) -> None:
        if process := self._processes.get(command.executor):
            stack = process.record.take_stack()
            with self.core as supervisor:
                supervisor.stack_read(command.executor, stack)

    # GPUs

    def _assign_gpus(self, command: commands.AssignGpus) -> None:
        def answered(answer: Assignment | DataServiceError) -> None:
            with self.core as supervisor:
                supervisor.gpus_assigned(command.pool, answer)

        self._gpus.assign(command.owner, command.gpus, answered)
