import os

import pytest
from hypothesis import HealthCheck, settings

import dataservice as ds

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, max_examples=100, **_COMMON)
settings.register_profile("search", max_examples=2000, print_blob=True, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(scope="session")
def clusters():
    """Shared clusters by their number of workers. Tests must leave them as they found them."""
    started = {}

    def cluster(workers):
        if workers not in started:
            started[workers] = ds.LocalCluster(workers, executors=2 if workers == 1 else 1)
        return started[workers]

    yield cluster
    for running in started.values():
        running.close()


@pytest.fixture
def cluster(clusters):
    return clusters(1)


@pytest.fixture(params=["shm", "tcp", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def servers():
    from support.processes import Servers

    with Servers() as started:
        yield started
