"""Stores a dataset on a dispatcher, so that programs can read it by its id."""

import logging
import time

from dataservice import arguments
from dataservice.client.services import Service, address_of_service, is_remote
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.errors import DeadlineExceeded, Unavailable
from dataservice.rpc.channel import Channel
from dataservice.rpc.registration import register
from dataservice.wait_reports import WaitReports
from dataservice.wire.definition import pack_to_register

logger = logging.getLogger("dataservice")

_ATTEMPT_SECONDS = 5.0


def register_dataset(service: Service, dataset: Dataset, *, timeout: float | None = None) -> str:
    """Stores a dataset on a service, so that any program can read it with `from_dataset_id`.

    The dataset stays for as long as the dispatcher runs, or for as long as the dispatcher's work directory lasts.

    Examples:
        >>> with ds.LocalCluster(workers=1) as cluster:
        ...     dataset_id = ds.register_dataset(cluster, Dataset.range(3).map(str))
        ...     print(list(ds.from_dataset_id(cluster.address, dataset_id)))
        ['0', '1', '2']

    Args:
        service: A dispatcher's `"host:port"`, a `LocalCluster` or a `ClusterResolver`.
        dataset: The pipeline to store, with its code and its data in memory.
        timeout: The seconds to wait for the dispatcher. By default the call keeps trying, and logs that it waits.

    Returns:
        The dataset's id.

    Raises:
        DeadlineExceeded: The dispatcher could not be reached within `timeout`.
        Unauthenticated: The dispatcher refused this program's token or certificate.
    """
    limit = arguments.seconds("timeout", timeout)
    began = time.monotonic()
    channel = Channel("Dispatcher", address_of_service(service, limit).address)
    reports = WaitReports(began=0.0)
    packed = pack_to_register(plan_of(dataset), with_variables=not is_remote(service))
    try:
        while True:
            try:
                return register(channel, packed, False, min(limit or _ATTEMPT_SECONDS, _ATTEMPT_SECONDS))
            except (Unavailable, DeadlineExceeded) as error:
                waited = time.monotonic() - began
                if limit is not None and waited >= limit:
                    raise DeadlineExceeded(f"the dataset was not registered within {limit:g} s: {error}") from None
                if reports.is_due(waited):
                    logger.warning("waiting for %.0f s: %s", waited, error)
            time.sleep(0.1)
    finally:
        channel.close()
