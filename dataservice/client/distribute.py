"""The public ways to get a Loader."""

from typing import Any

from dataservice import arguments
from dataservice.client.connector import Connector
from dataservice.client.loader import Loader
from dataservice.client.services import Service, check_service
from dataservice.client.settings import Settings
from dataservice.dataset.plan.plan import Plan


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


def from_dataset_id(service: Service, dataset_id: str, **options: Any) -> Loader:
    """A loader for a registered dataset, with the options of `distribute`. It loads none of the dataset's code."""
    check_service(service)
    connector = Connector(Settings(**options), service, None)
    connector.use_registered(arguments.text("dataset_id", dataset_id))
    return _loader(connector)
