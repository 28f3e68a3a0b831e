"""The public `check`: runs a few splits in two processes, and names the step whose output differs."""

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dataservice import arguments, linux, pickling
from dataservice._native.memory import Buffer
from dataservice._protos import types_pb2
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.run.probe import Findings, Probe, first_difference
from dataservice.dataset.snapshot.building import without_snapshots
from dataservice.errors import DeadlineExceeded, FailedPrecondition, UserCodeError
from dataservice.wire import definition
from dataservice.wire.environment import ONE_THREAD

_DEFINITION = "definition"
_CAUSES = (
    "Look for state kept between calls, a source's elements changed in place, a generator without a seed, the clock, "
    "the process id, or the order of a set. For chance, use random_map, or the global generators of random, NumPy "
    "or torch"
)


def check(dataset: Dataset, *, timeout: float | None = 600) -> None:
    """Raises FailedPrecondition, naming the step, the sample and the field, if two runs of a few splits differ.

    It takes at most `timeout` seconds, and neither reads nor writes snapshots.
    """
    limit = arguments.seconds("timeout", timeout)
    given = plan_of(dataset)
    deadline = time.monotonic() + (limit or math.inf)
    plan = Plan.of(without_snapshots(given.steps[-1]), given.options)
    packed = definition.pack(plan, with_variables=True)
    with tempfile.TemporaryDirectory(prefix="dataservice-check-") as folder:
        Path(folder, _DEFINITION).write_bytes(packed.definition.SerializeToString())
        for digest, blob in packed.blobs.items():
            with Path(folder, digest).open("wb") as file:
                file.writelines(blob.chunks())
        try:
            first, second = (_run(folder, packed.secrets, number, deadline) for number in (1, 2))
        except subprocess.TimeoutExpired:
            raise DeadlineExceeded(
                f"the first splits of this dataset were not computed twice within {limit:g} s. Give a longer timeout"
            ) from None
    if (found := first_difference(first, second)) is not None:
        number, text = found
        raise FailedPrecondition(f"{plan.steps[number].label} is not deterministic: {text}. {_CAUSES}")
    if (failure := first.failure or second.failure) is not None:
        raise failure.exception()


def _run(folder: str, secrets: types_pb2.Secrets, number: int, deadline: float) -> Findings:
    # The second run starts in a later second than any that the first one saw.
    command = [sys.executable, "-m", __name__, folder, str(number), str(math.ceil(time.time()) * (number - 1))]
    variables = {**os.environ, **ONE_THREAD, "PYTHONHASHSEED": str(number)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, start_new_session=True) as process:
        try:
            seconds_left = None if deadline == math.inf else deadline - time.monotonic()
            process.communicate(secrets.SerializeToString(), seconds_left)  # secrets must not go into the folder
        finally:
            if process.returncode is None:  # with whatever user code has started
                os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(FileNotFoundError):
        findings: Findings = pickling.loads(Path(folder, str(number)).read_bytes())
        return findings
    how = f"was killed by signal {-process.returncode}" if process.returncode < 0 else f"exited ({process.returncode})"
    raise UserCodeError(f"the process that ran the dataset {how}. distribute() names the sample at which that happens")


def _mapped(path: Path) -> Buffer:
    with path.open("rb") as file:
        size = path.stat().st_size
        return Buffer.map(file.fileno(), 0, size, copy_on_write=True) if size else Buffer.allocate(0)


def _main(folder: str, number: str, start_at: str) -> None:
    linux.die_with_parent()
    time.sleep(min(max(0.0, int(start_at) - time.time()), 1))
    try:
        packed = types_pb2.DatasetDef.FromString(Path(folder, _DEFINITION).read_bytes())
        secrets = types_pb2.Secrets.FromString(sys.stdin.buffer.read())
        plan = definition.unpack(packed, [_mapped(Path(folder, blob.digest)) for blob in packed.blobs], secrets)
    except Exception as error:
        findings = Findings(failure=Failure(error, "while the dataset was loaded in another process"))
    else:
        findings = Probe(plan, second=number != "1").run()
    Path(folder, number).write_bytes(pickle.dumps(findings))
    sys.stdout.flush()
    os._exit(0)  # threads that user code has left must not keep it alive


if __name__ == "__main__":
    _main(*sys.argv[1:])
