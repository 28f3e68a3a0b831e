"""A resolver in place of an address, for a program and for a worker."""

import json

import pytest

import dataservice as ds
from dataservice import errors
from dataservice.cluster import ClusterResolver, ClusterSpec, SimpleClusterResolver, TFConfigClusterResolver


def test_a_worker_and_a_program_find_the_dispatcher_by_tf_config(servers, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"dispatcher": [servers.dispatcher().address]}}))
    servers.worker("tf-config")
    dataset, resolver = ds.Dataset.range(9).map(abs), TFConfigClusterResolver()
    with dataset.distribute(resolver, timeout=120) as loader:
        assert list(loader) == list(range(9))
    with ds.from_dataset_id(resolver, ds.register_dataset(resolver, dataset), timeout=120) as loader:
        assert list(loader) == list(range(9))


def test_a_loader_follows_a_dispatcher_that_has_moved(servers, cluster):
    addresses = [servers.dispatcher().address]  # which has no workers

    class Moving(ClusterResolver):
        def cluster_spec(self):
            return ClusterSpec({"dispatcher": addresses})

    with ds.Dataset.range(9).distribute(Moving(), timeout=120) as loader:
        addresses[0] = cluster.address
        assert list(loader) == list(range(9))


def test_a_resolver_without_a_dispatcher_is_refused_at_once():
    with pytest.raises(errors.NotFound, match="no task 0 of a job 'dispatcher'"):
        ds.Dataset.range(9).distribute(SimpleClusterResolver(ClusterSpec({"worker": ["a:1"]})))
