"""Finds a cluster that runs on Ray, by the name of its head actor."""

import contextlib
import importlib
import re
import signal
import threading
from collections.abc import Iterator
from typing import Any

from dataservice import arguments
from dataservice.cluster.resolver import DISPATCHER, ClusterResolver
from dataservice.cluster.restarts import ServerFailed
from dataservice.cluster.spec import ClusterSpec
from dataservice.errors import FailedPrecondition, InvalidArgument, Unavailable
from dataservice.rpc import tokens

NAMESPACE = "dataservice"
DEFAULT_NAME = "default"
_TIMEOUT = 60.0


def import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise FailedPrecondition("a cluster on Ray needs ray (the extra 'ray'). Run: pip install ray") from error


@contextlib.contextmanager
def _connected(ray: Any) -> Iterator[None]:
    """Leaves a program that had not joined Ray as it was."""
    if ray.is_initialized():
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address="auto", logging_level="ERROR", log_to_driver=False)
        except ConnectionError as error:
            raise Unavailable(f"cannot join Ray: {error}") from None
        yield
    finally:
        ray.shutdown()
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # with Ray's, a worker would not drain


class RayClusterResolver(ClusterResolver):
    """A resolver that finds the dispatcher and workers of a `RayCluster` from another process, and its token.

    It needs `pip install ray`, and uses the program's connection to Ray. Without a connection, it joins the Ray cluster
    of this machine or of `RAY_ADDRESS` for each question, and leaves again. For a worker or a command, write
    `--dispatcher ray` or `--dispatcher ray://NAME`.

    The spec is empty while there is no cluster of that name, and a loader then waits. `cluster_spec` raises
    `Unavailable` if Ray cannot be reached, and `FailedPrecondition` if Ray is not installed.

    Examples:
        >>> from dataservice.cluster import RayClusterResolver
        >>> resolver = RayClusterResolver("images")
        >>> loader = Dataset.range(100).distribute(resolver)  # doctest: +SKIP

    Args:
        name: The `name` that the `RayCluster` was given.

    Raises:
        InvalidArgument: `name` is not 1 to 100 letters, digits, dots, dashes or underscores.
    """

    _changes = _gives_protocol = True

    def __init__(self, name: str = DEFAULT_NAME) -> None:
        if not re.fullmatch(r"[\w.-]{1,100}", arguments.text("name", name), re.ASCII):
            raise InvalidArgument(f"a cluster's name is 1 to 100 letters, digits, '.', '_' or '-', not {name!r:.200}")
        self._name = name

    def cluster_spec(self) -> ClusterSpec:
        ray = import_ray()
        with _connected(ray):
            try:
                head = ray.get_actor(self._name, namespace=NAMESPACE)
            except ValueError:
                return ClusterSpec({})
            try:
                jobs, token = ray.get(head.describe.remote(), timeout=_TIMEOUT)
            except ray.exceptions.RayActorError:
                return ClusterSpec({})
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), ServerFailed):
                    raise cause from None
                raise Unavailable(f"the cluster {self._name!r} on Ray does not answer: {error}") from None
        for address in jobs.get(DISPATCHER, ()):
            tokens.remember(address, token)
        return ClusterSpec(jobs)
