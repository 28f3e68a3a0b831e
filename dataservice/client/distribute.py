"""The public ways to get a Loader."""

import dataclasses
import functools
import importlib.util
import logging
import time
from collections.abc import Callable
from typing import Any

from dataservice import arguments, tensors
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.client.job import REPORT_SECONDS, Job
from dataservice.client.loader import Loader
from dataservice.client.pieces import ReadOptions
from dataservice.client.ranks import REMAINDERS, RankWatch, Share
from dataservice.cluster.embedded import embedded_cluster
from dataservice.cluster.local import LocalCluster, check_open, check_running, revive
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.dataset.plan import Plan
from dataservice.errors import DeadlineExceeded, InvalidArgument, Unavailable
from dataservice.reader.links import Links
from dataservice.rpc.addresses import split_address
from dataservice.rpc.channel import Channel
from dataservice.rpc.connection import COMPRESSIONS, TRANSPORTS
from dataservice.rpc.dispatcher_client import register
from dataservice.rpc.modes import ProcessingMode, is_claimed
from dataservice.wire.definition import PackedDataset, pack

logger = logging.getLogger("dataservice")

_MAX_NAME = 256
_MAX_CONSUMERS = 1 << 16
_CONVERSIONS = {None: None, "numpy": tensors.leaf_to_numpy, "torch": tensors.leaf_to_torch}


class _Settings:
    """A loader's options, checked before anything is started."""

    def __init__(
        self,
        *,
        processing_mode: str | ProcessingMode = "distributed_epoch",
        job_name: str | None = None,
        num_consumers: int | None = None,
        consumer_index: int | None = None,
        remainder: str = "drop",
        ordered: bool = True,
        compression: str | None = "auto",
        transport: str = "auto",
        prefetch_bytes: int | None = None,
        framework: str | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> None:
        arguments.one_of("compression", compression, COMPRESSIONS)
        arguments.one_of("transport", transport, TRANSPORTS)
        arguments.one_of("framework", framework, tuple(_CONVERSIONS))
        if framework == "torch" and importlib.util.find_spec("torch") is None:
            raise ImportError('framework="torch" needs PyTorch: pip install torch')
        self._mode = ProcessingMode.parse(processing_mode)
        self._links, self._convert = Links(transport, compression), _CONVERSIONS[framework]
        self._job_name, self._in_rounds = _checked_name(job_name), num_consumers is not None
        self._read = ReadOptions(
            parallel=self._mode is ProcessingMode.PARALLEL_EPOCHS,
            ordered=bool(ordered),
            prefetch_bytes=arguments.optional_integer("prefetch_bytes", prefetch_bytes, 1),
            timeout=arguments.seconds("timeout", timeout),
            share=_share(num_consumers, consumer_index, remainder),
        )
        if self._in_rounds and self._read.unordered_by:
            raise InvalidArgument(
                f"num_consumers deals out one ordered sequence, which {self._read.unordered_by} has not"
            )

    def inline_loader(self, plan: Plan) -> Loader:
        return Loader(plan, self._read, self._convert)

    def loader(
        self,
        service: str | LocalCluster,
        dataset: str | PackedDataset,
        plan: Plan | None,
        tend: Callable[[LocalCluster], None] = check_running,
    ) -> Loader:
        """The job keeps a LocalCluster alive, through `tend`."""
        tend_own = functools.partial(tend, service) if isinstance(service, LocalCluster) else None
        name, read = self._job_name, self._read
        if self._in_rounds and name is None and isinstance(service, str):
            raise InvalidArgument(
                "round robin on a service needs a job_name, the same on every rank, to find the others"
            )
        key = None if name is None else pb.JobKey(name=name)
        if key is None and isinstance(dataset, str) and not (self._in_rounds or read.unordered_by):
            key = pb.JobKey(name=dataset, of_dataset=True)
        creation = pb.GetOrCreateJobRequest(
            processing_mode=types_pb2.ProcessingMode.ValueType(self._mode.value),
            job_key=key,
            num_consumers=read.share.consumers * self._in_rounds,
            remainder=read.share.remainder * self._in_rounds,
        )
        ranks = RankWatch(name, read.share, time.monotonic) if name is not None and self._in_rounds else None
        job = Job(_address(service), dataset, plan, creation, self._links, tend_own, ranks)
        job.start(read.timeout)
        shared, claiming = key is not None or self._in_rounds, is_claimed(creation)
        return Loader(job, dataclasses.replace(read, shared=shared, claiming=claiming), self._convert)


def _checked_name(name: str | None) -> str | None:
    if name is not None and not (0 < len(arguments.text("job_name", name)) <= _MAX_NAME and name.isprintable()):
        raise InvalidArgument(f"job_name must be 1 to {_MAX_NAME} printable characters, not {name!r:.300}")
    return name


def _share(consumers: int | None, index: int | None, remainder: str) -> Share:
    arguments.one_of("remainder", remainder, REMAINDERS)
    if (consumers is None) != (index is None):
        raise InvalidArgument("num_consumers and consumer_index go together: give both, or neither")
    if consumers is None:
        return Share()
    count = arguments.integer("num_consumers", consumers, 1, _MAX_CONSUMERS)
    return Share(count, arguments.integer("consumer_index", index, 0, count - 1), remainder)


def _address(service: str | LocalCluster) -> str:
    if isinstance(service, LocalCluster):
        check_open(service)
        return service.address
    split_address(service)
    return service


def distribute(plan: Plan, service: str | LocalCluster | None, executors: int | None, **options: Any) -> Loader:
    settings, executors = _Settings(**options), arguments.optional_integer("executors", executors, 0, 4096)
    if service is not None:
        _address(service)
        if executors is not None:
            raise InvalidArgument("executors is for workers that start on demand. A service's workers have their own")
    if executors == 0:
        return settings.inline_loader(plan)
    packed = pack(plan, with_variables=not isinstance(service, str))
    if service is None:
        return settings.loader(embedded_cluster(executors), packed, plan, revive)
    return settings.loader(service, packed, plan)


def register_dataset(service: str | LocalCluster, dataset: Dataset, *, timeout: float | None = None) -> str:
    """Stores the dataset for as long as the dispatcher or its work directory lasts, and returns its id."""
    limit, began = arguments.seconds("timeout", timeout), time.monotonic()
    channel, report_at = Channel("Dispatcher", _address(service)), REPORT_SECONDS[0]
    packed = pack(plan_of(dataset), with_variables=not isinstance(service, str))
    try:
        while True:
            try:
                return register(channel, packed, False, min(limit or REPORT_SECONDS[0], REPORT_SECONDS[0]))
            except (Unavailable, DeadlineExceeded) as error:
                waited = time.monotonic() - began
                if limit is not None and waited >= limit:
                    raise DeadlineExceeded(f"the dataset was not registered within {limit:g} s: {error}") from None
                if waited >= report_at:
                    logger.warning("waiting for %.0f s: %s", waited, error)
                    report_at = waited + REPORT_SECONDS[1]
            time.sleep(0.1)
    finally:
        channel.close()


def from_dataset_id(service: str | LocalCluster, dataset_id: str, **options: Any) -> Loader:
    """A loader for a registered dataset, with the options of `distribute`. It loads none of the dataset's code."""
    arguments.text("dataset_id", dataset_id)
    return _Settings(**options).loader(service, dataset_id, None)
