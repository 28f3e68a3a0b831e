"""The public `check`: runs a few splits in two processes, and names the step whose output differs."""

import contextlib
import math
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from dataservice import arguments, linux, pickling
from dataservice._native.memory import Buffer
from dataservice._protos import types_pb2
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives import executor_hook
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.run.probe import Findings, Probe, first_difference
from dataservice.dataset.snapshot.building import without_snapshots
from dataservice.errors import DeadlineExceeded, FailedPrecondition, UserCodeError
from dataservice.executor import open_files, orphans
from dataservice.wire import definition, library_switches
from dataservice.wire.environment import ONE_THREAD

if TYPE_CHECKING:
    from dataservice.client.pytorch.data_loader import DataLoader

_DEFINITION = "definition"
_CAUSES = (
    "Look for state kept between calls, a source's elements changed in place, a generator without a seed, the clock, "
    "the process id, or the order of a set. For chance, use random_map, or the global generators of random, NumPy "
    "or torch"
)


def check(dataset: "Dataset[Any] | DataLoader[Any]", *, timeout: float | None = 600) -> None:
    """Tests that a pipeline gives the same elements each time that they are computed.

    Resumes, snapshots and the recovery from a crash all rely on that. The check computes four splits in each of two
    new processes, and compares the output of each step. In an indexed dataset they are the first two, the middle one
    and the last. In any other dataset they are the first four. A fault that shows only in other splits goes unnoticed.

    The second run has another process id and hash seed, starts in a later second, and computes its splits backwards.
    That reveals a generator without a seed, the order of a set, use of the clock, state that is kept between splits,
    and changes to a source's elements.

    Examples:
        >>> import os
        >>> ds.check(Dataset.range(100).map(lambda number: {"id": number, "pid": os.getpid()}))
        Traceback (most recent call last):
        dataservice.errors.FailedPrecondition: map(...) is not deterministic: at sample ..., field ['pid'] differs...

    Args:
        dataset: A `Dataset` or a `DataLoader`. No snapshot is read or written, and no epoch is used up.
        timeout: The most seconds that the check may take, or None for no limit.

    Raises:
        FailedPrecondition: The results differ. The message names the sample, the field, and the first step whose
            output differs although its input is the same.
        DeadlineExceeded: The check took longer than `timeout`.
        UserCodeError: The pipeline ended the process that ran it. Any exception that it raises keeps its own type.
    """
    limit = arguments.seconds("timeout", timeout)
    is_loader = hasattr(dataset, "_plan_to_check")
    given, forks = dataset._plan_to_check() if is_loader else (plan_of(dataset), False)  # type: ignore[union-attr]
    deadline = time.monotonic() + (limit or math.inf)
    plan = Plan.of(without_snapshots(given.steps[-1]), given.options)
    with tempfile.TemporaryDirectory(prefix="dataservice-check-") as folder:
        run = partial(_run_forked, plan, folder) if forks else partial(_run, folder, _store(plan, folder), is_loader)
        try:
            first, second = (run(number, deadline) for number in (1, 2))
        except subprocess.TimeoutExpired:
            raise DeadlineExceeded(
                f"the first splits of this dataset were not computed twice within {limit:g} s. Give a longer timeout"
            ) from None
    if (found := first_difference(first, second)) is not None:
        number, text = found
        raise FailedPrecondition(f"{plan.steps[number].label} is not deterministic: {text}. {_CAUSES}")
    if (failure := first.failure or second.failure) is not None:
        raise failure.exception()


def _store(plan: Plan, folder: str) -> types_pb2.Secrets:
    packed = definition.pack(plan, with_variables=True)
    Path(folder, _DEFINITION).write_bytes(packed.definition.SerializeToString())
    for digest, blob in packed.blobs.items():
        with Path(folder, digest).open("wb") as file:
            file.writelines(blob.chunks())
    return packed.secrets


def _start_time(number: int) -> int:
    """The second run starts in a later second than any that the first one saw."""
    return math.ceil(time.time()) * (number - 1)


def _seconds_until(deadline: float) -> float | None:
    return None if deadline == math.inf else deadline - time.monotonic()


def _run_forked(plan: Plan, folder: str, number: int, deadline: float) -> Findings:
    start_at = _start_time(number)

    def main() -> None:
        os.setsid()
        open_files.reopen(positions)
        sys.modules["torch"].set_num_threads(1)
        _probe(lambda: plan, folder, number, start_at, as_worker=True)

    positions = open_files.positions()
    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    try:
        process.join(_seconds_until(deadline))
    finally:
        if (status := process.exitcode) is None:
            assert process.pid is not None
            linux.kill_group(process.pid)
            process.kill()
            process.join()
    if status is None:
        raise subprocess.TimeoutExpired("check", 0)
    return _findings(folder, number, status)


def _run(folder: str, secrets: types_pb2.Secrets, as_worker: bool, number: int, deadline: float) -> Findings:
    flags = library_switches.interpreter_flags()
    command = [sys.executable, *flags, "-m", __name__, folder, *map(str, (number, _start_time(number), int(as_worker)))]
    variables = {**os.environ, **ONE_THREAD, "PYTHONHASHSEED": str(number)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, start_new_session=True) as process:
        try:
            process.communicate(secrets.SerializeToString(), _seconds_until(deadline))  # and not in the folder
        finally:
            if process.returncode is None:  # with whatever user code has started
                linux.kill_group(process.pid)
    return _findings(folder, number, process.returncode)


def _findings(folder: str, number: int, status: int) -> Findings:
    with contextlib.suppress(FileNotFoundError):
        findings: Findings = pickling.loads(Path(folder, str(number)).read_bytes())
        return findings
    how = f"was killed by signal {-status}" if status < 0 else f"exited ({status})"
    raise UserCodeError(f"the process that ran the dataset {how}. distribute() names the sample at which that happens")


def _mapped(path: Path) -> Buffer:
    with path.open("rb") as file:
        size = path.stat().st_size
        return Buffer.map(file.fileno(), 0, size, copy_on_write=True) if size else Buffer.allocate(0)


def _load(folder: str) -> Plan:
    packed = types_pb2.DatasetDef.FromString(Path(folder, _DEFINITION).read_bytes())
    secrets = types_pb2.Secrets.FromString(sys.stdin.buffer.read())
    return definition.unpack(packed, [_mapped(Path(folder, blob.digest)) for blob in packed.blobs], secrets)


def _probe(load: Callable[[], Plan], folder: str, number: int, start_at: int, as_worker: bool) -> NoReturn:
    """With `as_worker`, a DataLoader's dataset is told that it is in the only worker."""
    orphans.die_with(os.getppid())
    time.sleep(min(max(0.0, start_at - time.time()), 1))
    if as_worker:
        executor_hook.installed().position = executor_hook.PoolPosition(0, 1)
    try:
        plan = load()
    except Exception as error:
        findings = Findings(failure=Failure(error, "while the dataset was loaded in another process"))
    else:
        findings = Probe(plan, second=number != 1).run()
    Path(folder, str(number)).write_bytes(pickle.dumps(findings))
    sys.stdout.flush()
    os._exit(0)  # threads that user code has left must not keep it alive


def _main(folder: str, number: str, start_at: str, as_worker: str) -> None:
    _probe(partial(_load, folder), folder, int(number), int(start_at), as_worker == "1")


if __name__ == "__main__":
    _main(*sys.argv[1:])
