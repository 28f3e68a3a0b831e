"""An executor's task: it computes splits, and writes them into the task's shared file."""

import collections
import os
import time
from collections.abc import Callable

from dataservice import pickling
from dataservice._native import loops
from dataservice._native.encode import FrameWriter
from dataservice._native.frame import Frame
from dataservice._native.link import Link
from dataservice._native.memory import Arena, Buffer
from dataservice._protos import types_pb2
from dataservice._protos.executor_pb2 import Command
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.sampler_order import give_order
from dataservice.dataset.plan.stage import OpenShard, Outcome, Stage
from dataservice.dataset.primitives import executor_hook
from dataservice.dataset.primitives.addresses import Address
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.run.stopwatch import Stopwatch
from dataservice.dataset.steps.boundary import Boundary
from dataservice.errors import DataServiceError, Unavailable
from dataservice.executor import early_reads
from dataservice.executor.input_fetcher import Fetcher
from dataservice.rpc import sealing
from dataservice.wire import definition, environment, lost_variables
from dataservice.wire.blobs import BlobFile
from dataservice.wire.buffers import SLOT_STRIDE
from dataservice.wire.messages import address_of, error_message, notes_message
from dataservice.wire.pace import run_seconds

_MAPPED_SLOTS = 256


class _FetchFailed(Exception):
    pass


class _RunTooLarge(Exception):
    """The splits of a run did not fit into one slot together. Each may still fit alone."""


class TaskSource:
    """The first command to an executor or a template, with the files that follow it."""

    def __init__(self, link: Link) -> None:
        self.message = Command.FromString(link.receive()[0]).load
        sealing.unseal_secrets(self.message.secrets)
        self.frames_file = link.receive_descriptor()
        self._blobs = [BlobFile(link.receive_descriptor()) for _ in self.message.dataset.blobs]
        self.place = f"on the worker at {self.message.worker_address}"

    def load(self) -> Plan | Failure:
        """Unpickles the dataset, which runs user code."""
        dataset = self.message.dataset
        blobs = [_map_blob(file, blob.size) for file, blob in zip(self._blobs, dataset.blobs, strict=True)]
        try:
            plan: Plan = loops.call_with(definition.unpack, (dataset, blobs, self.message.secrets))
        except BaseException as error:
            return Failure(error, f"while the dataset was loaded {self.place_of(error)}")
        return plan

    def place_of(self, error: BaseException) -> str:
        return self.place + environment.differences(self.message.dataset.environment, error)


