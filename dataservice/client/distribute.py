"""The public ways to get a Loader."""

from typing import Any, Literal

from dataservice import arguments
from dataservice.client.connector import Connector
from dataservice.client.loader import Loader
from dataservice.client.services import Service, check_service
from dataservice.client.settings import Settings
from dataservice.dataset.plan.plan import Plan
from dataservice.loader_options import Compression, Framework, ModeName, Remainder, TargetWorkers, Transport
from dataservice.rpc.modes import ProcessingMode


def _loader(connector: Connector) -> Loader:
    connector.check_named()
    try:
        if not connector.settings.finds_rank:  # else the job waits for the first epoch, when the ranks are known
            connector.connect()
    except BaseException:
        connector.close()
        raise
    # Not in a variable: connecting leaves this frame in a cycle, which would keep the job until a collection.
    return Loader(connector)


def distribute(plan: Plan, service: Service | None, executors: int | None, **options: Any) -> Loader:
    connector = Connector(Settings(**options), service, executors)
    connector.use(plan)
    return _loader(connector)


def from_dataset_id(
    service: Service,
    dataset_id: str,
    *,
    processing_mode: ModeName | ProcessingMode = "distributed_epoch",
    job_name: str | None = None,
    num_consumers: int | Literal["auto"] | None = None,
    consumer_index: int | None = None,
    remainder: Remainder = "auto",
    ordered: bool = True,
    compression: Compression | None = "auto",
    transport: Transport = "auto",
    target_workers: TargetWorkers = "any",
    prefetch_bytes: int | None = None,
    framework: Framework | None = None,
    device: Any = None,
    timeout: float | None = None,
) -> Loader[Any]:
    """Returns a loader for a dataset that `register_dataset` has stored, without loading the dataset's code.

    Loaders with one id and no `job_name` each yield the whole dataset. Loaders that read an epoch at about the same
    time share the work, so a sweep of trainers decodes its data once. Each loader gets copies of its own.

    Without the code, the loader has no `samples`, `replay` or `exclude`, and cannot resume with added files. The
    options are those of `Dataset.distribute`, which explains them in full.

    Examples:
        >>> with ds.LocalCluster(workers=1) as cluster:
        ...     dataset_id = ds.register_dataset(cluster, Dataset.range(4).batch(2))
        ...     with ds.from_dataset_id(cluster.address, dataset_id, timeout=60) as loader:
        ...         print(list(loader))
        [array([0, 1]), array([2, 3])]

    Args:
        service: The service that has the dataset, as a dispatcher's `"host:port"`, a `LocalCluster` or a
            `ClusterResolver`.
        dataset_id: What `register_dataset` has returned.
        processing_mode: `"distributed_epoch"` gives one copy of each epoch, and `"parallel_epochs"` a copy for each
            worker.
        job_name: The name by which loaders join one job, and divide its epochs.
        num_consumers: The number of ranks that divide each epoch, or `"auto"` to find the ranks.
        consumer_index: This rank's number, if `num_consumers` is a number.
        remainder: What to do with an epoch's last round, if it has fewer elements than there are ranks.
        ordered: False yields splits as they finish, in no fixed order.
        compression: `"lz4"`, None, or `"auto"` to compress between hosts where that saves time.
        transport: `"shm"`, `"tcp"`, `"grpc"`, or `"auto"` for the first of these that works.
        target_workers: `"local"` uses only the workers on this machine, and `"any"` uses all workers.
        prefetch_bytes: A budget for what is computed ahead.
        framework: `"numpy"`, `"torch"` or `"jax"` converts numeric arrays and tensors to that framework's arrays.
        device: The PyTorch or JAX device to which batches are moved ahead of the loop.
        timeout: The seconds that one `next()` may wait before it raises `DeadlineExceeded`.

    Returns:
        A `Loader`. The type of its elements is not known, so annotate the variable, as in `ds.Loader[str]`.

    Raises:
        InvalidArgument: An option has an unknown value, or options contradict each other.
        NotFound: The service has no dataset with this id. The error may come only when the loader is first used.
    """
    check_service(service)
    settings = Settings(
        processing_mode=processing_mode,
        job_name=job_name,
        num_consumers=num_consumers,
        consumer_index=consumer_index,
        remainder=remainder,
        ordered=ordered,
        compression=compression,
        transport=transport,
        target_workers=target_workers,
        prefetch_bytes=prefetch_bytes,
        framework=framework,
        device=device,
        timeout=timeout,
    )
    connector = Connector(settings, service, None)
    connector.use_registered(arguments.text("dataset_id", dataset_id))
    return _loader(connector)
