"""dataservice cancel, drain and shutdown"""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.command import service
from dataservice.command.terminal import tame
from dataservice.errors import Cancelled, DeadlineExceeded, InvalidArgument, NotFound, Unavailable
from dataservice.rpc.addresses import join_address, split_address

_POLL_SECONDS = 0.1
_LISTED = 10

Key = TypeVar("Key")


def _only(matches: Sequence[Key], noun: str, given: str) -> Key:
    if not matches:
        raise NotFound(f"there is no {noun} {given!r}. `dataservice status` lists them")
    if len(matches) > 1:
        listed = ", ".join(map(str, matches[:_LISTED])) + (", ..." if len(matches) > _LISTED else "")
        raise InvalidArgument(f"{given!r} fits {len(matches)} {noun}s. Give one of these: {listed}")
    return matches[0]


def find_job(overview: pb.Overview, given: str) -> int:
    by_id = [job.job_id for job in overview.jobs if str(job.job_id) == given.strip()]
    return _only(by_id or [job.job_id for job in overview.jobs if job.name and job.name == given], "job", given)


def find_worker(overview: pb.Overview, given: str) -> str:
    def names(address: str) -> list[str]:
        with contextlib.suppress(InvalidArgument):
            host, port = split_address(address)
            hosts = [host, "localhost"] if host in ("127.0.0.1", "::1") else [host]
            return [address, *hosts, *(join_address(one, port) for one in hosts)]
        return [address]

    addresses = (worker.info.address for worker in overview.workers)
    return _only([address for address in addresses if given.strip() in names(address)], "worker", given)


def _wait(seconds: float, is_gone: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + seconds
    while not is_gone():
        if time.monotonic() > deadline:
            raise DeadlineExceeded(f"{what} has been told to end, but is still there after {seconds:g} s")
        time.sleep(_POLL_SECONDS)


def cancel() -> None:
    parser = service.parser("cancel", "Ends a job. The loops that read it raise dataservice.errors.Cancelled.")
    parser.add_argument("job", metavar="JOB", help="its id, or a name that only one job has")
    options = service.parse(parser)
    with service.Service(options) as dispatcher:
        job_id = find_job(dispatcher.overview(), options.job)
        dispatcher.order("CancelJob", pb.CancelJobRequest(job_id=job_id))
    print(f"cancelled job {job_id}")


def drain() -> None:
    parser = service.parser(
        "drain", "Has a worker take no more work, serve what it has computed, and end. Its jobs go on with the others."
    )
    parser.add_argument("worker", metavar="WORKER", help="its HOST:PORT, or a HOST that has only one worker")
    parser.add_argument("--no-wait", action="store_true", help="return before it has left")
    options = service.parse(parser)
    with service.Service(options) as dispatcher:
        address = find_worker(dispatcher.overview(), options.worker)

        def is_gone() -> bool:
            return all(worker.info.address != address for worker in dispatcher.overview().workers)

        dispatcher.order("DrainWorker", pb.DrainWorkerRequest(address=address))
        print(f"draining the worker at {tame(address)}", flush=True)
        if not options.no_wait:
            _wait(dispatcher.timeout, is_gone, "it")
            print("it has left")


def shutdown() -> None:
    parser = service.parser("shutdown", "Cancels a service's jobs, ends its workers, and then its dispatcher.")
    with service.Service(service.parse(parser)) as dispatcher:

        def is_gone() -> bool:
            with contextlib.suppress(Unavailable, Cancelled):
                dispatcher.overview()
                return False
            return True

        dispatcher.overview()  # so that a wrong address is an error
        with contextlib.suppress(Unavailable, Cancelled):  # it may end before its answer is out
            dispatcher.order("Shutdown", pb.Empty())
        _wait(dispatcher.timeout, is_gone, "the dispatcher")
        print(f"shut down the service at {dispatcher.address}")
