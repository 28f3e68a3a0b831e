"""The public ways to get a Loader."""

import logging
import time
from typing import Any

from dataservice import arguments
from dataservice.client.connector import Connector
from dataservice.client.loader import Loader
from dataservice.client.services import Service, check_service, is_remote, site_of
from dataservice.client.settings import Settings
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.dataset.plan import Plan
from dataservice.errors import DeadlineExceeded, Unavailable
from dataservice.rpc.channel import Channel
from dataservice.rpc.dispatcher_client import register
from dataservice.wait_reports import WaitReports
from dataservice.wire.definition import pack_to_register

logger = logging.getLogger("dataservice")

_ATTEMPT_SECONDS = 5.0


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


def register_dataset(service: Service, dataset: Dataset, *, timeout: float | None = None) -> str:
    """Stores the dataset for as long as the dispatcher or its work directory lasts, and returns its id."""
    limit, began = arguments.seconds("timeout", timeout), time.monotonic()
    channel = Channel("Dispatcher", site_of(service, limit).address)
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


def from_dataset_id(service: Service, dataset_id: str, **options: Any) -> Loader:
    """A loader for a registered dataset, with the options of `distribute`. It loads none of the dataset's code."""
    check_service(service)
    connector = Connector(Settings(**options), service, None)
    connector.use_registered(arguments.text("dataset_id", dataset_id))
    return _loader(connector)
