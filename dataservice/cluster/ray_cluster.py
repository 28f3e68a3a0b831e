"""Starts a dispatcher and workers as Ray actors."""

import contextlib
import logging
import os
import secrets
from collections.abc import Mapping
from typing import Any

from dataservice import arguments
from dataservice.cluster import restarts
from dataservice.cluster.local import _work_dir_flags
from dataservice.cluster.ray_actors import HeadActor, Settings, WorkerActor
from dataservice.cluster.ray_resolver import DEFAULT_NAME, NAMESPACE, RayClusterResolver, import_ray
from dataservice.cluster.spec import ClusterSpec
from dataservice.errors import DataServiceError, FailedPrecondition, InvalidArgument, Unavailable
from dataservice.rpc import tokens

logger = logging.getLogger("dataservice")

_MAX_WORKERS = 4096
_USUAL_EXECUTORS = 4
_REPORT_SECONDS = 30.0
_STOP_SECONDS = 30.0
_RESERVED_OPTIONS = ("get_if_exists", "lifetime", "max_concurrency", "max_restarts", "name", "namespace")

_open: "set[RayCluster]" = set()
"""Ray would end an actor with its last handle, while a loader still reads from its address."""


class RayCluster(RayClusterResolver):
    """Starts a dispatcher and workers as Ray actors, and adds workers while trainers wait for data.

    It needs `pip install ray`, and dataservice on every node. It uses the program's connection to Ray, or calls
    `ray.init()`. The constructor returns once the dispatcher runs, on this program's node. Workers join as Ray finds
    room for them. The actors end at `close()`, at the end of a `with` block, or with the program.

    Other processes, such as the ranks of Ray Train, read from `RayClusterResolver(name)`. Once the cluster is closed
    or its dispatcher's actor has died, `cluster_spec` raises `FailedPrecondition`.

    Examples:
        >>> from dataservice.cluster import RayCluster
        >>> data = Dataset.range(4).map(str)
        >>> with RayCluster(workers=2, max_workers=16) as cluster:  # doctest: +SKIP
        ...     list(data.distribute(cluster))
        ['0', '1', '2', '3']

    Args:
        workers: The fewest workers. They are spread over the nodes.
        max_workers: The most workers, up to 4,096. The default is `workers`, so the cluster does not grow.
        executors: The number of executors of each worker, which reserves as many CPUs of Ray. The default is 4, or the
            CPUs of the smallest node if that has fewer.
        name: Tells the clusters on one Ray apart.
        window: The seconds that the autoscaler judges at a time, from 3 to 3,600.
        work_dir: A folder for the dispatcher's journal, on the dispatcher's node.
        worker_options: More options of Ray for the workers' actors, such as `resources` or `runtime_env`. A worker
            grants `map(gpus=...)` only the GPUs that it reserves here with `num_gpus`.

    Raises:
        FailedPrecondition: Ray is not installed, or already has a cluster of this name.
        InvalidArgument: A value is out of range, or `worker_options` has an option that Ray refuses or that the
            cluster sets itself.
        Unavailable: Ray could not start the dispatcher.
    """

    def __init__(
        self,
        workers: int = 1,
        *,
        max_workers: int | None = None,
        executors: int | None = None,
        name: str = DEFAULT_NAME,
        window: float = 10.0,
        work_dir: str | os.PathLike[str] | None = None,
        worker_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(name)
        fewest = arguments.integer("workers", workers, 1, _MAX_WORKERS)
        most = arguments.optional_integer("max_workers", max_workers, fewest, _MAX_WORKERS) or fewest
        executors = arguments.optional_integer("executors", executors, 1, 4096)
        if not 3 <= arguments.real("window", window) <= 3600:  # trainers and workers report only once a second
            raise InvalidArgument(f"window must be from 3 to 3600 seconds, not {window}")
        flags = _work_dir_flags(work_dir)
        options = _checked_options(worker_options)
        token = given.reveal() if (given := tokens.explicit()) else secrets.token_hex(32)
        self._ray = ray = import_ray()
        if not ray.is_initialized():
            ray.init()
        settings = Settings(fewest, most, executors or _default_executors(ray), float(window), options, flags)
        # Given a soft affinity, Ray may put an actor without CPUs on any node.
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        head_class = ray.remote(HeadActor).options(name=name, namespace=NAMESPACE, num_cpus=0, scheduling_strategy=here)
        try:
            self._head = head_class.remote(token, settings)
        except ValueError as error:
            raise FailedPrecondition(
                f"Ray already has a cluster named {name!r}. Use RayClusterResolver({name!r}), or give another name"
            ) from error
        try:
            self._address = self._start()
        except BaseException:
            ray.kill(self._head)
            raise
        tokens.remember(self._address, token)
        _open.add(self)
        restarts.owners[self._address] = self

    def _start(self) -> str:
        started = self._head.start.remote()
        while not self._ray.wait([started], timeout=_REPORT_SECONDS)[0]:
            logger.warning("still waiting for Ray to start the dispatcher of the cluster %r", self._name)
        try:
            return str(self._ray.get(started))
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), DataServiceError):
                raise cause from None
            raise Unavailable(f"Ray could not start the dispatcher: {error}") from None

    @property
    def address(self) -> str:
        """The dispatcher's "host:port"."""
        return self._address

    def cluster_spec(self) -> ClusterSpec:
        if self not in _open:
            raise FailedPrecondition("this RayCluster has been closed")
        if not self._ray.is_initialized() or not (spec := super().cluster_spec()):
            raise restarts.ServerFailed("this RayCluster has ended: its head actor has died, or Ray was shut down")
        return spec

    def close(self) -> None:
        """Ends the dispatcher, the workers and their actors. Ray keeps running. A second call does nothing.

        Examples:
            >>> from dataservice.cluster import RayCluster
            >>> cluster = RayCluster(workers=2)  # doctest: +SKIP
            >>> cluster.close()  # doctest: +SKIP
        """
        if self not in _open:
            return
        _open.discard(self)
        restarts.owners.pop(self._address, None)
        if self._ray.is_initialized():
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.get(self._head.stop.remote(), timeout=_STOP_SECONDS)
            self._ray.kill(self._head)

    def __enter__(self) -> "RayCluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"worker_options must be a dict, not {type(options).__name__}")
    if not options:
        return {}
    if reserved := [name for name in _RESERVED_OPTIONS if name in options]:
        raise InvalidArgument(f"worker_options cannot set {reserved[0]!r}, since the cluster tends its own actors")
    try:
        import_ray().remote(WorkerActor).options(**options)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"Ray refuses worker_options: {error}") from None
    return dict(options)


def _default_executors(ray: Any) -> int:
    sizes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    return min([_USUAL_EXECUTORS, *filter(None, sizes)])