class LoadedTask:
    """`plan` is the template's. Without one, the dataset is loaded for the first run."""

    def __init__(self, source: TaskSource, link: Link, plan: Plan | None) -> None:
        self._source = source
        self._link = link
        self._plan: Plan | Failure | None = plan
        self._arenas: dict[int, Arena] = {}
        self._arena_in_use: Arena | None = None
        self._own_files: dict[int, int] = {}
        """The descriptors of the mapped slots that lie outside the shared file."""
        self._shards: dict[tuple[int, Address], OpenShard] = {}
        self._named_files: dict[int, list[str]] = {}
        self._fetcher = Fetcher(early_reads.own_connection)
        self._stopwatches: dict[int, Stopwatch] = collections.defaultdict(Stopwatch)
        self._place = source.place
        load = source.message
        executor_hook.installed().position = executor_hook.PoolPosition(load.executor, load.executors)

    def _loaded_plan(self) -> Plan | Failure:
        if self._plan is None:
            executor_hook.installed().note_sample(executor_hook.IN_SETUP)
            self._plan = self._source.load()
        return self._plan

    def run(self, run: Command.Run) -> types_pb2.Count:
        arena = self._arena_in_use = self._arena(run)
        run.enough_bytes = min(run.enough_bytes, arena.limit // 2)
        if self._source.message.dataset.template:  # a fork of the program cannot use gRPC, and has only one worker
            run.transport = "auto"
        try:
            return self._fill(arena, run)
        except _RunTooLarge:
            run.splits = 1  # the supervisor queues the others again
            return self._fill(arena, run)
        finally:
            self._arena_in_use = None

    def stop_sharing(self) -> None:
        """For a child that user code has forked. What it writes must not reach the frame."""
        if self._arena_in_use is not None:
            self._arena_in_use.stop_sharing()

    def _fill(self, arena: Arena, run: Command.Run) -> types_pb2.Count:
        address = address_of(run.address)
        writer = FrameWriter(arena, address, run.first_split, pickling.dumps)
        executor_hook.installed().note_sample(executor_hook.IN_SETUP)
        executor_hook.installed().one_by_one = run.one_by_one
        executor_hook.installed().epoch = address.epoch
        plan = self._loaded_plan()
        stage: Stage | None = None
        setup_failure: Failure | None
        if isinstance(plan, Failure):
            setup_failure = plan
        else:
            stage = _stage_of(plan, run)
            try:
                setup_failure = stage.prepare()
            except lost_variables.LostValueRead as error:
                setup_failure = Failure(error, f"in a setup {self._place}")
            stage = None if setup_failure else stage
        executor_hook.installed().note_sample(executor_hook.FETCHING)
        started = time.perf_counter()
        longest = 3 * run_seconds(stage is not None and stage.overlaps)

        def enough() -> bool:  # the splits may cost far more than the earlier ones did
            return writer.size >= run.enough_bytes or time.perf_counter() - started > longest

        try:
            if stage is None:
                writer.end_split()
                outcome = Outcome(1, setup_failure)
            else:
                with self._stopwatches[stage.number].running(stage, run.splits):
                    outcome = loops.call_with(self._run_stage, (stage, address, run, arena, writer, enough))
            failure = outcome.failure
            if arena.overflowed and (run.splits > 1 or failure is None):  # ignore_errors may have skipped the error
                raise arena.size_error()
            if failure is not None:
                failure.error = lost_variables.error_to_report(failure.error)
            if failure is not None and self._may_be_of_host(failure.error) and "worker at" not in failure.place:
                failure.place += f", {self._source.place_of(failure.error)}"
            notes = notes_message(outcome)
            size = writer.finish(notes.SerializeToString())
        except _FetchFailed as error:
            unfetched = error_message(Unavailable(f"{error}, from an executor {self._place}"))
            return types_pb2.Count(address=run.address, first_split=run.first_split, unfetched=unfetched)
        except BaseException as error:
            if arena.overflowed and run.splits > 1:
                raise _RunTooLarge from None
            error = lost_variables.error_to_report(error)
            outcome = Outcome(1, Failure(error, f"in split {run.first_split} of stage {address.stage} {self._place}"))
            writer = FrameWriter(arena, address, run.first_split, pickling.dumps)
            notes = notes_message(outcome)
            writer.end_split()
            size = writer.finish(notes.SerializeToString())
        seconds = time.perf_counter() - started
        return types_pb2.Count(
            address=run.address,
            first_split=run.first_split,
            splits=outcome.splits,
            elements=len(writer),
            bytes=size,
            seconds=seconds,
            step_seconds={} if stage is None else self._stopwatches[address.stage].divide(stage, seconds),
            shard_ended=outcome.shard_ended,
            notes=notes,
            sizes=Frame(arena.view()).sizes,
        )

    def _may_be_of_host(self, error: BaseException) -> bool:
        is_of_file = isinstance(error, (FileNotFoundError, PermissionError))
        return isinstance(error, ImportError) or (
            is_of_file and not self._source.message.worker_address.startswith("127.")
        )

    def named_files(self, run: Command.Run) -> list[str]:
        """Those of the run's stage. An epoch that is begun early has no changes."""
        plan = self._loaded_plan()
        if isinstance(plan, Plan) and run.address.stage not in self._named_files:
            self._named_files[run.address.stage] = early_reads.named_files(plan.stages[run.address.stage])
        return self._named_files.get(run.address.stage, [])

    def _run_stage(
        self,
        stage: Stage,
        address: Address,
        run: Command.Run,
        arena: Arena,
        writer: FrameWriter,
        enough: Callable[[], bool],
    ) -> Outcome:
        splits = range(run.first_split, run.first_split + run.splits)
        if stage.reads_shards:
            shard = self._shards.setdefault((run.session, address), OpenShard(stage, address))
            outcome = shard.run(splits, writer, enough)
            if outcome.shard_ended:
                self.close_shard(run.session, address)
            return outcome
        try:
            inputs = self._fetcher.fetch(stage, run)
        except DataServiceError as error:
            raise _FetchFailed(error) from None
        try:
            return stage.run(splits, run.end, Scope(address, inputs, arena), writer, enough)
        finally:
            inputs.streams.clear()
            self._fetcher.return_slots()

    def _arena(self, run: Command.Run) -> Arena:
        arena = self._arenas.pop(run.slot, None)
        if run.slot_has_own_file:
            descriptor = self._link.receive_descriptor()
            if arena is None:
                self._own_files[run.slot] = descriptor
                arena = Arena(descriptor, 0)
            else:
                os.close(descriptor)
        elif arena is None:
            arena = Arena(self._source.frames_file, run.slot * SLOT_STRIDE)
        self._arenas[run.slot] = arena
        if len(self._arenas) > _MAPPED_SLOTS:
            self._unmap(next(iter(self._arenas)))
        return arena

    def _unmap(self, slot: int) -> None:
        del self._arenas[slot]
        if slot in self._own_files:
            os.close(self._own_files.pop(slot))

    def close_shard(self, session: int, address: Address) -> None:
        if (session, address) in self._shards:
            self._shards.pop((session, address)).close()


def _stage_of(whole: Plan, run: Command.Run) -> Stage:
    plan = whole.variant(run.changes)
    give_order(plan, run.order, run.first_split)
    stage = plan.stages[run.address.stage]
    if stage.has_code:
        for step in stage.steps:
            if step.counted and (isinstance(step, Boundary) or not step.inputs):
                executor_hook.installed().attach(step)
    return stage


def _map_blob(file: BlobFile, size: int) -> Buffer:
    """Copy on write: the host holds it once, and a write by user code reaches no other process."""
    return Buffer.map(file.descriptor, 0, size, copy_on_write=True) if size else Buffer.allocate(0)
